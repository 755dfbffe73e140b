//! The consequences of resuming from a checkpoint with another scope.

use crate::event::{Pattern, Timestamp};

/// What a daemon must make good, as its scope is not the checkpoint's. The patterns in it may match more than needed.
#[derive(Debug, PartialEq, Eq)]
pub struct ScopeChange {
    /// This stream has never sent any of the daemon's collections to where the daemon sends it.
    pub is_unrelated: bool,
    /// Collections whose snapshots went to another output or topic.
    pub rerouted: Vec<Pattern>,
    /// Collections that were published once, and then excluded by what may have been another stream. Their missed
    /// events may have been hidden on purpose, so only a copy can bring consumers up to date.
    pub readmitted: Vec<Pattern>,
    pub returning: Option<Returning>,
}

/// Collections that were published once, and whose later events consumers have missed.
#[derive(Debug, PartialEq, Eq)]
pub struct Returning {
    pub patterns: Vec<Pattern>,
    /// Where to read the oplog from. `None` if the stream is or was divided by shard, and so cannot go back.
    pub since: Option<Timestamp>,
    pub prepared_since: Option<Timestamp>,
    /// A snapshot of them may have been left unfinished.
    pub had_pending_snapshots: bool,
}
