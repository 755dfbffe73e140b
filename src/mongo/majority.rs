//! Detects a replica set that cannot commit or does not replicate. To the stream, it would look like an idle one.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{info, warn};

use super::hello::HelloResponse;
use crate::code::Code;
use crate::event::Timestamp;
use crate::order::Role;
use crate::runtime::LogThrottle;

/// How long a symptom may last before it is reported.
pub const MAJORITY_GRACE: Duration = Duration::from_secs(5);
/// An idle primary writes an entry this often.
pub const NOOP_INTERVAL: Duration = Duration::from_secs(10);
/// A primary leaves out the first noop after a write.
pub const LONGEST_SILENCE: Duration = NOOP_INTERVAL.saturating_mul(2).saturating_add(MAJORITY_GRACE);

pub struct MajoritySymptoms {
    pub has_no_primary: bool,
    /// A write has stayed beyond the majority commit point.
    pub has_overdue_write: bool,
    /// If only secondaries are read, how long their commit point has not moved.
    pub secondaries_silent_for: Option<Duration>,
}

impl MajoritySymptoms {
    /// Why the replica set commits nothing, or `None` if it is healthy.
    pub fn diagnose(self) -> Option<&'static str> {
        if self.has_no_primary {
            Some("the replica set has no primary")
        } else if self.has_overdue_write {
            Some("writes are not reaching a majority of the members")
        } else if self.secondaries_silent_for > Some(LONGEST_SILENCE) {
            Some("the members that are read have stopped replicating")
        } else {
            None
        }
    }
}

/// Logs the loss of a majority and its return, from the monitor's successive `hello` responses.
#[derive(Default)]
pub struct MajorityWatch {
    committed: Timestamp,
    advanced_at: Option<Instant>,
    stuck_since: Option<Instant>,
    throttle: LogThrottle,
}

impl MajorityWatch {
    /// Takes the latest response of each member that answers.
    pub fn observe(&mut self, responses: &[&HelloResponse]) {
        let heartbeats = || responses.iter().map(|response| response.heartbeat);
        let written = heartbeats().map(|heartbeat| heartbeat.last_write).max();
        let committed = heartbeats().map(|heartbeat| heartbeat.last_committed).max();
        let Some((written, committed)) = written.zip(committed) else { return };
        let has_advanced = committed > self.committed;
        if has_advanced {
            (self.committed, self.advanced_at) = (committed, Some(Instant::now()));
        }

        let only_secondaries = responses.iter().all(|response| response.role != Role::Primary);
        let symptoms = MajoritySymptoms {
            has_no_primary: !responses.iter().any(|response| response.knows_a_primary),
            has_overdue_write: written > committed && !has_advanced,
            secondaries_silent_for: self.advanced_at.filter(|_| only_secondaries).map(|at| at.elapsed()),
        };
        let name = &responses[0].identity.name;
        let Some(reason) = symptoms.diagnose() else {
            self.stuck_since = None;
            if self.throttle.clear() {
                info!(code = %Code::MajorityRestored, "the replica set has a majority again: {name:?}");
            }
            return;
        };
        if self.stuck_since.get_or_insert_with(Instant::now).elapsed() >= MAJORITY_GRACE
            && self.throttle.is_due()
        {
            warn!(
                code = %Code::NoMajority,
                "waiting for a majority: {reason}, and only majority-committed writes are published; the last \
                 committed is {}. Bring the missing members of {name:?} back, and name them all in --uri if only \
                 its hosts are read",
                self.committed
            );
        }
    }
}
