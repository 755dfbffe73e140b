//! Tells a stalled stream from one that is quiet, or behind but moving.

use std::time::Duration;

use super::model::{Kind, Problem};

const STALL: Duration = Duration::from_secs(10);

/// Of the stream, or of one unit of it, in this daemon.
#[derive(Default)]
pub struct Vitals {
    /// The most of any of its shards.
    pub lag: Duration,
    pub is_copying: bool,
    /// Since its checkpoint last changed.
    pub time_since_progress: Duration,
    pub output_wait: Duration,
    /// One that is being retried.
    pub failure: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Well,
    /// It could deliver nothing, but nothing is waiting.
    Hindered(Problem),
    Stalled(Problem),
}

impl Vitals {
    /// `subject` names the stream or the unit.
    pub fn judge(&self, subject: &str, to_kafka: bool) -> Verdict {
        let is_output_stuck = self.output_wait >= STALL / 2;
        let stuck_output = if to_kafka { "Kafka confirms nothing" } else { "the output is blocked" };
        let obstacle = if is_output_stuck { Some(stuck_output) } else { self.failure.as_deref() };
        // A copy may take long to plan, or be throttled, so it counts only with a known obstacle.
        let has_work = self.lag >= STALL || (self.is_copying && obstacle.is_some());
        if has_work && self.time_since_progress >= STALL {
            let why = obstacle.unwrap_or("it is waiting for MongoDB, or for another shard; see the log");
            let seconds = self.time_since_progress.as_secs();
            let message =
                format!("{subject} is stalled, with events waiting and no progress for {seconds} s: {why}");
            return Verdict::Stalled(Problem::new(Kind::Stalled, message));
        }
        let held_up = |why| Problem::new(Kind::Stalled, format!("{subject} is held up: {why}"));
        match obstacle {
            Some(why) if is_output_stuck => Verdict::Hindered(held_up(why)),
            Some(why) => Verdict::Stalled(held_up(why)),
            None => Verdict::Well,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LONG: Duration = Duration::from_secs(3600);

    #[test]
    fn a_stall_takes_both_waiting_work_and_a_checkpoint_that_stands_still() {
        let judge = |vitals: Vitals| vitals.judge("it", true);
        let still = || Vitals { time_since_progress: LONG, ..Vitals::default() };
        assert_eq!(judge(still()), Verdict::Well);
        assert_eq!(judge(Vitals { lag: LONG, ..Vitals::default() }), Verdict::Well);
        assert_eq!(judge(Vitals { is_copying: true, ..still() }), Verdict::Well);
        assert!(matches!(judge(Vitals { output_wait: LONG, ..still() }), Verdict::Hindered(_)));
        assert!(matches!(judge(Vitals { failure: Some(String::new()), ..still() }), Verdict::Stalled(_)));
        assert!(matches!(judge(Vitals { lag: LONG, ..still() }), Verdict::Stalled(_)));
        assert!(matches!(
            judge(Vitals { is_copying: true, output_wait: LONG, ..still() }),
            Verdict::Stalled(_)
        ));
    }
}
