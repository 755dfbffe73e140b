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
pub use self::failures::{not_understood, unreadable_entry, unreadable_next};
pub use self::fill::FillStep;
pub use self::migration::{ChunkMigration, Migration, PLACEMENT_NAMESPACES};
pub use self::update::{describe, is_array_diff};
use crate::raw::{Malformed, Value};

/// Why an entry was not understood. It never holds a document's contents.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum DecodeError {
    #[error(transparent)]
    Malformed(#[from] Malformed),
    #[error("its `{0}` is missing or has an unexpected type")]
    Field(&'static str),
    #[error("it has the field {0:?}, which is unknown or has an unknown value")]
    UnknownField(String),
    #[error("it has the unknown op type {0:?}")]
    UnknownOp(String),
    #[error("it has the unknown command {0:?}")]
    UnknownCommand(String),
    #[error("its command {0:?} adds or removes documents without naming them")]
    UnnamedDocuments(String),
    #[error("its update has an unknown form, at {0:?}")]
    UnknownUpdate(String),
    #[error("the paths that it updates add up to more than {} MiB", update::MAX_PATH_BYTES >> 20)]
    PathsTooLong,
    #[error("its update does not fit the document's pre-image")]
    DiffDoesNotFit,
}

/// The start of a name, for an error message.
fn excerpt(name: &[u8]) -> String {
    String::from_utf8_lossy(&name[..name.len().min(40)]).into_owned()
}

fn owned_text(value: Value<'_>) -> Option<String> {
    value.as_text().map(|text| String::from_utf8_lossy(text).into_owned())
}
