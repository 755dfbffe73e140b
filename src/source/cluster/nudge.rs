//! Makes an idle shard log a noop, which shows that it has nothing before an event that waits for it.
//!
//! A shard that is asked to read after a time that it has not reached writes the noop itself.

use std::time::Duration;

use bson::doc;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::debug;

use super::Router;
use super::clock::Clock;
use crate::event::Timestamp;
use crate::failure::Result;
use crate::source::Roster;
use crate::source::start::freshest;

/// A shard that is busy gets there by itself in this time.
const GRACE: Duration = Duration::from_millis(10);
/// Limits the noops that a steady stream of events causes.
const INTERVAL: Duration = Duration::from_millis(100);

/// Stops when it is dropped.
pub struct Nudger(watch::Sender<Option<Timestamp>>);

impl Nudger {
    pub fn start(roster: Roster, router: &Router) -> Self {
        let (sender, goals) = watch::channel(None);
        tokio::spawn(run(roster, router.clock.clone(), goals));
        Self(sender)
    }

    /// The time that the shard is waited for to reach, if any.
    pub fn aim_at(&self, goal: Option<Timestamp>) {
        self.0.send_if_modified(|current| std::mem::replace(current, goal) != goal);
    }
}

async fn run(roster: Roster, clock: Clock, mut goals: watch::Receiver<Option<Timestamp>>) {
    let mut reached = None;
    while goals.wait_for(|&goal| goal > reached).await.is_ok() && goals.has_changed().is_ok() {
        let began = Instant::now();
        sleep(GRACE).await;
        let Some(goal) = *goals.borrow() else { continue };
        match nudge(&roster, &clock, goal).await {
            Ok(()) => reached = Some(goal),
            // The merge says so if the shard stays behind.
            Err(failure) => debug!("{} was not brought to {goal}: {}", roster.identity, failure.cause),
        }
        sleep_until(began + INTERVAL).await;
    }
}

async fn nudge(roster: &Roster, clock: &Clock, goal: Timestamp) -> Result<()> {
    let member = freshest(roster).await?.member;
    clock.exchange_with(&member).await?;
    let find = doc! {
        "projection": { "ts": 1 },
        "readConcern": { "level": "majority", "afterClusterTime": goal },
    };
    member.find_entry(member.patience(), find).await.map(drop)
}
