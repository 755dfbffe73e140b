use tokio::sync::mpsc;

use crate::event::Timestamp;
use crate::failure::Result;
use crate::oplog::Migration;
use crate::snapshot::SnapshotRequest;
use crate::state::Checkpoint;

/// How a pipeline works with the others that share its stream, and where its snapshot requests come from.
///
/// The methods that take the checkpoint change only the loop's own, in memory. The loop then queues it. The defaults
/// are those of a pipeline that runs the whole stream by itself, and so has nobody to wait for.
pub trait Coordinator {
    /// Whether the checkpoint is shared through the output. The state directory then holds only what the pool saves.
    const IS_POOLED: bool;

    /// Returns when [`take_requests`](Self::take_requests) may have one. It is cancel safe.
    async fn has_request(&mut self, checkpoint: &Checkpoint);

    /// Returns the requests that have yet to be checked. Those that are accepted already become jobs in the checkpoint.
    fn take_requests(&mut self, checkpoint: &mut Checkpoint) -> Result<Vec<SnapshotRequest>>;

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
}

/// The coordinator of a daemon outside a pool. Its requests come from the control socket.
pub struct Standalone {
    requests: mpsc::Receiver<SnapshotRequest>,
    received: Vec<SnapshotRequest>,
}

impl Standalone {
    pub fn new(requests: mpsc::Receiver<SnapshotRequest>) -> Self {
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

    fn take_requests(&mut self, _: &mut Checkpoint) -> Result<Vec<SnapshotRequest>> {
        self.received.extend(std::iter::from_fn(|| self.requests.try_recv().ok()));
        Ok(std::mem::take(&mut self.received))
    }
}
