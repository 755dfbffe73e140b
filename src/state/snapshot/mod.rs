//! The snapshot state in a checkpoint: which collections are pending, and how far each running scan has come.
//!
//! Invariant: a collection leaves this state only with the checkpoint that follows its last snapshot event. A crash
//! therefore repeats pages, and never skips one.
//!
//! A job names collections by pattern and works through them in order of name. So the state grows with the running
//! snapshots, and not with the number of collections. `bounds` limits its size in all other cases.

mod bounds;
mod collection;
mod job;
mod key;
mod migrated;
mod natural;
mod reread;
mod scan;
mod sharded;
mod snapshots;
mod split;
#[cfg(test)]
mod tests;

pub(super) use self::bounds::{json_bytes, union};
pub use self::collection::CollectionSnapshot;
pub use self::job::{CollectionSelector, Job, Rename, SnapshotPurpose};
pub use self::key::{Id, Key};
pub use self::migrated::MigratedChunks;
pub use self::natural::{Natural, is_scattered};
pub use self::scan::{Advance, Range, Scan, ScanChoice, Step};
pub use self::sharded::{DuplicateKeys, KeyRange, Layout, PlannedChunks, Sharded, ShardedStep, Sharding};
pub use self::snapshots::Snapshots;
