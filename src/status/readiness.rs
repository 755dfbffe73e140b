//! Tells a stalled stream from one that is quiet, or behind but moving.

use std::time::Duration;

use super::model::{Kind, Problem};

const STALL: Duration = Duration::from_secs(10);

/// What readiness is judged by, for the whole stream or for one task in this daemon.
#[derive(Default)]
pub struct TaskHealth {
    /// The highest lag of any of the task's shards.
    pub lag: Duration,
    pub has_pending_snapshot: bool,
    /// The time since the checkpoint last changed.
    pub time_since_progress: Duration,
    pub output_wait: Duration,
    /// The cause of a failure that is being retried.
    pub failure: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Readiness {
    Ready,
    /// The output is blocked, but no events have waited for long.
    Degraded(Problem),
    Stalled(Problem),
}

impl TaskHealth {
    /// `subject` names the stream or the task in messages.
    pub fn judge(&self, subject: &str, to_kafka: bool) -> Readiness {
        let is_output_stuck = self.output_wait >= STALL / 2;
        let stuck_output = if to_kafka { "Kafka confirms nothing" } else { "the output is blocked" };
        let cause = if is_output_stuck { Some(stuck_output) } else { self.failure.as_deref() };
        // A snapshot may take long to plan, or be throttled, so it counts as waiting work only if a cause of delay is
        // known.
        let has_work = self.lag >= STALL || (self.has_pending_snapshot && cause.is_some());
        if has_work && self.time_since_progress >= STALL {
            let why = cause.unwrap_or("it is waiting for MongoDB, or for another shard; see the log");
            let seconds = self.time_since_progress.as_secs();
            let message =
                format!("{subject} is stalled, with events waiting and no progress for {seconds} s: {why}");
            return Readiness::Stalled(Problem::new(Kind::Stalled, message));
        }
        let held_up = |why| Problem::new(Kind::Stalled, format!("{subject} is held up: {why}"));
        match cause {
            Some(why) if is_output_stuck => Readiness::Degraded(held_up(why)),
            Some(why) => Readiness::Stalled(held_up(why)),
            None => Readiness::Ready,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(3600);

    #[test]
    fn a_stall_takes_both_waiting_work_and_a_checkpoint_that_stands_still() {
        let judge = |health: TaskHealth| health.judge("it", true);
        let still = || TaskHealth { time_since_progress: LONG, ..TaskHealth::default() };
        assert_eq!(judge(still()), Readiness::Ready);
        assert_eq!(judge(TaskHealth { lag: LONG, ..TaskHealth::default() }), Readiness::Ready);
        assert_eq!(judge(TaskHealth { has_pending_snapshot: true, ..still() }), Readiness::Ready);
        assert!(matches!(judge(TaskHealth { output_wait: LONG, ..still() }), Readiness::Degraded(_)));
        assert!(matches!(
            judge(TaskHealth { failure: Some(String::new()), ..still() }),
            Readiness::Stalled(_)
        ));
        assert!(matches!(judge(TaskHealth { lag: LONG, ..still() }), Readiness::Stalled(_)));
        assert!(matches!(
            judge(TaskHealth { has_pending_snapshot: true, output_wait: LONG, ..still() }),
            Readiness::Stalled(_)
        ));
    }
}
