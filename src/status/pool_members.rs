//! A running daemon's cached list of the members of its pool. Each request needs a new connection, so requests are
//! rare.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{Instant, timeout};

use crate::failure::Result;
use crate::kafka::{Brokers, GroupMember};

const INTERVAL: Duration = Duration::from_secs(10);
/// A slower answer is left for a later sample.
const TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct PoolMembers {
    /// The group members in the last answer.
    pub members: Vec<GroupMember>,
    /// Why the last request failed, if it did.
    pub failure: Option<String>,
    answered_at: Option<Instant>,
    request: Option<JoinHandle<Result<Vec<GroupMember>>>>,
}

impl PoolMembers {
    pub async fn refresh(&mut self, kafka: Arc<Brokers>, is_urgent: bool) {
        let is_due = is_urgent || self.answered_at.is_none_or(|at| at.elapsed() >= INTERVAL);
        if self.request.is_none() && !is_due {
            return;
        }
        let request = self.request.get_or_insert_with(|| spawn_blocking(move || kafka.pool_members()));
        let Ok(ended) = timeout(TIMEOUT, request).await else { return };
        self.request = None;
        match ended {
            Ok(Ok(members)) => {
                (self.members, self.failure, self.answered_at) = (members, None, Some(Instant::now()))
            }
            Ok(Err(failure)) => self.failure = Some(failure.cause),
            Err(ended) => self.failure = Some(format!("cannot ask Kafka who is in the pool: {ended}")),
        }
    }

    pub fn lists(&self, daemon: &str) -> bool {
        self.members.iter().any(|member| member.daemon == daemon)
    }

    pub fn is_overdue(&self) -> bool {
        self.request.is_some()
    }
}
