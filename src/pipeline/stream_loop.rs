//! The loop that owns a session's state. It takes a batch from the source or the snapshotter, calls the stages on it in
//! turn, and queues the records with the checkpoint that holds after them.
//!
//! Invariant: whenever the checkpoint is queued, every event that it has passed is queued with it or before it. The
//! sink writer commits a checkpoint only together with, or after, all records before it. So a crash at any point
//! resumes from a checkpoint that hides no event, and the loop may be dropped at any `await`.

use std::ops::ControlFlow;

use futures_util::future::OptionFuture;
use tracing::info;

use super::collation::CollationCheck;
use super::coordinator::{Coordinator, RepairRequest, Request};
use super::encode::Encoder;
use super::enriched::EnrichedEvent;
use super::gap::GapPolicy;
use super::heartbeat::Heartbeats;
use super::images::ImageFetcher;
use super::printed::PrintedTracker;
use super::queue::QueueSender;
use super::resolve::SchemaResolver;
use super::route::EventRouter;
use super::transactions::TransactionMarker;
use crate::code::Code;
use crate::config::Settings;
use crate::event::{EventBatch, Timestamp};
use crate::failure::Result;
use crate::format::metadata::MetadataKind;
use crate::oplog::ShardChange;
use crate::sink::Records;
use crate::snapshot::Snapshotter;
use crate::source::{Gap, Item, Ready, Source};
use crate::state::{Checkpoint, CollectionSelector, ResumePoint, Task};
use crate::sweep::{Sweeper, request_repair};
use crate::telemetry::Progress;

/// Why a session ends without a failure.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Exit {
    /// It has reached `--until` or the end of its source, or was asked to stop.
    Stopped,
    /// The checkpoint names other shards or positions than the source reads, or the sink is outdated.
    Restart,
    /// It is a pool's task, and its shard has been removed and read to its end.
    ShardFinished,
}

/// What the loop does with a batch of changes is in `changes.rs`, and its part in sweeps is in `sweeps.rs`.
pub struct StreamLoop<'a, S, K> {
    pub(super) settings: &'a Settings,
    pub(super) progress: &'a Progress,
    pub(super) source: S,
    pub(super) coordinator: &'a mut K,
    /// `None` in a replay, which has no server to read.
    pub(super) snapshotter: Option<Snapshotter>,
    /// `None` in a replay, and if the output cannot be read back.
    pub(super) sweeper: Option<Sweeper>,
    pub(super) printed: PrintedTracker<'a>,
    pub(super) router: EventRouter<'a>,
    pub(super) collations: CollationCheck,
    pub(super) images: ImageFetcher<'a>,
    pub(super) transactions: TransactionMarker,
    /// Only the pipeline that runs the whole stream has them, or a pool's root task.
    heartbeats: Option<Heartbeats<'a>>,
    pub(super) resolver: SchemaResolver,
    pub(super) encoder: Encoder<'a>,
    pub(super) queue: QueueSender,
    pub(super) checkpoint: Checkpoint,
    /// Between two turns, all changes up to this time are queued.
    pub(super) watermark: Timestamp,
    until: Option<Timestamp>,
}

/// What a session starts with.
pub struct SessionStart<S> {
    pub source: S,
    pub snapshotter: Option<Snapshotter>,
    pub sweeper: Option<Sweeper>,
    pub resolver: SchemaResolver,
    pub collations: CollationCheck,
    /// It is durable already.
    pub checkpoint: Checkpoint,
    pub until: Option<Timestamp>,
}

impl<'a, S: Source, K: Coordinator> StreamLoop<'a, S, K> {
    pub async fn new(
        settings: &'a Settings,
        progress: &'a Progress,
        coordinator: &'a mut K,
        queue: QueueSender,
        SessionStart { source, snapshotter, sweeper, resolver, collations, mut checkpoint, until }: SessionStart<S>,
    ) -> Result<Self> {
        let transaction_route = resolver.metadata_route(MetadataKind::Transaction).await?;
        let heartbeat_route = match checkpoint.task.as_ref().is_none_or(Task::is_root) {
            true => resolver.metadata_route(MetadataKind::Heartbeat).await?,
            false => None,
        };
        Ok(Self {
            settings,
            progress,
            source,
            coordinator,
            printed: PrintedTracker::new(settings, snapshotter.is_some()),
            snapshotter,
            router: EventRouter::new(settings, sweeper.is_some()),
            sweeper,
            collations,
            images: ImageFetcher::new(settings, &progress.totals),
            transactions: TransactionMarker::new(settings, &mut checkpoint),
            heartbeats: heartbeat_route.and_then(|route| Heartbeats::new(settings, route)),
            resolver,
            encoder: Encoder::new(settings, &progress.totals, transaction_route),
            queue,
            watermark: checkpoint.reached(),
            checkpoint,
            until,
        })
    }

    /// A failure is returned only after all that came before it has been queued.
    pub async fn run(mut self) -> Result<Exit> {
        let split_time = self.coordinator.split_time(&self.checkpoint);
        self.finish_interrupted_moves().await?;
        while self.until().is_none_or(|until| self.watermark < until) {
            if split_time.is_some_and(|time| time <= self.watermark) && self.can_split() {
                self.coordinator.split(&mut self.checkpoint, self.watermark);
                self.queue.send_if_new(Vec::new(), &self.checkpoint).await;
                return Ok(Exit::Restart);
            }
            let ready = self.wait(split_time).await;
            self.send_heartbeat().await;
            if let ControlFlow::Break(exit) = self.serve_sweeps().await? {
                return Ok(exit);
            }

            self.resolver.note_hold(self.checkpoint.hold().is_some());

            // The server reads the next pages while the last pages, and the changes up to the next, are encoded.
            let read_time = match ready {
                None => Some(self.watermark),
                Some(Ok(Ready::UpTo(watermark))) => Some(watermark),
                Some(_) => None,
            };
            // The root task may be deleting keys of any collection that this task has documents for.
            let is_held =
                self.checkpoint.task.as_ref().is_some_and(|task| !task.is_root() && task.hold.is_some());
            let reads = (self.snapshotter.as_mut().zip(read_time).filter(|_| !is_held))
                .and_then(|(snapshotter, time)| snapshotter.start_reads(time, &self.checkpoint.snapshots));
            self.serve_snapshots().await?;
            let lookup = self.start_sweep_lookup(read_time).await?;

            match ready.transpose()? {
                None => {}
                Some(Ready::End) => break,
                Some(_) => {
                    while let Some(item) = self.source.read(self.until()).await? {
                        if let ControlFlow::Break(exit) = self.take(item).await? {
                            return Ok(exit);
                        }
                    }
                }
            }
            if let Some((snapshotter, reads)) = self.snapshotter.as_mut().zip(reads)
                && reads.time() == self.watermark
            {
                let reads = snapshotter.finish_reads(reads).await;
                let unsettled = self.source.unsettled_documents(reads.documents()).await?;
                snapshotter.keep_pages(reads, &unsettled, &mut self.checkpoint.snapshots)?;
            }
            if let Some(lookup) = lookup {
                self.finish_sweep_lookup(lookup).await?;
            }
        }
        self.stop_unless_topics_have_changed().await
    }

    /// An unfinished snapshot or sweep puts the end off, and so does a repair for a change before the end.
    fn until(&self) -> Option<Timestamp> {
        let Checkpoint { snapshots, sweeps, .. } = &self.checkpoint;
        self.until.filter(|&until| !snapshots.is_busy() && !sweeps.is_busy_as_of(until))
    }

    /// No work that spans shards may be half done: neither a snapshot, nor a transaction of which one shard may have
    /// published another's part. And the checkpoint must have a position in each shard.
    fn can_split(&self) -> bool {
        self.checkpoint.snapshots.running().is_empty()
            && !self.checkpoint.is_through_mongos()
            && !self.source.open_transactions().is_any_half_published
    }

    /// `None` if it is a snapshot, a sweep, a request or a heartbeat that has work to do, and not the source.
    async fn wait(&mut self, split_time: Option<Timestamp>) -> Option<Result<Ready>> {
        let (Checkpoint { snapshots, sweeps, .. }, until) = (&self.checkpoint, self.until());
        let for_snapshots = self.snapshotter.as_ref().and_then(Snapshotter::earliest_time);
        let for_sweeps = self.sweeper.as_ref().and_then(Sweeper::earliest_time);
        let goal = until.max(for_snapshots.filter(|_| snapshots.is_busy())).max(for_sweeps);
        let sweep_work = OptionFuture::from(self.sweeper.as_mut().map(|it| it.has_work(sweeps)));
        let snapshot_work = OptionFuture::from(self.snapshotter.as_mut().map(|it| it.has_work(snapshots)));
        tokio::select! {
            biased;
            ready = self.source.wait(goal.max(split_time)) => Some(ready),
            Some(()) = snapshot_work => None,
            Some(()) = sweep_work => None,
            () = self.coordinator.has_request(&self.checkpoint) => None,
            Some(()) = OptionFuture::from(self.heartbeats.as_ref().map(Heartbeats::until_due)) => None,
        }
    }

    async fn send_heartbeat(&mut self) {
        let delivered = || self.coordinator.delivered_through(&self.progress.checkpoint()?);
        if let Some(heartbeat) = self.heartbeats.as_mut().and_then(|it| it.next(delivered)) {
            self.queue.send_if_new(vec![heartbeat], &self.checkpoint).await;
        }
    }

    /// Publishes the pages that were read as of the watermark, takes on requests, and begins and ends snapshots.
    async fn serve_snapshots(&mut self) -> Result<()> {
        let Self {
            snapshotter: Some(snapshotter),
            checkpoint,
            printed,
            router,
            resolver,
            encoder,
            queue,
            ..
        } = self
        else {
            return Ok(());
        };
        printed.note_new_gap(checkpoint);
        while let Some(page) = snapshotter.next_page(&mut checkpoint.snapshots)? {
            printed.note_snapshot(&page, &mut checkpoint.printed);
            let records = encode_snapshot(router, resolver, encoder, page).await?;
            snapshotter.note_encoded(records.iter().map(|part| part.bytes.len()).sum());
            queue.send_if_new(records, checkpoint).await;
        }

        for request in self.coordinator.take_requests(checkpoint)? {
            match request {
                Request::Snapshot(request) => snapshotter.requests().submit(request),
                Request::Repair(RepairRequest { repair, reply }) => {
                    let keys = repair.keys.len();
                    let outcome =
                        request_repair(self.settings, repair, &mut checkpoint.sweeps).map(|()| keys);
                    queue.send_and_commit(checkpoint, move || drop(reply.send(outcome))).await;
                }
            }
        }
        for request in snapshotter.requests().accept(&mut checkpoint.snapshots).await {
            queue.send_and_commit(checkpoint, move || request.confirm()).await;
        }

        let (oldest_prepared, mut records) = (self.source.open_transactions().oldest, Vec::new());
        for marker in snapshotter.poll(checkpoint, self.watermark, oldest_prepared).await? {
            printed.note_snapshot(&marker, &mut checkpoint.printed);
            records.extend(encode_snapshot(router, resolver, encoder, marker).await?);
        }
        for drop in printed.drops_after_gap(checkpoint, self.watermark) {
            records.extend(encode_snapshot(router, resolver, encoder, drop).await?);
        }
        queue.send_if_new(records, checkpoint).await;
        Ok(())
    }

    async fn take(&mut self, item: Item) -> Result<ControlFlow<Exit>> {
        match item {
            Item::Changes(batch) => self.publish(batch).await?,
            Item::Documents(batch) => {
                let records =
                    encode_snapshot(&mut self.router, &mut self.resolver, &self.encoder, batch).await?;
                self.queue.send_if_new(records, &self.checkpoint).await;
            }
            Item::Gap(Gap { failure, skipped, resume_at }) => {
                GapPolicy::new(self.settings, &self.progress.totals).accept(
                    failure,
                    &skipped,
                    &mut self.checkpoint.snapshots,
                )?;
                if let Some(point) = resume_at {
                    return Ok(self.restart_at(&point).await);
                }
            }
            Item::Restart(point) => return Ok(self.restart_at(&point).await),
            Item::Migrations(time, migrations) => {
                // The root task must not wait for a task that waits for the end of its hold.
                self.coordinator.hold(None, self.watermark, &mut self.checkpoint)?;
                self.coordinator.arrive_at_barrier(time, &migrations, &mut self.checkpoint).await?;
                self.queue.send_and_commit(&self.checkpoint, || ()).await;
                self.coordinator.pass_barrier(time, &migrations, &mut self.checkpoint).await?;
                self.resolver.expect_columns_of_other_tasks();
            }
            Item::ShardChange(time, change, removed_parts) => {
                match &change {
                    ShardChange::Removed { name } => {
                        self.coordinator.hold(None, self.watermark, &mut self.checkpoint)?;
                        self.queue.send_and_commit(&self.checkpoint, || ()).await;
                        self.coordinator.await_shard_finished(name, &self.checkpoint).await?;
                    }
                    // The databases that it brings along have no events. A new task inherits the root task's jobs.
                    ShardChange::Added { name, .. }
                        if self.checkpoint.task.as_ref().is_none_or(Task::is_root) =>
                    {
                        self.checkpoint.snapshots.add(CollectionSelector::OfShard(name.clone()));
                    }
                    ShardChange::Added { .. } => {}
                }
                log_shard_change(time, &change);
                self.checkpoint.removed_parts.extend(removed_parts);
                return Ok(self
                    .restart_at(&self.checkpoint.resume_point().after_shard_change(time, change))
                    .await);
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    async fn restart_at(&mut self, point: &ResumePoint) -> ControlFlow<Exit> {
        self.checkpoint.move_to(point);
        self.queue.send_if_new(Vec::new(), &self.checkpoint).await;
        ControlFlow::Break(if self.checkpoint.is_finished() { Exit::ShardFinished } else { Exit::Restart })
    }
}

/// Snapshot events need no images, and have no resume points between them: all their records go with one checkpoint.
pub(super) async fn encode_snapshot(
    router: &mut EventRouter<'_>,
    resolver: &mut SchemaResolver,
    encoder: &Encoder<'_>,
    batch: EventBatch,
) -> Result<Vec<Records>> {
    let routed = router.route_snapshot(batch.events());
    let events = Vec::from_iter(routed.iter().map(EnrichedEvent::without_images));
    let events = resolver.resolve(events).await.map_err(|failed| failed.failure)?;
    encoder
        .encode(&events)
        .map(|part| part.map(|(_, records)| records).map_err(|failed| failed.failure))
        .collect()
}

fn log_shard_change(time: Timestamp, change: &ShardChange) {
    match change {
        ShardChange::Added { name, .. } => {
            info!(code = %Code::ShardAdded, shard = name, "shard {name:?} was added at {time}; following it from there")
        }
        ShardChange::Removed { name } => info!(
            code = %Code::ShardRemoved,
            shard = name,
            "shard {name:?} was removed at {time}, and has been read to its end"
        ),
    }
}
