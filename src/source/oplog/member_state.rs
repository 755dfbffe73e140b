//! The state of the tail's cursor on one member: its fetch, its failures and its backoff.

use std::time::Duration;

use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::cursor::CursorError;
use super::read_ahead::Limits;
use crate::code::Code;
use crate::event::{Position, Timestamp};
use crate::failure::Failure;
use crate::mongo::{Member, ServerDescription};
use crate::order::{Candidate, Role};
use crate::runtime::{Backoff, LogThrottle};

/// A connection can hang while the member still answers on other connections, so each reply has a time limit. But a
/// filtered scan of a long backlog is silent too. So the limit doubles each time it is reached, and after a reply it is
/// a multiple of the time which that reply took.
const SHORTEST_REPLY_LIMIT: Duration = Duration::from_secs(10);
const REPLY_LIMIT_IN_REPLY_TIMES: u32 = 4;

/// A member that is starting or stopping can briefly give errors that look fatal.
const REFUSALS_BEFORE_FATAL: u32 = 3;

pub struct MemberState<M> {
    pub description: ServerDescription<M>,
    /// The number of the fetch that is under way. The results of others are dropped.
    pub fetch: Option<u64>,
    pub error: Option<CursorError>,
    pub retry_at: Instant,
    reply_limit: Duration,
    failures: u32,
    /// Whether the member has failed repeatedly or timed out. One cursor that has to be reopened does not count.
    is_failing_persistently: bool,
    refusals: u32,
    backoff: Backoff,
    throttle: LogThrottle,
}

impl<M: Member> MemberState<M> {
    pub fn new(description: ServerDescription<M>) -> Self {
        Self {
            description,
            fetch: None,
            error: None,
            retry_at: Instant::now(),
            reply_limit: SHORTEST_REPLY_LIMIT,
            failures: 0,
            is_failing_persistently: false,
            refusals: 0,
            backoff: Backoff::default(),
            throttle: LogThrottle::default(),
        }
    }

    pub fn address(&self) -> &str {
        self.description.member.address()
    }

    pub fn limits(&self) -> Limits {
        let committed = self.description.heartbeat.map_or(Timestamp::ZERO, |it| it.last_committed);
        Limits { wait: self.reply_limit, committed }
    }

    pub fn succeeded(&mut self, took: Duration) {
        (self.fetch, self.error, self.is_failing_persistently) = (None, None, false);
        self.reply_limit = SHORTEST_REPLY_LIMIT.max(REPLY_LIMIT_IN_REPLY_TIMES * took);
        if self.failures > 0 {
            (self.failures, self.refusals, self.backoff) = (0, 0, Backoff::default());
        }
        if self.throttle.clear() {
            info!(code = %Code::MemberRecovered, member = self.address(), "reading {} again", self.address());
        }
    }

    pub fn failed(&mut self, error: CursorError, took: Duration) {
        let has_timed_out = took >= self.reply_limit;
        if has_timed_out {
            self.reply_limit *= 2;
        }
        self.fetch = None;
        self.failures += 1;
        // A cursor that opens again at the first try is routine, unless it has kept the stream waiting.
        self.is_failing_persistently = self.failures > 1 || has_timed_out;
        self.refusals += u32::from(matches!(&error, CursorError::Failed(failure) if !failure.is_transient()));
        self.retry_at = Instant::now() + self.backoff.next_pause();
        let (code, cause) = match &error {
            CursorError::Failed(failure) => (failure.code, failure.cause.clone()),
            CursorError::Expired { oldest } => (
                Code::OplogUnavailable,
                format!("the oplog of {} goes back only to {oldest}", self.address()),
            ),
            CursorError::RolledBack(it) => (
                Code::MemberDiverged,
                format!("the oplog of {} has no entry at {}", self.address(), it.missing),
            ),
            CursorError::Foreign(reason) => (Code::MemberDiverged, format!("{} {reason}", self.address())),
        };
        if self.is_failing_persistently && self.throttle.is_due_for(&cause) {
            warn!(code = %code, member = self.address(), "{cause}; will keep trying");
        } else {
            debug!("{cause}");
        }
        self.error = Some(error);
    }

    /// Makes a member eligible again once the frontier has reached the oldest entry of its oplog.
    pub fn clear_outdated_expiry(&mut self, frontier: Position) {
        self.error
            .take_if(|error| matches!(error, CursorError::Expired { oldest } if *oldest <= frontier.ts()));
    }

    pub fn lacks_history(&self) -> bool {
        matches!(
            self.error,
            Some(CursorError::Expired { .. } | CursorError::RolledBack(_) | CursorError::Foreign(_))
        )
    }

    pub fn refusal(&self) -> Option<&Failure> {
        match &self.error {
            Some(CursorError::Failed(failure))
                if !failure.is_transient() && self.refusals >= REFUSALS_BEFORE_FATAL =>
            {
                Some(failure)
            }
            _ => None,
        }
    }

    /// The failure after which the member is being retried, unless it is a routine one.
    pub fn persistent_failure(&self) -> Option<&Failure> {
        match &self.error {
            Some(CursorError::Failed(failure)) if self.is_failing_persistently => Some(failure),
            _ => None,
        }
    }

    pub fn role(&self) -> Role {
        self.description.role.unwrap_or(Role::Unavailable)
    }

    pub fn candidate(&self) -> Candidate {
        Candidate {
            role: self.role(),
            last_write: self.description.last_write(),
            is_current: self.fetch.is_some(),
            is_failing: self.error.is_some(),
            lacks_history: self.lacks_history(),
        }
    }
}
