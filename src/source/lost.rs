//! The ways in which history is lost.

use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::{Failure, Severity};

/// No member has the entries from `needed` on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LostHistory {
    pub needed: Timestamp,
    /// The oldest entry that any member has.
    pub oldest: Timestamp,
}

impl From<LostHistory> for Failure {
    fn from(LostHistory { needed, oldest }: LostHistory) -> Self {
        Self::new(
            Code::HistoryLost,
            Severity::Gap,
            format!(
                "history is lost: the stream needs the oplog from {needed}, but its oldest entry is {oldest}"
            ),
            "the changes in between are gone. To take a new snapshot, run with --on-history-lost snapshot. To \
             go on without them, run with --on-history-lost skip, or move with `optail checkpoint set earliest` (or \
             `now`, or a later --from). A larger oplog (replSetResizeOplog) prevents this",
        )
    }
}

/// The replica set no longer has an entry that the stream has passed, although that entry has not expired.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct RolledBack {
    pub missing: Timestamp,
    /// The first entry that the replica set has after that time.
    pub next: Timestamp,
}

impl From<RolledBack> for Failure {
    fn from(RolledBack { missing, next }: RolledBack) -> Self {
        Self::new(
            Code::HistoryRolledBack,
            Severity::Gap,
            format!(
                "history is lost: the stream has read the oplog up to {missing}, but the replica set has no entry at \
                 that time, and goes on at {next}. It was restored from a backup or reconfigured by force, so the \
                 output may hold changes that MongoDB has lost"
            ),
            "check that --uri names the right deployment. To take a new snapshot, run with --on-history-lost \
             snapshot. To go on and leave the output as it is, run with --on-history-lost skip",
        )
    }
}

/// Lost history is a separate case because `--on-history-lost` may let the stream go on.
#[derive(Debug)]
pub enum OplogError {
    Lost(LostHistory),
    Failed(Failure),
}

impl From<Failure> for OplogError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}
