use std::time::Duration;

use bson::oid::ObjectId;
use tokio::time::Instant;

use crate::event::Timestamp;

/// The part of a member's `hello` response that changes from moment to moment.
#[derive(Debug, Clone, Copy)]
pub struct Heartbeat {
    /// The id of the server's process, which changes with every restart.
    pub process: Option<ObjectId>,
    pub last_write: Timestamp,
    pub last_committed: Timestamp,
    /// The election terms of the last write and of the last committed write. Two members that have a write of the same
    /// term agree on all history before it.
    pub last_write_term: i64,
    pub last_committed_term: i64,
    pub asked_at: Instant,
    pub round_trip: Duration,
}
