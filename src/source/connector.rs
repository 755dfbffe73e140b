use std::sync::Arc;

use super::item::Source;
use crate::config::{OnHistoryLost, Start};
use crate::event::{GlobalPosition, Timestamp};
use crate::failure::{Failure, Result};
use crate::raw::DocumentBuf;
use crate::runtime::Faults;
use crate::snapshot::Collections;
use crate::state::{Checkpoint, ResumePoint, ShardAddress, ShardPosition};

/// A live deployment. It lasts as long as the daemon, and opens one source for each session.
pub trait Connector: Send + Sync + 'static {
    type Source: Source;

    /// Fails if the checkpoint is another deployment's. A deployment that was restored passes if `policy` allows a
    /// gap, and the failure that the policy overrules is then returned.
    fn check_identity(&self, checkpoint: &Checkpoint, policy: OnHistoryLost) -> Result<Option<Failure>>;

    /// Finds where `start` lies, in the shards that the deployment has now.
    async fn locate(&self, start: Start) -> Result<Located>;

    /// Fails if it is certain that the history does not reach back to `start`.
    async fn check_history(&self, start: GlobalPosition) -> Result<()>;

    /// When a shard was last removed, if that was at `since` or later.
    async fn last_shard_removal(&self, since: Timestamp) -> Result<Option<Timestamp>>;

    /// Connects to the shards in the checkpoint, however long that takes.
    async fn open(
        &self,
        checkpoint: &Checkpoint,
        options: SourceOptions,
    ) -> Result<OpenedSource<Self::Source>>;

    /// For listing collections outside a session.
    async fn collections(&self) -> Result<Arc<dyn Collections>>;

    fn is_sharded(&self) -> bool;

    /// The shards besides the config server.
    async fn list_shards(&self) -> Result<Vec<ShardAddress>>;

    /// The full names of the collections whose shard key has another field than `_id`.
    async fn collections_sharded_beyond_id(&self) -> Result<Vec<String>>;

    /// The full name that the sharded collection with this `{uuid: ...}` had at `time`.
    async fn collection_name(&self, uuid: &DocumentBuf, time: Timestamp) -> Result<Option<String>>;
}

pub struct Located {
    pub start: GlobalPosition,
    pub shards: Vec<ShardPosition>,
}

pub struct SourceOptions {
    pub until: Option<Timestamp>,
    /// Takes the failures that the source retries by itself.
    pub faults: Faults,
}

pub struct OpenedSource<S> {
    pub source: S,
    /// The part of the deployment that the source reads, for snapshots.
    pub collections: Arc<dyn Collections>,
    /// The checkpoint's positions, with the replica sets' ids as they were found, less the `vanished` shards.
    pub start: ResumePoint,
    /// Shards that have left the cluster, and whose oplog can no longer be read.
    pub vanished: Vec<ShardPosition>,
    /// Names the replica set or the shards, for the log.
    pub description: String,
}

impl<S> OpenedSource<S> {
    pub fn map<T>(self, wrap: impl FnOnce(S) -> T) -> OpenedSource<T> {
        let Self { source, collections, start, vanished, description } = self;
        OpenedSource { source: wrap(source), collections, start, vanished, description }
    }
}
