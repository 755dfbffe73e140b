//! Stops a daemon that delivers at least once when a newer one has claimed its stream. Kafka fences only transactional
//! producers, so such a daemon has to keep looking at the checkpoint topic.

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tracing::debug;

use super::cluster::{Claim, KafkaCluster};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::sink::{Records, SendError, Sink};
use crate::state::Checkpoint;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// After a longer time without a look, as after a freeze, nothing is sent until the next look has ended.
const MAX_TIME_UNSEEN: Duration = Duration::from_secs(3);

pub struct ClaimedSink<S> {
    sink: S,
    /// `None` if Kafka fences the sink's producer.
    looks: Option<watch::Receiver<Look>>,
}

struct Look {
    began: Instant,
    /// Why this daemon must stop.
    verdict: Result<()>,
}

impl<S> ClaimedSink<S> {
    pub fn fenced(sink: S) -> Self {
        Self { sink, looks: None }
    }

    /// The claim was the latest at `checked_at`. The daemon may have been frozen since.
    pub fn watching(
        sink: S,
        kafka: impl KafkaCluster,
        claim: Claim,
        checked_at: Instant,
        stream_name: &str,
    ) -> Self {
        let (sender, looks) = watch::channel(Look { began: checked_at, verdict: Ok(()) });
        tokio::spawn(keep_looking(kafka, claim, taken_over(stream_name), sender));
        Self { sink, looks: Some(looks) }
    }

    async fn check_claim(&mut self) -> Result<()> {
        let (Some(looks), now) = (&mut self.looks, Instant::now()) else { return Ok(()) };
        match looks.wait_for(|look| look.verdict.is_err() || look.began + MAX_TIME_UNSEEN >= now).await {
            Ok(look) => look.verdict.clone(),
            // Without a verdict, the looking ends only when the process does.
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

/// A look that fails in an outage gives no verdict. The checkpoint goes to the same partition, so the sink is then held
/// up too, and says why.
async fn keep_looking(
    kafka: impl KafkaCluster,
    mut claim: Claim,
    taken_over: Failure,
    looks: watch::Sender<Look>,
) {
    loop {
        sleep(LOOK_INTERVAL).await;
        let began = Instant::now();
        let verdict = match kafka.check_claim(claim.clone()).await {
            Ok(Some(checked)) => {
                claim = checked;
                Ok(())
            }
            Ok(None) => Err(taken_over.clone()),
            Err(failure) if failure.is_transient() => {
                debug!("cannot look for the claim of a newer daemon: {}", failure.cause);
                Ok(())
            }
            Err(failure) => Err(failure),
        };
        let is_final = verdict.is_err();
        if looks.send(Look { began, verdict }).is_err() || is_final {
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
