//! The loop that owns a session's state. It takes a batch from the source or the snapshotter, calls the stages on it in
//! turn, and queues the records with the checkpoint that holds after them.
//!
//! Invariant: whenever the checkpoint is queued, every event that it has passed is queued with it or before it. The
//! sink writer commits a checkpoint only together with, or after, all records before it. So a crash at any point
//! resumes from a checkpoint that hides no event, and the loop may be dropped at any `await`.

use std::ops::ControlFlow;

use futures_util::future::OptionFuture;
use tracing::info;

use super::added_shards::note_doubtful_drops;
use super::coordinator::{Coordinator, RepairRequest, Request};
use super::encode::{Encoder, EnrichedEvent, FailedAt};
use super::gap::GapPolicy;
use super::images::ImageFetcher;
use super::printed::PrintedTracker;
use super::queue::QueueSender;
use super::resolve::SchemaResolver;
use super::route::EventRouter;
use crate::code::Code;
use crate::config::Settings;
use crate::event::{CatalogChange, EventBatch, Namespace, Timestamp};
use crate::failure::Result;
use crate::oplog::ShardChange;
use crate::sink::Records;
use crate::sink::Route;
use crate::snapshot::{Snapshotter, apply_catalog_change, note_key_changes};
use crate::source::{ChangeBatch, Gap, Item, Ready, Source};
use crate::state::{Checkpoint, CollectionSelector, ResumePoint, Task};
use crate::sweep::{Sweeper, owe_for_changes, request_repair};
use crate::telemetry::Totals;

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

/// The loop's part in sweeps is in `sweeps.rs`.
pub struct StreamLoop<'a, S, K> {
    settings: &'a Settings,
    totals: &'a Totals,
    pub(super) source: S,
    pub(super) coordinator: &'a mut K,
    /// `None` in a replay, which has no server to read.
    pub(super) snapshotter: Option<Snapshotter>,
    /// `None` in a replay, and if the output cannot be read back.
    pub(super) sweeper: Option<Sweeper>,
    printed: PrintedTracker<'a>,
    pub(super) router: EventRouter<'a>,
    images: ImageFetcher<'a>,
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
    /// It is durable already.
    pub checkpoint: Checkpoint,
    pub until: Option<Timestamp>,
}

impl<'a, S: Source, K: Coordinator> StreamLoop<'a, S, K> {
    pub fn new(
        settings: &'a Settings,
        totals: &'a Totals,
        coordinator: &'a mut K,
        queue: QueueSender,
        SessionStart { source, snapshotter, sweeper, resolver, checkpoint, until }: SessionStart<S>,
    ) -> Self {
        Self {
            settings,
            totals,
            source,
            coordinator,
            printed: PrintedTracker::new(settings, snapshotter.is_some()),
            snapshotter,
            router: EventRouter::new(settings, sweeper.is_some()),
            sweeper,
            images: ImageFetcher::new(settings, totals),
            resolver,
            encoder: Encoder::new(settings, totals),
            queue,
            watermark: checkpoint.reached(),
            checkpoint,
            until,
        }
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

    /// `None` if it is a snapshot, a sweep or a request that has work to do, and not the source.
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
                GapPolicy::new(self.settings, self.totals).accept(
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

    /// Routes, enriches and encodes a batch of changes. A large batch is queued in parts, each with the point just before
    /// the next part's first event.
    async fn publish(&mut self, batch: ChangeBatch) -> Result<()> {
        let Self { checkpoint, queue, resolver, encoder, .. } = self;
        self.coordinator.await_end_of_hold(batch.events.events(), checkpoint).await?;
        resolver.note_hold(checkpoint.hold().is_some());
        checkpoint.forget_passed_split();
        if let Some(change) = &batch.catalog_change {
            apply_catalog_change(change, self.settings, &mut checkpoint.snapshots)?;
        }
        note_doubtful_drops(checkpoint, batch.events.events());
        note_key_changes(batch.events.events(), &mut checkpoint.snapshots);
        if let Some(sweeper) = &mut self.sweeper {
            let (events, change) = (batch.events.events(), batch.catalog_change.as_ref());
            sweeper.note_changes(events, change);
            owe_for_changes(self.settings, events, change, checkpoint);
            if let Some(CatalogChange::ShardKey { name }) = change
                && Route::new(self.settings, Namespace::parse(name.as_bytes())).is_mirror()
            {
                self.coordinator.request_snapshot(std::slice::from_ref(name), false, checkpoint).await?;
            }
        }

        let routed = self.router.route_changes(batch.events.events(), checkpoint);
        self.printed.note_changes(&routed, &mut checkpoint.printed);
        let (mut fetches, mut last_part) = (self.images.fetch(&routed, &self.source), None);
        let all_but_the_last_part = async {
            while let Some(enriched) = fetches.next().await? {
                for part in encoder.encode(&resolver.resolve(enriched.events()).await?) {
                    let (first, part) = part?;
                    if let Some(earlier) = last_part.replace(part) {
                        checkpoint.move_to(&batch.start.advanced_to(first.before()));
                        queue.send_changes(Some(earlier), checkpoint, &batch.start).await;
                    }
                }
            }
            Ok(())
        };
        match all_but_the_last_part.await {
            Ok(()) => {
                checkpoint.move_to(&batch.end);
                queue.send_changes(last_part, checkpoint, &batch.start).await;
                self.watermark = batch.watermark.unwrap_or(self.watermark);
                Ok(())
            }
            // A checkpoint before such an event must not hold what the event does to the snapshots.
            Err(FailedAt { failure, .. }) if batch.catalog_change.is_some() => Err(failure),
            Err(FailedAt { event, failure }) => {
                checkpoint.move_to(&batch.start.advanced_to(event.before()));
                queue.send_changes(last_part, checkpoint, &batch.start).await;
                Err(failure)
            }
        }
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
