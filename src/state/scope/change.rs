//! The consequences of resuming from a checkpoint with another scope.

use crate::event::{Pattern, Timestamp};

/// What a daemon must do because its scope differs from the checkpoint's. The patterns may match more collections than
/// needed.
#[derive(Debug, PartialEq, Eq)]
pub struct ScopeChange {
    /// The stream has never sent any of the daemon's collections to the topic that the daemon sends it to.
    pub is_unrelated: bool,
    /// Collections whose snapshots went to another output or topic.
    pub rerouted: Vec<Pattern>,
    /// Collections that were published once, and then excluded by what may have been another stream. Their missed
    /// events may have been hidden on purpose and must not be replayed, so only a snapshot can bring consumers up to
    /// date.
    pub readmitted: Vec<Pattern>,
    pub returning: Option<Returning>,
}

/// Collections that were published once, and whose later events consumers have missed.
#[derive(Debug, PartialEq, Eq)]
pub struct Returning {
    pub patterns: Vec<Pattern>,
    /// Where to read the oplog from. `None` if the stream is or was split by shard, and so cannot go back.
    pub since: Option<Timestamp>,
    pub prepared_since: Option<Timestamp>,
    /// A snapshot of them may have been left unfinished.
    pub had_pending_snapshots: bool,
}
