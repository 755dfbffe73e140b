//! When the root task asks for a [hold](crate::state::Hold) and ends it. A hold is short, since a task that meets a
//! change of the held collection publishes nothing at all until it ends.

use std::time::Duration;

use tokio::time::Instant;

use crate::event::Timestamp;
use crate::state::{Checkpoint, CheckpointTable, Hold};

/// A task that takes longer is stuck or has no owner, and the others must not wait for it.
const TIME_TO_ANSWER: Duration = Duration::from_secs(2);
/// An idle config server may take until its next periodic noop to reach the tasks' positions. A task that has a change to
/// publish makes it log one at once, so no change waits for this long.
const TIME_TO_REACH_ANSWERS: Duration = Duration::from_secs(15);
const TIME_IN_USE: Duration = Duration::from_secs(1);
/// After a hold that has run its time, the tasks catch up.
const PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct HoldTimer {
    /// When the hold was asked for, and when it was first used. `None` for a hold that an earlier session has left.
    times: Option<(Instant, Option<Instant>)>,
    pause_ends: Option<Instant>,
}

impl HoldTimer {
    /// See [`Coordinator::hold`](crate::pipeline::Coordinator::hold). `checkpoint` is the root task's.
    pub fn hold(
        &mut self,
        table: &CheckpointTable,
        collection: Option<&str>,
        watermark: Timestamp,
        checkpoint: &mut Checkpoint,
    ) -> bool {
        let (Checkpoint { task: Some(task), sweeps, .. }, now) = (checkpoint, Instant::now()) else {
            return false;
        };
        let Some(hold) = &task.hold else {
            if let Some(collection) = collection.filter(|_| self.pause_ends.is_none_or(|end| end <= now)) {
                task.hold = Some(Hold {
                    number: sweeps.next_number(),
                    collection: collection.to_owned(),
                    at: watermark,
                });
                self.times = Some((now, None));
            }
            return false;
        };
        let Some((asked_at, used_since)) =
            self.times.as_mut().filter(|_| collection == Some(&hold.collection))
        else {
            (task.hold, self.times) = (None, None);
            return false;
        };
        let (end, is_usable) = match table.held_through(hold) {
            None => (*asked_at + TIME_TO_ANSWER, false),
            Some(time) if time > watermark => (*asked_at + TIME_TO_REACH_ANSWERS, false),
            Some(_) => (*used_since.get_or_insert(now) + TIME_IN_USE, true),
        };
        if now > end {
            (task.hold, self.times, self.pause_ends) = (None, None, Some(now + PAUSE));
        }
        is_usable && now <= end
    }
}
