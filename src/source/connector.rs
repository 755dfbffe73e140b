use std::collections::BTreeSet;
use std::sync::Arc;

use super::item::Source;
use crate::config::Start;
use crate::event::{GlobalPosition, Timestamp};
use crate::failure::Result;
use crate::mongo::{Deployment, Member};
use crate::runtime::Faults;
use crate::snapshot::Collections;
use crate::state::{Checkpoint, ResumePoint, ShardPosition};

/// A live deployment. It lasts as long as the daemon, and opens one source for each session.
pub trait Connector: Send + Sync + 'static {
    type Source: Source;
    type Member: Member;

    fn deployment(&self) -> &Deployment<Self::Member>;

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
}

pub struct Located {
    pub start: GlobalPosition,
    pub shards: Vec<ShardPosition>,
    /// Set if one of them may have joined after the start.
    pub shard_added_by: Option<Timestamp>,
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
    /// The names of the shards, if `start` has only one position for them all.
    pub shards_behind_mongos: BTreeSet<String>,
    /// Names the replica set or the shards, for the log.
    pub description: String,
}

impl<S> OpenedSource<S> {
    pub fn map<T>(self, wrap: impl FnOnce(S) -> T) -> OpenedSource<T> {
        let Self { source, collections, start, vanished, shards_behind_mongos, description } = self;
        OpenedSource { source: wrap(source), collections, start, vanished, shards_behind_mongos, description }
    }
}
