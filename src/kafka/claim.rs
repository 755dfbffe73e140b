//! Keeps a daemon that delivers at least once from harming the stream once a newer daemon has claimed it. Kafka fences
//! only transactional producers, so such a daemon keeps checking the checkpoint topic for a later claim.
//!
//! No check can hold back what the producer already has: after a freeze or a network partition, that may arrive at any
//! time. Three invariants make it harmless.
//!
//! - A change is sent only if it was read within [`MAX_TIME_UNCHECKED`] of the start of a check that found no later
//!   claim. The newer daemon lets that long pass before it takes a snapshot, so no snapshot event of its own is older
//!   than a change that the replaced daemon delivers.
//! - A checkpoint names the claim of its writer. Readers pass over it if it follows a later claim, so it does not undo
//!   what the newer daemon has committed.
//! - A request is confirmed only after a check that began when the request's checkpoint was durable. Any later claim
//!   follows that checkpoint, so the newer daemon reads it.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout, timeout_at};
use tracing::{info, warn};

use super::cluster::{CheckpointTopicSink, Claim, ClaimStatus, KafkaCluster};
use crate::code::Code;
use crate::config::KafkaSettings;
use crate::failure::{Failure, Result};
use crate::runtime::{LogThrottle, RoundTrip};
use crate::sink::{Records, SendError, Sink, checkpoint_topic_deleted};
use crate::state::Checkpoint;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// After a longer time without a successful check, nothing is sent until the next one. Daemons of different releases
/// rely on each other's value, so it must not change.
pub const MAX_TIME_UNCHECKED: Duration = Duration::from_secs(3);

/// How often a wait for a check looks at why it lasts.
const WAIT_STEP: Duration = Duration::from_secs(1);

const STALL_WARNING_TIME: Duration = Duration::from_secs(5);

pub struct ClaimedSink<S> {
    sink: S,
    /// `None` if Kafka fences the sink's producer.
    checks: Option<watch::Receiver<ClaimCheck>>,
    check_now: Arc<Notify>,
    last_committed: Vec<Checkpoint>,
}

struct ClaimCheck {
    /// As of the last successful check.
    claim: Claim,
    /// Of the last check, if it has failed since and will be tried again.
    failure: Option<Failure>,
    /// An error ends the checks and the session.
    verdict: Result<()>,
}

impl<S: CheckpointTopicSink> ClaimedSink<S> {
    pub fn fenced(sink: S) -> Self {
        Self { sink, checks: None, check_now: Arc::default(), last_committed: Vec::new() }
    }

    pub fn watching(sink: S, kafka: impl KafkaCluster, claim: Claim, settings: Arc<KafkaSettings>) -> Self {
        let first = ClaimCheck { claim, failure: None, verdict: Ok(()) };
        let ((sender, checks), check_now) = (watch::channel(first), Arc::default());
        tokio::spawn(keep_checking(kafka, settings, Arc::clone(&check_now), sender));
        Self { sink, checks: Some(checks), check_now, last_committed: Vec::new() }
    }

    /// Whether a successful check began no more than `slack` before `time`. It waits one step for such a check.
    async fn is_checked(&mut self, time: Instant, slack: Duration) -> Result<bool> {
        let Some(checks) = &mut self.checks else { return Ok(true) };
        let decides = |check: &ClaimCheck| check.claim.checked_at + slack >= time || check.verdict.is_err();
        match timeout(WAIT_STEP, checks.wait_for(decides))
            .await
            .map(|check| check.map(|it| it.verdict.clone()))
        {
            Ok(Ok(verdict)) => verdict.map(|()| true),
            // Without a verdict, the checking ends only when the process does.
            Ok(Err(_)) => std::future::pending().await,
            Err(_) => Ok(false),
        }
    }

    /// Returns once a successful check began no more than `slack` before `time`.
    ///
    /// While checks fail, the last checkpoint is written again, which changes nothing. If they fail because the topic
    /// has been deleted, that write fails too and ends the session, and the next session makes the topic again.
    async fn wait_for_check(&mut self, time: Instant, slack: Duration) -> Result<()> {
        let mut throttle = LogThrottle::default();
        while !self.is_checked(time, slack).await? {
            let failure = self.checks.as_ref().and_then(|checks| checks.borrow().failure.clone());
            if time.elapsed() >= STALL_WARNING_TIME && throttle.is_due() {
                let cause = failure.as_ref().map_or("Kafka is slow to answer", |failure| &failure.cause);
                warn!(
                    code = %Code::KafkaStalled,
                    "waiting to check that no newer optail has the stream ({cause}); the checkpoint stands still and nothing is lost"
                );
            }
            if failure.is_some() {
                self.sink.commit(&self.last_committed).await?;
            }
        }
        if throttle.clear() {
            info!(code = %Code::KafkaRecovered, "Kafka answers again, and this is still the newest optail");
        }
        Ok(())
    }
}

impl<S: CheckpointTopicSink> Sink for ClaimedSink<S> {
    async fn prepare(&mut self, upcoming: &[&Records]) -> Result<()> {
        self.wait_for_check(Instant::now(), MAX_TIME_UNCHECKED).await?;
        self.sink.prepare(upcoming).await
    }

    async fn send(&mut self, records: &Records) -> Result<(), SendError> {
        self.wait_for_check(Instant::now(), MAX_TIME_UNCHECKED).await?;
        self.sink.send(records).await
    }

    /// A daemon that wakes from a freeze waits one step for a check, and so usually stops before it writes. If none
    /// comes, the checkpoint is written anyway, since readers can tell a late one.
    async fn commit(&mut self, checkpoints: &[Checkpoint]) -> Result<()> {
        self.is_checked(Instant::now(), MAX_TIME_UNCHECKED).await?;
        if let Some(checks) = &self.checks {
            self.sink.set_claim(checks.borrow().claim.clone());
            checkpoints.clone_into(&mut self.last_committed);
        }
        self.sink.commit(checkpoints).await
    }

    async fn confirm_commit(&mut self) -> Result<()> {
        let committed_by = Instant::now();
        self.check_now.notify_one();
        self.wait_for_check(committed_by, Duration::ZERO).await
    }

    fn is_transactional(&self) -> bool {
        self.sink.is_transactional()
    }

    fn round_trip(&self) -> RoundTrip {
        self.sink.round_trip()
    }
}

async fn keep_checking(
    kafka: impl KafkaCluster,
    settings: Arc<KafkaSettings>,
    check_now: Arc<Notify>,
    checks: watch::Sender<ClaimCheck>,
) {
    let mut began = Instant::now();
    while !checks.is_closed() && checks.borrow().verdict.is_ok() {
        timeout_at(began + CHECK_INTERVAL, check_now.notified()).await.ok();
        began = Instant::now();
        let claim = checks.borrow().claim.clone();
        let status = kafka.check_claim(claim).await;
        checks.send_modify(|check| match status {
            Ok(ClaimStatus::Newest(claim)) => (check.claim, check.failure) = (claim, None),
            Ok(ClaimStatus::Superseded) => check.verdict = Err(taken_over(settings.stream_name())),
            Ok(ClaimStatus::Deleted) => {
                check.verdict = Err(checkpoint_topic_deleted(&settings.checkpoint_topic))
            }
            Err(failure) if failure.is_transient() => check.failure = Some(failure),
            Err(failure) => check.verdict = Err(failure),
        });
    }
}

pub fn taken_over(stream_name: &str) -> Failure {
    Failure::fatal(
        Code::StreamTakenOver,
        format!("fenced: a newer optail has taken over the stream {stream_name:?}"),
        "leave this one stopped; run only one daemon for each --name",
    )
}
