//! Waits for the stream, by its checkpoint in Kafka, and for servers that are briefly away.

use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::Instant;
use tracing::{debug, info};

use crate::code::Code;
use crate::config::Settings;
use crate::event::Timestamp;
use crate::failure::{Failure, Result};
use crate::kafka::Brokers;
use crate::mongo::{Deployment, Topology};
use crate::runtime::{Backoff, LogThrottle, retrying};
use crate::source::oplog::NoopTrigger;
use crate::state::Checkpoint;

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Retries after a transient failure, until `timeout` has passed since the first.
pub async fn with_retries<T>(timeout: Duration, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let (mut failed_at, mut backoff) = (None, Backoff::default());
    loop {
        match attempt().await {
            Err(failure)
                if failure.is_transient()
                    && failed_at.get_or_insert_with(Instant::now).elapsed() < timeout =>
            {
                debug!("{}; trying again", failure.cause);
                tokio::time::sleep(backoff.next_pause()).await;
            }
            outcome => return outcome,
        }
    }
}

/// The stream's checkpoint in Kafka. Fails if there is none, or if it belongs to another deployment.
pub async fn checkpoint_of(kafka: &Brokers, settings: &Settings, live: &Deployment) -> Result<Checkpoint> {
    let in_kafka = retrying(false, async || block_in_place(|| kafka.read_checkpoint())).await?;
    let checkpoint = in_kafka.filter(|in_kafka| in_kafka.global_position().is_some()).ok_or_else(|| {
        Failure::usage(
            Code::CheckpointMissing,
            format!("Kafka has no checkpoint of a stream named {:?}", settings.name),
            "give the --name and --kafka of a running `optail run`; if it has only just started, try again",
        )
    })?;
    live.check_identity(&checkpoint).map_err(|failure| Failure {
        fix: "point --uri at the deployment that the stream follows".to_owned(),
        ..failure
    })?;
    Ok(checkpoint)
}

/// The stream passes a time only once every shard has, which an idle one would do at its next periodic noop.
pub fn trigger_noops(topology: &Topology, time: Timestamp) -> Vec<NoopTrigger> {
    let shards = topology.shards.iter().filter(|_| topology.is_cluster());
    shards
        .map(|shard| NoopTrigger::start(shard.replica_set.clone()))
        .inspect(|it| it.aim_at(Some(time)))
        .collect()
}

/// Returns once Kafka has every change up to `time`, from every shard.
pub async fn until_delivered(kafka: &Brokers, time: Timestamp, timeout: Duration) -> Result<()> {
    let (mut furthest, mut moved_at, mut throttle) =
        (Timestamp::ZERO, Instant::now(), LogThrottle::default());
    loop {
        let in_kafka = block_in_place(|| kafka.read_checkpoint());
        let last_failure =
            match in_kafka.map(|in_kafka| Some(in_kafka?.global_position()?.position.reached())) {
                Ok(Some(through)) if through >= time => return Ok(()),
                Ok(Some(through)) if through > furthest => {
                    (furthest, moved_at) = (through, Instant::now());
                    None
                }
                Ok(_) => None,
                Err(failure) if failure.is_transient() => Some(failure),
                Err(failure) => return Err(failure),
            };
        if moved_at.elapsed() > timeout {
            return Err(last_failure.unwrap_or_else(|| stalled(furthest, time, timeout)));
        }
        if throttle.is_due() {
            info!(
                code = %Code::VerifyProgress,
                "waiting for the stream to reach {time}; it has delivered up to {furthest}"
            );
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn stalled(furthest: Timestamp, time: Timestamp, timeout: Duration) -> Failure {
    Failure::transient(
        Code::VerifyStreamStalled,
        format!(
            "no daemon is making progress: the stream has stood at {furthest} for {} s, and must reach {time}",
            timeout.as_secs()
        ),
        "keep `optail run` running with these settings, and look in its log; or raise --wait",
    )
}
