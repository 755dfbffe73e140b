use tokio::sync::{mpsc, oneshot};

use crate::event::{SourceEvent, Timestamp};
use crate::failure::Result;
use crate::oplog::Migration;
use crate::snapshot::SnapshotRequest;
use crate::state::{Checkpoint, CollectionSelector, Repair, Sweep};

/// What another command asks of the running stream. Each is answered once a committed checkpoint holds it.
pub enum Request {
    Snapshot(SnapshotRequest),
    Repair(RepairRequest),
}

impl Request {
    pub fn answer(self, outcome: Result<usize>) {
        let (Self::Snapshot(SnapshotRequest { reply, .. }) | Self::Repair(RepairRequest { reply, .. })) =
            self;
        drop(reply.send(outcome));
    }
}

pub struct RepairRequest {
    pub repair: Repair,
    /// Takes the number of keys.
    pub reply: oneshot::Sender<Result<usize>>,
}

/// How a pipeline works with the others that share its stream, and where its requests come from.
///
/// The methods that take the checkpoint change only the loop's own, in memory. The loop then queues it. The defaults
/// are those of a pipeline that runs the whole stream by itself, and so has nobody to wait for.
pub trait Coordinator {
    /// Whether the checkpoint is shared through the output. The state directory then holds only what the pool saves.
    const IS_POOLED: bool;

    /// Returns when [`take_requests`](Self::take_requests) may have one. It is cancel safe.
    async fn has_request(&mut self, checkpoint: &Checkpoint);

    /// Returns the requests that have yet to be checked. Those that are accepted already become jobs in the checkpoint.
    fn take_requests(&mut self, checkpoint: &mut Checkpoint) -> Result<Vec<Request>>;

    /// The earliest watermark at which the stream is to be split into one task for each shard, if it is to be.
    fn split_time(&self, _start: &Checkpoint) -> Option<Timestamp> {
        None
    }

    /// Makes the checkpoint that of the root task. The next session spawns the other tasks from it.
    fn split(&self, _checkpoint: &mut Checkpoint, _watermark: Timestamp) {}

    /// At the start of a session, takes the shards that other tasks are to read out of the checkpoint. Returns the first
    /// checkpoints of the new tasks, which must be committed together with it.
    async fn spawn_tasks(&self, _checkpoint: &mut Checkpoint) -> Result<Vec<Checkpoint>> {
        Ok(Vec::new())
    }

    /// Notes in the checkpoint that all before the migrations at `time` is published. The loop then has it committed.
    async fn arrive_at_barrier(
        &self,
        _time: Timestamp,
        _migrations: &[Migration],
        _checkpoint: &mut Checkpoint,
    ) -> Result<()> {
        Ok(())
    }

    /// Returns once every shard that gives this one documents at `time` has published all its earlier changes.
    async fn pass_barrier(
        &self,
        _time: Timestamp,
        _migrations: &[Migration],
        _checkpoint: &mut Checkpoint,
    ) -> Result<()> {
        Ok(())
    }

    /// Returns once no other task reads this shard, which has been removed from the cluster.
    async fn await_shard_finished(&self, _shard: &str, _checkpoint: &Checkpoint) -> Result<()> {
        Ok(())
    }

    /// Has the whole stream take a snapshot of these collections, whichever shards have them.
    async fn request_snapshot(
        &self,
        names: &[String],
        _needs_new_session: bool,
        checkpoint: &mut Checkpoint,
    ) -> Result<()> {
        checkpoint.snapshots.add(CollectionSelector::of_names(names));
        Ok(())
    }

    /// The time up to which every pipeline of the stream has committed all. `committed` is this one's checkpoint.
    fn delivered_through(&mut self, committed: &Checkpoint) -> Option<Timestamp> {
        committed.delivered_through()
    }

    /// Hands owed sweeps to the task that runs them, and answers its hold. Returns whether others now wait for the
    /// checkpoint.
    fn share_sweeps(&self, _checkpoint: &mut Checkpoint) -> Result<bool> {
        Ok(false)
    }

    /// Whether the other tasks have published all that this sweep is to follow.
    fn allows_sweep(&self, _sweep: &Sweep) -> bool {
        true
    }

    /// Returns true if no other task publishes a change of `collection` beyond the `watermark`, until the next call.
    /// Otherwise it works toward that, and must be called again. `None` ends any hold.
    fn hold(
        &mut self,
        collection: Option<&str>,
        _watermark: Timestamp,
        _checkpoint: &mut Checkpoint,
    ) -> Result<bool> {
        Ok(collection.is_some())
    }

    /// Returns once these events may be published.
    async fn await_end_of_hold(&self, _events: &[SourceEvent<'_>], _checkpoint: &Checkpoint) -> Result<()> {
        Ok(())
    }
}

/// The coordinator of a daemon outside a pool. Its requests come from the control socket.
pub struct Standalone {
    requests: mpsc::Receiver<Request>,
    received: Vec<Request>,
}

impl Standalone {
    pub fn new(requests: mpsc::Receiver<Request>) -> Self {
        Self { requests, received: Vec::new() }
    }
}

impl Coordinator for Standalone {
    const IS_POOLED: bool = false;

    async fn has_request(&mut self, _: &Checkpoint) {
        match self.requests.recv().await {
            Some(request) => self.received.push(request),
            None => std::future::pending().await,
        }
    }

    fn take_requests(&mut self, _: &mut Checkpoint) -> Result<Vec<Request>> {
        self.received.extend(std::iter::from_fn(|| self.requests.try_recv().ok()));
        Ok(std::mem::take(&mut self.received))
    }
}
