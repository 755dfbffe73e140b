//! When `--source auto` leaves the oplog while it runs, and when it goes back.

use std::time::Duration;

use tokio::time::Instant;

use super::choice::{Choice, Reason};
use crate::failure::Failure;

/// Each change of source is a new session, so a server that logs many unknown entries is read through its change stream
/// for longer and longer.
const SHORTEST_STAY: Duration = Duration::from_secs(10);
const LONGEST_STAY: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Fallback {
    /// Set while the change stream is read in place of the oplog.
    pub choice: Option<Choice>,
    /// The length of the last stay.
    stay: Duration,
    returned_at: Option<Instant>,
}

impl Fallback {
    pub fn begin(&mut self, reason: Reason, failure: &Failure) {
        let is_soon = self.returned_at.is_some_and(|returned| returned.elapsed() < LONGEST_STAY);
        self.stay = if is_soon { LONGEST_STAY.min(2 * self.stay) } else { SHORTEST_STAY };
        let mut choice = Choice::in_place_of_oplog(reason, failure);
        if reason == Reason::UnknownEntry {
            choice.other_needs =
                format!("a newer optail; this one tries it again after {} s", self.stay.as_secs());
        }
        self.choice = Some(choice);
    }

    /// How long a session is to read the change stream. A privilege that was lost is looked for again only at a restart.
    pub fn stay(&self) -> Option<Duration> {
        self.choice.as_ref().filter(|choice| choice.reason == Reason::UnknownEntry).map(|_| self.stay)
    }

    pub fn end(&mut self) {
        if self.choice.take().is_some() {
            self.returned_at = Some(Instant::now());
        }
    }
}
