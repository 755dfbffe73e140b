//! Which documents a topic ought to have.
//!
//! A document that the topic lacks is missing only if the stream should have published it. A document is unverifiable
//! if it is older than the stream and no snapshot has read it, or if Kafka has deleted its records.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;

use tracing::warn;

use crate::code::Code;
use crate::event::{EventId, Timestamp};
use crate::kafka::Retention;
use crate::state::Checkpoint;

/// A record's timestamp comes from the daemon's clock, and the time of its change from MongoDB's.
const CLOCK_SKEW_SECONDS: i64 = 60;

/// An event after which a consumer has none of the collection's documents.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reset {
    /// The collection was dropped, or renamed to another name.
    Emptied,
    /// Another collection was renamed to this name, and its documents have no records in this topic.
    Replaced,
}

/// What a topic says of one collection as a whole.
#[derive(Default)]
pub struct History {
    pub retention: Retention,
    resets: BTreeMap<EventId, Reset>,
    first_event: Option<Timestamp>,
    /// The time of each snapshot's first event, by the snapshot's number.
    snapshots: HashMap<u32, Timestamp>,
    /// Kafka may have deleted the record of any change before this.
    pub trimmed_until: Timestamp,
    /// The topic ought to have every document.
    pub is_complete: bool,
    /// The topic ought to have the documents that were inserted from this time on.
    pub expects_inserts_from: Option<Timestamp>,
}

impl History {
    pub fn note_event(&mut self, id: EventId) {
        self.first_event = Some(self.first_event.map_or(id.ts, |first| first.min(id.ts)));
        if id.is_of_whole_snapshot() {
            self.snapshots.entry(id.index).and_modify(|first| *first = id.ts.min(*first)).or_insert(id.ts);
        }
    }

    pub fn note_reset(&mut self, id: EventId, reset: Reset) {
        self.resets.insert(id, reset);
    }

    /// Call this once the topic has been read. `checkpoint` was read before the scan, so a snapshot or a drop that it
    /// has passed precedes every read of the scan.
    pub fn close(&mut self, retention: Retention, checkpoint: &Checkpoint, name: &str) {
        self.retention = retention;
        self.trimmed_until = retention.trimmed_until_millis.map_or(Timestamp::ZERO, |millis| {
            Timestamp::new((millis / 1000 + CLOCK_SKEW_SECONDS).try_into().unwrap_or(u32::MAX), 0)
        });
        let those = |kind| self.resets.iter().filter(move |&(_, &reset)| reset == kind).map(|(id, _)| id.ts);
        let last_loss = those(Reset::Replaced).fold(self.trimmed_until, Timestamp::max);

        let passed = checkpoint.global_position().map_or(Timestamp::ZERO, |global| global.position.reached());
        let is_pending = checkpoint.snapshots.is_pending(name);
        if is_pending {
            warn!(
                code = %Code::VerifySnapshotUnfinished,
                ns = name,
                "a snapshot of {name:?} was not finished: verify it again afterwards"
            );
        }
        let snapshotted = self.snapshots.values().copied().filter(|_| !is_pending);
        let covered = checkpoint.snapshots.covers(name).then_some(Timestamp::ZERO);
        let mut fresh_starts = those(Reset::Emptied).chain(snapshotted).chain(covered);
        self.is_complete = fresh_starts.any(|time| (last_loss..=passed).contains(&time));
        self.expects_inserts_from = self.first_event.map(|first| first.max(last_loss));
    }

    /// The resets after this event, in order.
    pub fn resets_after(&self, id: Option<EventId>) -> impl Iterator<Item = EventId> {
        self.resets.range((id.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded)).map(|(&id, _)| id)
    }
}
