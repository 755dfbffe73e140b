//! Pauses between attempts. The `backoff` crate is unmaintained, so it is used here and nowhere else.

use std::time::{Duration, Instant};

use backoff::backoff::Backoff as _;
use backoff::{ExponentialBackoff, ExponentialBackoffBuilder};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(3);

/// Pauses that grow, with jitter, and never run out.
#[derive(Debug)]
pub struct Backoff(ExponentialBackoff);

impl Default for Backoff {
    fn default() -> Self {
        Self(
            ExponentialBackoffBuilder::new()
                .with_initial_interval(FIRST_PAUSE)
                .with_max_interval(LONGEST_PAUSE)
                // The crate's default is to give up after 15 minutes.
                .with_max_elapsed_time(None)
                .build(),
        )
    }
}

impl Backoff {
    pub fn next_pause(&mut self) -> Duration {
        self.0.next_backoff().unwrap_or(LONGEST_PAUSE)
    }
}

/// Keeps a lasting trouble in the log without flooding it.
#[derive(Debug, Default)]
pub struct Reminder {
    last: Option<Instant>,
}

impl Reminder {
    const INTERVAL: Duration = Duration::from_secs(30);

    /// True the first time, and then once in a while.
    pub fn is_due(&mut self) -> bool {
        let due = self.last.is_none_or(|last| last.elapsed() >= Self::INTERVAL);
        if due {
            self.last = Some(Instant::now());
        }
        due
    }

    /// Ends the trouble. Returns whether it had been reported.
    pub fn clear(&mut self) -> bool {
        self.last.take().is_some()
    }
}
