//! The group says who should run a task, and fencing makes sure that nobody else does.
//!
//! A task starts in three steps: it fences, it asks the group whether the slot is still this daemon's, and it reads the
//! checkpoint. Whoever is assigned the slot after the second step fences after the first. So a daemon that wakes from a
//! freeze at any point can at worst make its successor start again, and can never commit after the successor's read.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::daemon::PoolDaemon;
use crate::code::Code;
use crate::config::PoolMode;
use crate::failure::{Failure, Result};
use crate::kafka::{
    KafkaCluster, MAX_TIME_UNCHECKED, TableWatcher, fence_tasks, merge_tasks, transaction_still_open,
};
use crate::sink::{OpenedOutput, Output};
use crate::state::{Checkpoint, CheckpointTable};

/// An open transaction of another task hides this one's checkpoint. After this long the session fails, and says so.
const SETTLE_LIMIT: Duration = Duration::from_secs(20);

pub struct TaskOutput<C, K: KafkaCluster> {
    daemon: Arc<PoolDaemon<C, K>>,
    watcher: K::Watcher,
    /// `None` for the root task.
    shard: Option<String>,
    lease: K::Lease,
    /// `None` until a session has opened the output.
    overlap_ends: Option<Instant>,
}

impl<C, K: KafkaCluster> TaskOutput<C, K> {
    pub fn new(
        daemon: Arc<PoolDaemon<C, K>>,
        watcher: K::Watcher,
        shard: Option<String>,
        lease: K::Lease,
    ) -> Self {
        Self { daemon, watcher, shard, lease, overlap_ends: None }
    }

    /// The root task merges a split stream that a standby pool finds, or whose merge was interrupted.
    fn must_merge(&self, table: &CheckpointTable) -> bool {
        let is_standby = self.daemon.settings.pool_mode() == PoolMode::Standby;
        self.shard.is_none() && table.root_task().is_some_and(|root| root.closed || is_standby)
    }
}

impl<C, K: KafkaCluster> Output for TaskOutput<C, K> {
    type Sink = K::Sink;

    async fn open(
        &mut self,
        check: impl FnOnce(Option<Checkpoint>) -> Result<()>,
    ) -> Result<OpenedOutput<K::Sink>> {
        let (kafka, visible) = (&self.daemon.kafka, self.watcher.look(CheckpointTable::clone)?);
        check(visible.root.clone())?;
        kafka.check_checkpoint_topic().await?;
        let producer = kafka.producer(self.shard.as_deref()).await?;
        // This is only a courtesy to a successor, which need not be fenced by a daemon that can tell it is late.
        kafka.confirm_lease(&self.lease).await?;
        if self.shard.is_none() && self.overlap_ends.is_none() {
            // A daemon outside the pool then stops for good. There may be one even if the last checkpoint is the pool's,
            // since it need not have written any yet.
            kafka.write_claim().await?;
        }
        let producer = kafka.fence(producer).await?;
        if self.must_merge(&visible) {
            fence_tasks(kafka, &visible).await?;
        }
        kafka.confirm_lease(&self.lease).await?;

        let settled = timeout(SETTLE_LIMIT, self.watcher.catch_up()).await;
        settled.map_err(|_| transaction_still_open(&self.daemon.kafka_settings.checkpoint_topic))??;
        let (table, sink) = (self.watcher.look(CheckpointTable::clone)?, kafka.sink(Some(producer)).await?);
        // A daemon that delivers at least once is not fenced, and may have run until the pool's claim. That may have been
        // another daemon's claim, a moment ago, so each task waits as if it had written it.
        let overlap_ends = *self.overlap_ends.get_or_insert(Instant::now() + MAX_TIME_UNCHECKED);
        let (sink, checkpoint) = match &self.shard {
            None if self.must_merge(&table) => merge_tasks(kafka, sink, table).await?,
            None => (sink, table.root),
            Some(shard) => {
                let own =
                    table.live_task(shard).filter(|_| table.root_task().is_some_and(|root| !root.closed));
                let obsolete = || {
                    let cause = "the task is no longer part of the stream";
                    Failure::transient(Code::TaskObsolete, cause, "wait for it to stop")
                };
                (sink, Some(own.ok_or_else(obsolete)?.clone()))
            }
        };
        let (cluster, read_back) = (Some(kafka.cluster_id().await?), Some(kafka.read_back()));
        Ok(OpenedOutput { sink, checkpoint, cluster, overlap_ends: Some(overlap_ends), read_back })
    }
}
