use std::sync::Arc;

use bson::oid::ObjectId;
use tokio::sync::mpsc;
use tracing::info;

use super::barrier::{Barrier, wait_for_shards};
use super::daemon::PoolDaemon;
use super::delivered::VisibleTime;
use super::hold::HoldTimer;
use crate::code::Code;
use crate::event::{Position, SourceEvent, Timestamp};
use crate::failure::Result;
use crate::kafka::{KafkaCluster, TableWatcher};
use crate::oplog::Migration;
use crate::pipeline::{Coordinator, Request, Standalone};
use crate::source::Connector;
use crate::state::{Checkpoint, CheckpointTable, CollectionSelector, PoolSnapshotRequest, Sweep, Task};
use crate::sweep::waits_for_snapshots;

/// The coordinator of a pool's task. Until the stream is split, the root task has no others to wait for.
pub struct PoolCoordinator<C, K: KafkaCluster> {
    daemon: Arc<PoolDaemon<C, K>>,
    watcher: K::Watcher,
    /// For the requests that this daemon passes to the root task of a stream that is whole.
    direct: Standalone,
    hold_timer: HoldTimer,
    visible_time: VisibleTime,
}

impl<C: Connector, K: KafkaCluster> PoolCoordinator<C, K> {
    pub fn new(
        daemon: Arc<PoolDaemon<C, K>>,
        watcher: K::Watcher,
        requests: mpsc::Receiver<Request>,
    ) -> Self {
        Self {
            daemon,
            watcher,
            direct: Standalone::new(requests),
            hold_timer: HoldTimer::default(),
            visible_time: VisibleTime::default(),
        }
    }

    fn barrier(&self, time: Timestamp) -> Barrier<'_, C, K::Watcher> {
        Barrier {
            time,
            settings: &self.daemon.settings,
            connector: &*self.daemon.connector,
            watcher: &self.watcher,
        }
    }
}

impl<C: Connector, K: KafkaCluster> Coordinator for PoolCoordinator<C, K> {
    const IS_POOLED: bool = true;

    async fn has_request(&mut self, checkpoint: &Checkpoint) {
        let Some(task) = &checkpoint.task else { return self.direct.has_request(checkpoint).await };
        // `take_requests` meets any failure too.
        let has_news = |table: &CheckpointTable| {
            table.requests_from(task.request_offset).next().is_some() || table.has_sweeps_to_share(checkpoint)
        };
        drop(self.watcher.wait_for(has_news).await);
    }

    fn take_requests(&mut self, checkpoint: &mut Checkpoint) -> Result<Vec<Request>> {
        let Checkpoint { task: Some(task), snapshots, sweeps, .. } = checkpoint else {
            return self.direct.take_requests(checkpoint);
        };
        // A request that was passed on just before the split would reach this task's shard alone. Its sender is told
        // to try again when it is dropped.
        self.direct.take_requests(&mut Checkpoint::default())?;
        self.watcher.look(|table| table.update_task(task, snapshots, sweeps)).map(|()| Vec::new())
    }

    /// A shard that was ahead of the others at the start has published changes that no task may publish again.
    fn split_time(&self, start: &Checkpoint) -> Option<Timestamp> {
        let furthest = start.positions().iter().map(|shard| shard.position.touched()).max();
        furthest.filter(|_| start.task.is_none() && self.daemon.splits_by_shard())
    }

    fn split(&self, checkpoint: &mut Checkpoint, watermark: Timestamp) {
        let position = Position::Time { ts: watermark.next() };
        info!(code = %Code::StreamSplit, "splitting the stream by shard {position}");
        let mut point = checkpoint.resume_point();
        point.shards.iter_mut().for_each(|shard| shard.position = position);
        checkpoint.move_to(&point);
        checkpoint.task = Some(Task::root(ObjectId::new().to_hex()));
    }

    async fn spawn_tasks(&self, checkpoint: &mut Checkpoint) -> Result<Vec<Checkpoint>> {
        if checkpoint.task.as_ref().is_some_and(|task| !task.is_root()) {
            return Ok(Vec::new());
        }
        let (spawned, slots) = self.watcher.look(|table| (table.spawn_tasks(checkpoint), table.slots()))?;
        let slots = spawned.iter().flat_map(|it| &it.task).map(|task| task.slot + 1).fold(slots, i32::max);
        self.daemon.kafka.ensure_slots(slots).await.map(|()| spawned)
    }

    async fn arrive_at_barrier(
        &self,
        time: Timestamp,
        migrations: &[Migration],
        checkpoint: &mut Checkpoint,
    ) -> Result<()> {
        let Checkpoint { task: Some(task), snapshots, sweeps, .. } = checkpoint else { return Ok(()) };
        self.barrier(time).arrive(migrations, task, snapshots, sweeps).await
    }

    async fn pass_barrier(
        &self,
        time: Timestamp,
        migrations: &[Migration],
        checkpoint: &mut Checkpoint,
    ) -> Result<()> {
        let Checkpoint { task: Some(task), snapshots, .. } = checkpoint else { return Ok(()) };
        self.barrier(time).pass(migrations, task, snapshots).await
    }

    /// The root task waits, since a shard's name and slot may be used again only once its task has finished.
    async fn await_shard_finished(&self, shard: &str, checkpoint: &Checkpoint) -> Result<()> {
        if checkpoint.task.as_ref().is_none_or(|task| task.shard == shard) {
            return Ok(());
        }
        wait_for_shards(&self.watcher, "to be read to its end", |table| {
            table.live_tasks().map(|(task, _)| task.shard.as_str()).find(|&live| live == shard)
        })
        .await
    }

    async fn request_snapshot(
        &self,
        names: &[String],
        needs_new_session: bool,
        checkpoint: &mut Checkpoint,
    ) -> Result<()> {
        let Some(Task { epoch, .. }) = &checkpoint.task else {
            return self.direct.request_snapshot(names, needs_new_session, checkpoint).await;
        };
        let patterns =
            CollectionSelector::of_names(names).patterns().into_iter().flat_map(str::parse).collect();
        let request =
            PoolSnapshotRequest { epoch: epoch.clone(), patterns, needs_new_session, ..Default::default() };
        self.daemon.kafka.append_request(request).await
    }

    fn delivered_through(&mut self, committed: &Checkpoint) -> Option<Timestamp> {
        match &committed.task {
            None => committed.delivered_through(),
            Some(_) => self.watcher.look(|table| self.visible_time.advance(table)).ok()?,
        }
    }

    fn share_sweeps(&self, checkpoint: &mut Checkpoint) -> Result<bool> {
        self.watcher.look(|table| table.share_sweeps(checkpoint))
    }

    fn allows_sweep(&self, sweep: &Sweep) -> bool {
        let waits_for = |snapshots: &_| waits_for_snapshots(sweep, &self.daemon.settings, snapshots);
        self.watcher.look(|table| table.allows_sweep(sweep, waits_for)).unwrap_or(false)
    }

    fn hold(
        &mut self,
        collection: Option<&str>,
        watermark: Timestamp,
        checkpoint: &mut Checkpoint,
    ) -> Result<bool> {
        match &checkpoint.task {
            None => self.direct.hold(collection, watermark, checkpoint),
            Some(task) if task.is_root() => {
                self.watcher.look(|table| self.hold_timer.hold(table, collection, watermark, checkpoint))
            }
            Some(_) => Ok(false),
        }
    }

    async fn await_end_of_hold(&self, events: &[SourceEvent<'_>], checkpoint: &Checkpoint) -> Result<()> {
        let task = checkpoint.task.as_ref().filter(|task| !task.is_root());
        let Some(hold) = task.and_then(|task| task.hold.as_ref()) else { return Ok(()) };
        let runs = events.chunk_by(|one, next| one.event.namespace == next.event.namespace);
        let mut names = runs.map(|run| run[0].event.namespace.full_name());
        if !names.any(|name| self.daemon.settings.share_topic(&name, &hold.collection)) {
            return Ok(());
        }
        wait_for_shards(&self.watcher, "to end a step of its sweep", |table| {
            table.root_task().filter(|_| table.is_current(Some(hold))).map(|root| root.shard.as_str())
        })
        .await
    }
}
