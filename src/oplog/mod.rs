//! From oplog entries to events. Bytes in, events out: no I/O, and no panic whatever the bytes.
//!
//! An [`Entry`] holds [`Operation`]s, and the [`Decoder`] makes at most one event of each. A transaction that
//! spans entries is never collected in memory: its last entry says where the earlier ones are, and the caller
//! reads them back one at a time.

mod apply;
mod client_ops;
mod cluster;
mod command;
mod decode;
mod entry;
mod error;
mod failures;
mod fill;
mod known;
mod migration;
#[cfg(test)]
mod tests;
mod update;

pub use self::apply::apply;
pub use self::cluster::{Phase, SHARDS_NAMESPACE, ShardChange};
pub use self::decode::Decoder;
pub use self::entry::{Entry, EntryRole, Operation};
pub use self::error::{DecodeError, excerpt};
pub use self::failures::{not_understood, unreadable_entry, unreadable_next};
pub use self::fill::FillStep;
pub use self::migration::{ChunkMigration, Migration, PLACEMENT_NAMESPACES};
pub use self::update::{describe, is_array_diff};
