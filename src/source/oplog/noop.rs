//! Makes an idle shard log a noop, which shows that it has nothing before an event that waits for it.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::debug;

use super::member::OplogMember;
use crate::event::Timestamp;
use crate::failure::Result;
use crate::mongo::ReplicaSet;

/// A shard that is busy gets there by itself in this time.
const GRACE: Duration = Duration::from_millis(10);
/// Limits the noops that a steady stream of events causes.
const INTERVAL: Duration = Duration::from_millis(100);

/// It stops when it is dropped.
pub struct NoopTrigger(watch::Sender<Option<Timestamp>>);

impl NoopTrigger {
    pub fn start(replica_set: ReplicaSet<impl OplogMember>) -> Self {
        let (sender, goals) = watch::channel(None);
        tokio::spawn(run(replica_set, goals));
        Self(sender)
    }

    /// Sets the time that the shard must reach, if the stream waits for it.
    pub fn aim_at(&self, goal: Option<Timestamp>) {
        self.0.send_if_modified(|current| std::mem::replace(current, goal) != goal);
    }
}

/// Returns once the member has committed an entry at `time` or later.
pub async fn bring_to(member: &impl OplogMember, time: Timestamp) -> Result<()> {
    // A server refuses to wait for a time that it has not heard of.
    member.exchange_cluster_time().await?;
    member.advance_to(time).await
}

async fn run(replica_set: ReplicaSet<impl OplogMember>, mut goals: watch::Receiver<Option<Timestamp>>) {
    let mut reached = None;
    while goals.wait_for(|&goal| goal > reached).await.is_ok() && goals.has_changed().is_ok() {
        let began = Instant::now();
        sleep(GRACE).await;
        let Some(goal) = *goals.borrow() else { continue };
        let advance = async { bring_to(&replica_set.primary_preferred().await?, goal).await };
        match advance.await {
            Ok(()) => reached = Some(goal),
            // The merge warns if the shard stays behind.
            Err(failure) => debug!("{} was not brought to {goal}: {}", replica_set.identity, failure.cause),
        }
        sleep_until(began + INTERVAL).await;
    }
}
