//! The loop's part in a batch of changes: it notes what they make owed, and takes them through the stages.

use super::added_shards::note_doubtful_drops;
use super::coordinator::Coordinator;
use super::enriched::FailedAt;
use super::filter::Filtered;
use super::queue::QueueSender;
use super::stream_loop::StreamLoop;
use super::transactions::TransactionMarker;
use crate::event::{CatalogChange, Namespace};
use crate::failure::Result;
use crate::sink::{Records, Route};
use crate::snapshot::{apply_catalog_change, note_key_changes};
use crate::source::{ChangeBatch, Source};
use crate::state::Checkpoint;
use crate::sweep::owe_for_changes;

impl<S: Source, K: Coordinator> StreamLoop<'_, S, K> {
    /// A large batch is queued in parts, each with the point just before the next part's first event.
    pub(super) async fn publish(&mut self, batch: ChangeBatch) -> Result<()> {
        self.note_consequences(&batch).await?;
        let Self { settings, progress, checkpoint, queue, transactions, resolver, encoder, .. } = self;
        let (mut routed, stop) = self.router.route_changes(batch.events.events(), checkpoint);
        let stop = self.collations.check(&mut routed).await.or(stop);
        if batch.catalog_change.is_some() {
            self.collations.forget();
        }
        self.printed.note_changes(&routed, &mut checkpoint.printed);

        let (mut fetches, mut last_part) = (self.images.fetch(&routed, &self.source), None);
        let all_but_the_last_part = async {
            while let Some(enriched) = fetches.next().await? {
                let events = enriched.events();
                let filtered = Filtered::new(settings, &events);
                progress.totals.filtered_events.add(filtered.left_out());
                let mut events = resolver.resolve(filtered.apply(events)).await?;
                let marks = transactions.mark(&mut events);
                events.iter_mut().zip(&marks).for_each(|(event, marks)| event.marks = Some(marks));

                let mut unpassed = &events[..];
                for part in encoder.encode(&events) {
                    let next = part.as_ref().map_or_else(|failed| failed.event, |(first, _)| *first);
                    transactions.pass(&mut unpassed, Some(next), checkpoint);
                    if let Some(earlier) = last_part.replace(part?.1) {
                        checkpoint.move_to(&batch.start.advanced_to(next.before()));
                        send_part(queue, transactions, Some(earlier), checkpoint, &batch).await;
                    }
                }
                transactions.pass(&mut unpassed, None, checkpoint);
            }
            stop.map_or(Ok(()), Err)
        };
        let (end, outcome) = match all_but_the_last_part.await {
            Ok(()) => (batch.end.as_ref().clone(), Ok(())),
            // A checkpoint before such an event must not hold what the event does to the snapshots.
            Err(FailedAt { failure, .. }) if batch.catalog_change.is_some() => return Err(failure),
            Err(FailedAt { event, failure }) => (batch.start.advanced_to(event.before()), Err(failure)),
        };
        checkpoint.move_to(&end);
        for ended in transactions.end_at(&end, checkpoint) {
            encoder.append_end(last_part.get_or_insert_default(), &ended);
        }
        send_part(queue, transactions, last_part, checkpoint, &batch).await;
        outcome.inspect(|()| self.watermark = batch.watermark.unwrap_or(self.watermark))
    }

    /// Waits until the batch may be published, and notes the snapshots, sweeps and repairs that it calls for.
    async fn note_consequences(&mut self, batch: &ChangeBatch) -> Result<()> {
        let Self { settings, checkpoint, coordinator, .. } = self;
        let (events, change) = (batch.events.events(), batch.catalog_change.as_ref());
        coordinator.await_end_of_hold(events, checkpoint).await?;
        self.resolver.note_hold(checkpoint.hold().is_some());
        checkpoint.forget_passed_split();
        if let Some(change) = change {
            apply_catalog_change(change, settings, &mut checkpoint.snapshots)?;
        }
        note_doubtful_drops(checkpoint, events);
        note_key_changes(events, &mut checkpoint.snapshots);
        if let Some(sweeper) = &mut self.sweeper {
            sweeper.note_changes(events, change);
            owe_for_changes(settings, events, change, checkpoint);
            if let Some(CatalogChange::ShardKey { name }) = change
                && Route::new(settings, Namespace::parse(name.as_bytes())).is_mirror()
            {
                coordinator.request_snapshot(std::slice::from_ref(name), false, checkpoint).await?;
            }
        }
        Ok(())
    }
}

async fn send_part(
    queue: &mut QueueSender,
    transactions: &mut TransactionMarker,
    part: Option<Records>,
    checkpoint: &Checkpoint,
    batch: &ChangeBatch,
) {
    queue.holds_commit = transactions.holds_commit(part.as_ref().map_or(0, |it| it.bytes.len()), checkpoint);
    queue.send_changes(part, checkpoint, &batch.start).await;
}
