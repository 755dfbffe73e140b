//! The state of a stream: its checkpoint, with the parts that snapshots, sweeps and pools keep there.

mod checkpoint;
mod checkpoint_scope;
mod delivered;
mod position;
mod printed;
mod scope;
mod shapes;
mod snapshot;
mod sweep;
mod table;
mod table_sweeps;
mod task;
#[cfg(test)]
mod tests;
mod transaction;

pub use self::checkpoint::{Checkpoint, Resumption, WAYS_OUT_OF_ANOTHER_DEPLOYMENT};
pub use self::position::{
    CONFIG_SHARD, LastEvent, RemovedPart, ResumePoint, SetIdentity, ShardAddress, ShardPosition,
};
pub use self::printed::{AfterGap, MAX_PRINTED_COLLECTIONS, PrintedCollections};
pub use self::scope::{OutputName, Scope, ScopeChange};
pub use self::shapes::Shapes;
pub use self::snapshot::{
    Advance, CollectionSelector, CollectionSnapshot, DuplicateKeys, Id, Job, Key, KeyRange, Layout,
    MigratedChunks, Natural, PlannedChunks, Range, Rename, Scan, ScanChoice, Sharded, ShardedStep, Sharding,
    SnapshotPurpose, Snapshots, Step, is_scattered,
};
pub use self::sweep::{RecordKeyBytes, Repair, RepairKey, Sweep, SweepCause, Sweeps};
pub use self::table::{CheckpointTable, PoolSnapshotRequest};
pub use self::task::{Hold, ROOT_SLOT, SnapshotHandoff, Task};
pub use self::transaction::{TransactionCount, TransactionCounts};
