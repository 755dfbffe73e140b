//! Warns when the set cannot commit or does not replicate, which would otherwise look like an idle set.

use std::time::{Duration, Instant};

use tracing::{info, warn};

use super::sighting::Sighting;
use crate::code::Code;
use crate::event::Timestamp;
use crate::order::Role;
use crate::retry::LogThrottle;

const GRACE: Duration = Duration::from_secs(5);

/// An idle primary writes an entry every 10 seconds.
const LONGEST_IDLE: Duration = Duration::from_secs(25);

#[derive(Default)]
pub struct MajorityWatch {
    committed: Timestamp,
    advanced_at: Option<Instant>,
    stuck_since: Option<Instant>,
    reminder: LogThrottle,
}

impl MajorityWatch {
    /// Takes the latest word of each member that answers.
    pub fn observe(&mut self, sightings: &[&Sighting]) {
        let newest = |time: fn(&Sighting) -> Timestamp| sightings.iter().map(|sighting| time(sighting)).max();
        let Some((written, committed)) =
            newest(|s| s.pulse.last_write).zip(newest(|s| s.pulse.last_committed))
        else {
            return;
        };
        let set = &sightings[0].identity.name;
        let advanced = committed > self.committed;
        self.committed = self.committed.max(committed);
        if advanced {
            self.advanced_at = Some(Instant::now());
        }
        let only_secondaries = sightings.iter().all(|sighting| sighting.role != Role::Primary);
        let trouble = if !sightings.iter().any(|sighting| sighting.knows_a_primary) {
            "the set has no primary"
        } else if written > committed && !advanced {
            "writes are not reaching a majority of the members"
        } else if only_secondaries && self.advanced_at.is_some_and(|at| at.elapsed() > LONGEST_IDLE) {
            "the members that are read have stopped replicating"
        } else {
            self.stuck_since = None;
            if self.reminder.clear() {
                info!(code = %Code::MajorityRestored, "the set has a majority again: {set:?}");
            }
            return;
        };
        if self.stuck_since.get_or_insert_with(Instant::now).elapsed() >= GRACE && self.reminder.is_due() {
            warn!(
                code = %Code::NoMajority,
                "waiting for a majority: {trouble}, and only majority-committed writes are published; the last \
                 committed is {}. Bring the missing members of {set:?} back",
                self.committed
            );
        }
    }
}
