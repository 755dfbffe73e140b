//! The loop that owns a session's state. It takes a batch from the source or the snapshotter, calls the stages on it in
//! turn, and queues the records with the checkpoint that holds after them.
//!
//! Invariant: whenever the checkpoint is queued, every event that it has passed is queued with it or before it. The
//! sink writer commits a checkpoint only together with, or after, all records before it. So a crash at any point
//! resumes from a checkpoint that hides no event, and the loop may be dropped at any `await`.

use std::ops::ControlFlow;

use futures_util::future::OptionFuture;
use tracing::info;

use super::coordinator::Coordinator;
use super::encode::{Encoder, EnrichedEvent, FailedAt};
use super::gap::GapPolicy;
use super::images::ImageFetcher;
use super::queue::QueueSender;
use super::route::EventRouter;
use crate::code::Code;
use crate::config::Settings;
use crate::event::{EventBatch, Timestamp};
use crate::failure::Result;
use crate::oplog::ShardChange;
use crate::sink::Records;
use crate::snapshot::{Snapshotter, apply_catalog_change, note_key_changes};
use crate::source::{ChangeBatch, Gap, Item, Ready, Source};
use crate::state::{Checkpoint, ResumePoint};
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

pub struct StreamLoop<'a, S, K> {
    settings: &'a Settings,
    totals: &'a Totals,
    source: S,
    coordinator: &'a mut K,
    /// `None` in a replay, which has no server to read.
    snapshotter: Option<Snapshotter>,
    router: EventRouter<'a>,
    images: ImageFetcher<'a>,
    encoder: Encoder<'a>,
    queue: QueueSender,
    checkpoint: Checkpoint,
    /// Between two turns, all changes up to this time are queued.
    watermark: Timestamp,
    until: Option<Timestamp>,
}

/// What a session starts with.
pub struct SessionStart<S> {
    pub source: S,
    pub snapshotter: Option<Snapshotter>,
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
        SessionStart { source, snapshotter, checkpoint, until }: SessionStart<S>,
    ) -> Self {
        Self {
            settings,
            totals,
            source,
            coordinator,
            snapshotter,
            router: EventRouter::new(settings),
            images: ImageFetcher::new(settings, totals),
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
        while self.until().is_none_or(|until| self.watermark < until) {
            if split_time.is_some_and(|time| time <= self.watermark) && self.can_split() {
                self.coordinator.split(&mut self.checkpoint, self.watermark);
                self.queue.send_if_new(Vec::new(), &self.checkpoint).await;
                return Ok(Exit::Restart);
            }
            let ready = self.wait(split_time).await;

            // The server reads the next pages while the last pages, and the changes up to the next, are encoded.
            let read_time = match ready {
                None => Some(self.watermark),
                Some(Ok(Ready::UpTo(watermark))) => Some(watermark),
                Some(_) => None,
            };
            let reads = (self.snapshotter.as_mut().zip(read_time))
                .and_then(|(snapshotter, time)| snapshotter.start_reads(time, &self.checkpoint.snapshots));
            self.serve_snapshots().await?;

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
                let unsettled = self.source.unsettled_documents().await?;
                snapshotter.finish_reads(reads, &unsettled, &mut self.checkpoint.snapshots).await?;
            }
        }
        Ok(Exit::Stopped)
    }

    /// An unfinished snapshot puts the end off.
    fn until(&self) -> Option<Timestamp> {
        self.until.filter(|_| !self.checkpoint.snapshots.is_busy())
    }

    /// No work that spans shards may be half done: neither a snapshot, nor a transaction of which one shard may have
    /// published another's part.
    fn can_split(&self) -> bool {
        self.checkpoint.snapshots.running().is_empty()
            && !self.source.open_transactions().is_any_half_published
    }

    /// `None` if it is a snapshot or a request that has work to do, and not the source.
    async fn wait(&mut self, split_time: Option<Timestamp>) -> Option<Result<Ready>> {
        let snapshots = &self.checkpoint.snapshots;
        let goal = if snapshots.is_busy() {
            self.snapshotter.as_ref().and_then(Snapshotter::earliest_time)
        } else {
            self.until
        };
        let snapshot_work = OptionFuture::from(self.snapshotter.as_mut().map(|it| it.has_work(snapshots)));
        tokio::select! {
            biased;
            ready = self.source.wait(goal.max(split_time)) => Some(ready),
            Some(()) = snapshot_work => None,
            () = self.coordinator.has_request(&self.checkpoint) => None,
        }
    }

    /// Publishes the pages that were read as of the watermark, takes on requests, and begins and ends snapshots.
    async fn serve_snapshots(&mut self) -> Result<()> {
        let Self { snapshotter: Some(snapshotter), checkpoint, router, encoder, queue, .. } = self else {
            return Ok(());
        };
        while let Some(page) = snapshotter.next_page(&mut checkpoint.snapshots)? {
            let records = encode_snapshot(router, encoder, page)?;
            snapshotter.note_encoded(records.iter().map(|part| part.bytes.len()).sum());
            queue.send_if_new(records, checkpoint).await;
        }

        self.coordinator
            .take_requests(checkpoint)?
            .into_iter()
            .for_each(|it| snapshotter.requests().submit(it));
        for request in snapshotter.requests().accept(&mut checkpoint.snapshots).await {
            queue.send_and_commit(checkpoint, move || request.confirm()).await;
        }

        let (oldest_prepared, mut records) = (self.source.open_transactions().oldest, Vec::new());
        for marker in snapshotter.poll(&mut checkpoint.snapshots, self.watermark, oldest_prepared).await? {
            records.extend(encode_snapshot(router, encoder, marker)?);
        }
        queue.send_if_new(records, checkpoint).await;
        Ok(())
    }

    async fn take(&mut self, item: Item) -> Result<ControlFlow<Exit>> {
        match item {
            Item::Changes(batch) => self.publish(batch).await?,
            Item::Documents(batch) => {
                let records = encode_snapshot(&mut self.router, &self.encoder, batch)?;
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
            Item::Migrations(time, migrations) => {
                self.coordinator.arrive_at_barrier(time, &migrations, &mut self.checkpoint).await?;
                self.queue.send_and_commit(&self.checkpoint, || ()).await;
                self.coordinator.pass_barrier(time, &migrations, &mut self.checkpoint).await?;
            }
            Item::ShardChange(time, change) => {
                if let ShardChange::Removed { name } = &change {
                    self.queue.send_and_commit(&self.checkpoint, || ()).await;
                    self.coordinator.await_shard_finished(name, &self.checkpoint).await?;
                }
                log_shard_change(time, &change);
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
        let Self { checkpoint, queue, encoder, .. } = self;
        checkpoint.forget_passed_split();
        if let Some(change) = &batch.catalog_change {
            apply_catalog_change(change, self.settings, &mut checkpoint.snapshots)?;
        }
        note_key_changes(batch.events.events(), &mut checkpoint.snapshots);

        let routed = self.router.route_changes(batch.events.events(), checkpoint);
        let (mut fetches, mut last_part) = (self.images.fetch(&routed, &self.source), None);
        let all_but_the_last_part = async {
            while let Some(enriched) = fetches.next().await? {
                for part in encoder.encode(&enriched.events()) {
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
fn encode_snapshot(
    router: &mut EventRouter<'_>,
    encoder: &Encoder<'_>,
    batch: EventBatch,
) -> Result<Vec<Records>> {
    let routed = router.route_snapshot(batch.events());
    let events = Vec::from_iter(routed.iter().map(EnrichedEvent::without_images));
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
