//! How reading one member has been going.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::cursor::Setback;
use super::roster::Seat;
use crate::code::Code;
use crate::event::Position;
use crate::failure::Failure;
use crate::order::{Candidate, Role};
use crate::retry::{Backoff, LogThrottle};

/// A connection can hang while the member still answers on others. But a filtered scan of a long backlog is silent
/// too, so the limit doubles each time it is reached, and after a reply it follows the time which that reply took.
const SHORTEST_REPLY_LIMIT: Duration = Duration::from_secs(10);
const REPLY_LIMIT_IN_REPLY_TIMES: u32 = 4;

/// A member that is starting or stopping can refuse for a moment in ways that look final.
const REFUSALS_TO_BELIEVE: u32 = 3;

pub struct Lane {
    pub seat: Seat,
    /// The number of the fetch that is under way. The results of others are dropped.
    pub fetch: Option<u64>,
    pub setback: Option<Setback>,
    pub rests_until: Instant,
    pub reply_limit: Duration,
    failures: u32,
    /// Whether its setback is more than a cursor that has to be opened again.
    is_in_trouble: bool,
    refusals: u32,
    backoff: Backoff,
    reminder: LogThrottle,
}

impl Lane {
    pub fn new(seat: Seat) -> Self {
        Self {
            seat,
            fetch: None,
            setback: None,
            rests_until: Instant::now(),
            reply_limit: SHORTEST_REPLY_LIMIT,
            failures: 0,
            is_in_trouble: false,
            refusals: 0,
            backoff: Backoff::default(),
            reminder: LogThrottle::default(),
        }
    }

    pub fn address(&self) -> &str {
        self.seat.member.address()
    }

    pub fn succeeded(&mut self, took: Duration) {
        (self.fetch, self.setback, self.is_in_trouble) = (None, None, false);
        self.reply_limit = SHORTEST_REPLY_LIMIT.max(REPLY_LIMIT_IN_REPLY_TIMES * took);
        if self.failures > 0 {
            (self.failures, self.refusals, self.backoff) = (0, 0, Backoff::default());
        }
        if self.reminder.clear() {
            info!(code = %Code::MemberRecovered, member = self.address(), "reading {} again", self.address());
        }
    }

    pub fn failed(&mut self, setback: Setback, took: Duration) {
        let has_timed_out = took >= self.reply_limit;
        if has_timed_out {
            self.reply_limit *= 2;
        }
        self.fetch = None;
        self.failures += 1;
        // A cursor that opens again at the first try is routine, unless it has kept the stream waiting.
        self.is_in_trouble = self.failures > 1 || has_timed_out;
        self.refusals += u32::from(matches!(&setback, Setback::Failed(failure) if !failure.is_transient()));
        self.rests_until = Instant::now() + self.backoff.next_pause();
        let (code, cause) = match &setback {
            Setback::Failed(failure) => (failure.code, failure.cause.clone()),
            Setback::Lacks { oldest } => (
                Code::OplogUnavailable,
                format!("the oplog of {} goes back only to {oldest}", self.address()),
            ),
            Setback::RolledBack(it) => (
                Code::MemberDiverged,
                format!("the oplog of {} has no entry at {}", self.address(), it.missing),
            ),
            Setback::Foreign(reason) => (Code::MemberDiverged, format!("{} {reason}", self.address())),
        };
        if self.is_in_trouble && self.reminder.is_due_for(&cause) {
            warn!(code = %code, member = self.address(), "{cause}; will keep trying");
        } else {
            debug!("{cause}");
        }
        self.setback = Some(setback);
    }

    /// Once the stream has come as far as a member's oplog reaches, that member is of use again.
    pub fn forgive_short_oplog(&mut self, frontier: Position) {
        self.setback
            .take_if(|setback| matches!(setback, Setback::Lacks { oldest } if *oldest <= frontier.ts()));
    }

    pub fn lacks_history(&self) -> bool {
        matches!(self.setback, Some(Setback::Lacks { .. } | Setback::RolledBack(_) | Setback::Foreign(_)))
    }

    pub fn refusal(&self) -> Option<&Failure> {
        match &self.setback {
            Some(Setback::Failed(failure))
                if !failure.is_transient() && self.refusals >= REFUSALS_TO_BELIEVE =>
            {
                Some(failure)
            }
            _ => None,
        }
    }

    /// The failure that it is being retried after.
    pub fn trouble(&self) -> Option<&Failure> {
        match &self.setback {
            Some(Setback::Failed(failure)) if self.is_in_trouble => Some(failure),
            _ => None,
        }
    }

    pub fn role(&self) -> Role {
        self.seat.role.unwrap_or(Role::Unavailable)
    }

    pub fn candidate(&self) -> Candidate {
        Candidate {
            role: self.role(),
            last_write: self.seat.last_write(),
            is_current: self.fetch.is_some(),
            is_failing: self.setback.is_some(),
            lacks_history: self.lacks_history(),
        }
    }
}
