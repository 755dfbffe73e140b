//! Stops a daemon that delivers at least once when a newer one has claimed its stream. Kafka fences only transactional
//! producers, so such a daemon has to keep checking the checkpoint topic.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::cluster::{Claim, KafkaCluster};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::sink::{Records, SendError, Sink};
use crate::state::Checkpoint;

const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// After a longer time without a check, as after a freeze, nothing is sent until the next check has ended.
const MAX_TIME_UNCHECKED: Duration = Duration::from_secs(3);

pub struct ClaimedSink<S> {
    sink: S,
    /// `None` if Kafka fences the sink's producer.
    checks: Option<watch::Receiver<ClaimCheck>>,
}

struct ClaimCheck {
    began: Instant,
    /// Why this daemon must stop.
    verdict: Result<()>,
}

impl<S> ClaimedSink<S> {
    pub fn fenced(sink: S) -> Self {
        Self { sink, checks: None }
    }

    /// The claim was the latest at `checked_at`. The daemon may have been frozen since.
    pub fn watching(
        sink: S,
        kafka: impl KafkaCluster,
        claim: Claim,
        checked_at: Instant,
        stream_name: &str,
    ) -> Self {
        let (sender, checks) = watch::channel(ClaimCheck { began: checked_at, verdict: Ok(()) });
        tokio::spawn(keep_checking(kafka, claim, taken_over(stream_name), sender));
        Self { sink, checks: Some(checks) }
    }

    async fn check_claim(&mut self) -> Result<()> {
        let (Some(checks), now) = (&mut self.checks, Instant::now()) else { return Ok(()) };
        match checks.wait_for(|check| check.verdict.is_err() || check.began + MAX_TIME_UNCHECKED >= now).await
        {
            Ok(check) => check.verdict.clone(),
            // Without a verdict, the checking ends only when the process does.
            Err(_) => std::future::pending().await,
        }
    }
}

impl<S: Sink> Sink for ClaimedSink<S> {
    async fn send(&mut self, records: &Records) -> Result<(), SendError> {
        self.check_claim().await?;
        self.sink.send(records).await
    }

    async fn commit(&mut self, checkpoints: &[Checkpoint]) -> Result<()> {
        self.check_claim().await?;
        self.sink.commit(checkpoints).await
    }

    fn is_transactional(&self) -> bool {
        self.sink.is_transactional()
    }
}

/// A check that fails in an outage gives no verdict. The checkpoint goes to the same partition, so the sink is then held
/// up too, and says why.
async fn keep_checking(
    kafka: impl KafkaCluster,
    mut claim: Claim,
    taken_over: Failure,
    checks: watch::Sender<ClaimCheck>,
) {
    loop {
        sleep(CHECK_INTERVAL).await;
        let began = Instant::now();
        let verdict = match kafka.check_claim(claim.clone()).await {
            Ok(Some(checked)) => {
                claim = checked;
                Ok(())
            }
            Ok(None) => Err(taken_over.clone()),
            Err(failure) if failure.is_transient() => {
                debug!("cannot check for the claim of a newer daemon: {}", failure.cause);
                Ok(())
            }
            Err(failure) => Err(failure),
        };
        let is_final = verdict.is_err();
        if checks.send(ClaimCheck { began, verdict }).is_err() || is_final {
            return;
        }
    }
}

pub fn taken_over(stream_name: &str) -> Failure {
    Failure::fatal(
        Code::StreamTakenOver,
        format!("fenced: a newer optail has taken over the stream {stream_name:?}"),
        "leave this one stopped; run only one daemon for each --name",
    )
}
