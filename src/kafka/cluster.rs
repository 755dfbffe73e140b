//! What fencing and pools ask of Kafka. `brokers.rs` answers with librdkafka, and the simulator with its model.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};
use tokio::time::Instant;

use crate::code::Code;
use crate::config::PoolSettings;
use crate::failure::{Failure, Result};
use crate::sink::{ReadBack, Sink};
use crate::state::{Checkpoint, CheckpointTable, PoolSnapshotRequest};

/// One stream's checkpoint topic, transactional ids and consumer group.
pub trait KafkaCluster: Clone + Send + Sync + 'static {
    type Sink: CheckpointTopicSink;
    /// A transactional producer.
    type Producer;
    type Watcher: TableWatcher;
    type Group;
    /// A daemon's hold on one slot, from its assignment to its revocation.
    type Lease: Clone + Send + 'static;

    /// What tells this cluster from others.
    async fn cluster_id(&self) -> Result<String>;

    async fn create_checkpoint_topic(&self) -> Result<()>;

    /// Fails if it has been deleted.
    async fn check_checkpoint_topic(&self) -> Result<()>;

    async fn latest_checkpoint(&self, view: View) -> Result<LatestCheckpoint>;

    async fn checkpoint_table(&self, view: View) -> Result<CheckpointTable>;

    /// Of the whole stream, also while that is split. It changes nothing, and waits for no transaction.
    async fn merged_checkpoint(&self) -> Result<Option<Checkpoint>>;

    /// For a checkpoint that was moved by hand. Fails while a pool runs.
    async fn overwrite_checkpoint(&self, checkpoint: Checkpoint) -> Result<()>;

    async fn write_claim(&self) -> Result<Claim>;

    fn check_claim(&self, claim: Claim) -> impl Future<Output = Result<ClaimStatus>> + Send;

    /// With the transactional id of one shard's task, or else of the stream. It fences nobody yet.
    async fn producer(&self, shard: Option<&str>) -> Result<Self::Producer>;

    /// Shuts out every earlier producer with the same id, and ends any transaction that one has left open.
    async fn fence(&self, producer: Self::Producer) -> Result<Self::Producer>;

    /// Fences a shard's task without taking its place.
    async fn fence_task(&self, shard: &str) -> Result<()>;

    /// Without a `producer` the sink delivers at least once.
    async fn sink(&self, producer: Option<Self::Producer>) -> Result<Self::Sink>;

    fn read_back(&self) -> Arc<dyn ReadBack>;

    /// Fails if the pool's group has members.
    async fn check_no_pool_runs(&self) -> Result<()>;

    /// Creates what a pool needs, and reads the checkpoint topic. Fails if a pool runs with other settings.
    async fn enter_pool(&self, settings: PoolSettings, slots: i32) -> Result<Self::Watcher>;

    /// Gives the pool's topic at least this many partitions.
    async fn ensure_slots(&self, slots: i32) -> Result<()>;

    /// Joins the group as `weight` members, which it shows under the name of the `daemon`.
    fn join_group(&self, daemon: &str, weight: u8) -> Result<(Self::Group, GroupEvents<Self::Lease>)>;

    async fn leave_group(&self, group: Self::Group);

    /// Succeeds only if the group's coordinator still counts the slot as this daemon's.
    async fn confirm_lease(&self, lease: &Self::Lease) -> Result<()>;

    async fn append_request(&self, request: PoolSnapshotRequest) -> Result<()>;

    /// Each request has a key of its own, so compaction would otherwise keep them all for ever.
    async fn remove_served_requests(&self, watcher: &Self::Watcher) -> Result<()>;
}

pub trait CheckpointTopicSink: Sink {
    /// The checkpoints from now on name this claim.
    fn set_claim(&mut self, claim: Claim);
}

/// The checkpoint topic as a daemon of a pool sees it: read from its start, and then followed. An open transaction holds
/// the reading up. Every method fails once the daemon cannot stay in the pool, as when the topic has been deleted.
pub trait TableWatcher: Clone + Send + 'static {
    fn look<T>(&self, at: impl FnOnce(&CheckpointTable) -> T) -> Result<T>;

    async fn wait_for(&self, holds: impl FnMut(&CheckpointTable) -> bool) -> Result<()>;

    /// Returns once it has all that was committed before the call.
    async fn catch_up(&self) -> Result<()>;
}

/// How far a read of the checkpoint topic goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum View {
    /// Up to the first open transaction, which may hide later checkpoints.
    Visible,
    /// To the end, once every transaction that had begun has ended.
    Settled,
}

/// The latest record of the stream's own checkpoint, which in a split stream is the root task's. One that a replaced
/// daemon wrote late counts only if there is no other.
#[derive(Default)]
pub struct LatestCheckpoint {
    pub checkpoint: Option<Checkpoint>,
    /// It was written in a transaction, whose producer may have left another open.
    pub transactional: bool,
    /// A pool wrote it, which may still be running.
    pub pooled: bool,
}

impl LatestCheckpoint {
    pub fn is_split(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|root| root.task.is_some())
    }
}

/// A record in the checkpoint topic by which a daemon outside a pool says that it is the newest.
#[derive(Clone)]
pub struct Claim {
    pub token: String,
    /// No later claim lies before this offset.
    pub checked_to: i64,
    /// The offset and digest of the last record before that. They tell the topic from a later one of the same name.
    pub last_record: Option<(i64, u64)>,
    /// No later claim had been written by then. It is the time at which the write or the check began.
    pub checked_at: Instant,
}

pub enum ClaimStatus {
    /// With the same claim, checked further.
    Newest(Claim),
    /// The checkpoint topic has a later claim.
    Superseded,
    /// The checkpoint topic was deleted and made again, and has no claim. Nothing then tells which of two daemons is
    /// the newer, so the daemon must claim the stream again: of two that do so, one finds itself superseded.
    Deleted,
}

pub type GroupEvents<L> = mpsc::UnboundedReceiver<GroupEvent<L>>;

pub enum GroupEvent<L> {
    Assigned {
        slot: i32,
        lease: L,
    },
    /// The group waits until `released` is dropped, unless the slots `are_lost`, and so have gone to others already.
    Revoked {
        slots: Vec<i32>,
        are_lost: bool,
        released: oneshot::Sender<()>,
    },
    /// The pool's topic holds no records, so it looks unused to whoever cleans up.
    TopicMissing,
    Failed(Failure),
}

pub fn transaction_still_open(topic: &str) -> Failure {
    let cause = format!(
        "an earlier daemon's transaction is still open in topic {topic} (if that outlasts its timeout, the broker has \
         lost track of it: see `kafka-transactions.sh find-hanging`)"
    );
    Failure::transient(Code::KafkaTransactionOpen, cause, "wait for Kafka to time it out").with_topic(topic)
}
