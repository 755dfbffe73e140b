use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

/// A hash of a shard's name. It stands for the shard in an event's `_id`, and orders the shards at equal times.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct ShardId(pub u32);

/// The id of a replica set that is not part of a sharded cluster.
pub const NO_SHARD: ShardId = ShardId(0);
/// Takes the place of a shard in an event that was read through `mongos`, which does not name the shard. No shard sorts
/// after it.
pub const MONGOS: ShardId = ShardId(u32::MAX - 1);
/// Takes the place of a shard in a snapshot event, so that the event sorts after every change at its time.
pub(super) const SNAPSHOT: ShardId = ShardId(u32::MAX);

impl ShardId {
    /// The hash must never change, because consumers and checkpoints hold its results. It is never [`NO_SHARD`] or
    /// [`SNAPSHOT`].
    pub fn of(name: &str) -> Self {
        Self((xxh3_64(name.as_bytes()) % u64::from(u32::MAX - 1)) as u32 + 1)
    }
}
