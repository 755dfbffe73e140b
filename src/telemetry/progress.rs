use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::watch;

use super::activity::Activity;
use super::collections::CollectionTotals;
use crate::state::Checkpoint;

#[derive(Debug, Default)]
pub struct Counter(AtomicU64);

impl Counter {
    /// Returns the new total.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Ordering::Relaxed) + amount
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// What this process has done.
#[derive(Debug, Default)]
pub struct Totals {
    pub events: Counter,
    pub bytes: Counter,
    /// How many of the events come from snapshots.
    pub snapshot_events: Counter,
    /// How many of the events are deletes of sweeps and repairs.
    pub swept_keys: Counter,
    pub retries: Counter,
    pub repaired_events: Counter,
    pub dead_letters: Counter,
    pub gaps: Counter,
    pub missing_images: Counter,
    /// Values of rows that went to `_rest`.
    pub rest_values: Counter,
    /// Changes that a rule's `where` has left out.
    pub filtered_events: Counter,
    /// Is sent to whenever a session begins to stream.
    pub session_starts: tokio::sync::watch::Sender<()>,
    pub collections: CollectionTotals,
}

/// The progress of the whole stream, or of one task.
#[derive(Default)]
pub struct Progress {
    pub totals: Arc<Totals>,
    pub activity: Activity,
    checkpoint: watch::Sender<Option<Checkpoint>>,
}

impl Progress {
    pub fn of_a_task(&self) -> Self {
        Self { totals: Arc::clone(&self.totals), ..Self::default() }
    }

    /// The last checkpoint that was saved.
    pub fn checkpoint(&self) -> Option<Checkpoint> {
        self.checkpoint.borrow().clone()
    }

    pub fn set_checkpoint(&self, checkpoint: Option<Checkpoint>) {
        if *self.checkpoint.borrow() != checkpoint {
            self.activity.note_movement();
        }
        self.checkpoint.send_replace(checkpoint);
    }

    /// Call this for a transient failure that ends a session.
    pub fn note_retry(&self, cause: &str) {
        self.totals.retries.add(1);
        self.activity.note_failure(cause);
    }

    /// Waits until the last checkpoint that was saved satisfies `is_wanted`.
    pub async fn saved(&self, is_wanted: impl Fn(&Checkpoint) -> bool) {
        drop(self.checkpoint.subscribe().wait_for(|saved| saved.as_ref().is_some_and(&is_wanted)).await);
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "events: {}", self.totals.events.get())?;
        let unusual = [
            ("with invalid UTF-8", &self.totals.repaired_events),
            ("dead letters", &self.totals.dead_letters),
            ("gaps skipped", &self.totals.gaps),
            ("without a pre-image", &self.totals.missing_images),
            ("values in _rest", &self.totals.rest_values),
        ];
        for (label, counter) in unusual.into_iter().filter(|(_, counter)| counter.get() > 0) {
            write!(f, ", {label}: {}", counter.get())?;
        }
        let global = self.checkpoint().and_then(|checkpoint| checkpoint.global_position());
        global.iter().try_for_each(|global| write!(f, "; the checkpoint is {}", global.position))
    }
}
