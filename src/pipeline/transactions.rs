//! With `--transactions`, the stage that numbers the events of each transaction, and finds where it ends.
//!
//! Invariant: a checkpoint holds the counts of exactly the events before it, so a stream that resumes within a transaction
//! goes on counting. The numbering runs ahead of the queue, and therefore has counts of its own.

use tracing::warn;

use super::enriched::{EnrichedEvent, TransactionMarks};
use crate::code::Code;
use crate::config::Settings;
use crate::event::EventId;
use crate::state::{Checkpoint, ResumePoint, TransactionCount, TransactionCounts};

/// Kafka aborts a transaction that takes a minute, and this much gets through in less, even at 2 MB a second.
const MAX_ATOMIC_BYTES: usize = 64 << 20;

pub struct TransactionMarker {
    is_on: bool,
    is_exactly_once: bool,
    numbered: TransactionCounts,
    /// The first event of the transaction that the last part ended in, and the bytes of the parts since it began.
    open: Option<(EventId, usize)>,
}

impl TransactionMarker {
    pub fn new(settings: &Settings, checkpoint: &mut Checkpoint) -> Self {
        if !settings.marks_transactions {
            checkpoint.transactions = TransactionCounts::default();
        }
        let (is_on, is_exactly_once) = (settings.marks_transactions, settings.is_exactly_once());
        Self { is_on, is_exactly_once, numbered: checkpoint.transactions.clone(), open: None }
    }

    /// Leaves out the events that have no record, and returns the marks of the others. None if it is off.
    pub fn mark(&mut self, events: &mut Vec<EnrichedEvent<'_>>) -> Vec<TransactionMarks> {
        if !self.is_on {
            return Vec::new();
        }
        events.retain(EnrichedEvent::has_record);
        events.iter().map(|it| count(&mut self.numbered, it)).collect()
    }

    /// Moves the checkpoint's counts past the `events` that come before `next`, or past all, and takes those off.
    pub fn pass(
        &self,
        events: &mut &[EnrichedEvent<'_>],
        next: Option<EventId>,
        checkpoint: &mut Checkpoint,
    ) {
        if self.is_on {
            let passed = events.partition_point(|it| next.is_none_or(|next| it.event.id < next));
            events
                .split_off(..passed)
                .into_iter()
                .flatten()
                .for_each(|it| drop(count(&mut checkpoint.transactions, it)));
        }
    }

    /// For the end of a batch, when all its events have been passed. Returns the transactions that end with it.
    pub fn end_at(&mut self, point: &ResumePoint, checkpoint: &mut Checkpoint) -> Vec<TransactionCount> {
        self.numbered.end_at(point);
        checkpoint.transactions.end_at(point)
    }

    /// Whether a commit must wait for the rest of a transaction, after a part of this size with this checkpoint.
    pub fn holds_commit(&mut self, bytes: usize, checkpoint: &Checkpoint) -> bool {
        let earlier = self.open.take();
        let Some(first) = checkpoint.transactions.oldest().filter(|_| self.is_exactly_once) else {
            return false;
        };
        let so_far = earlier.filter(|&(id, _)| id == first).map(|(_, so_far)| so_far);
        let (_, total) = *self.open.insert((first, so_far.map_or(0, |so_far| so_far + bytes)));
        if total > MAX_ATOMIC_BYTES && so_far <= Some(MAX_ATOMIC_BYTES) {
            warn!(
                code = %Code::TransactionSplit,
                event = %first,
                "the transaction that begins with event {first} has more than {} MiB of records, so consumers get it in \
                 parts; its END record still says when it is whole",
                MAX_ATOMIC_BYTES >> 20
            );
        }
        total <= MAX_ATOMIC_BYTES
    }
}

fn count(
    counts: &mut TransactionCounts,
    EnrichedEvent { event, route, .. }: &EnrichedEvent<'_>,
) -> TransactionMarks {
    TransactionMarks {
        ended: counts.end_before(event.id),
        place: counts.count(event, &route.destination.namespace),
    }
}
