//! Waits for the stream, by its checkpoint in Kafka, and for servers that are briefly away.

use std::time::{Duration, Instant};

use tokio::task::block_in_place;
use tracing::{debug, info};

use crate::checkpoint::Checkpoint;
use crate::code::Code;
use crate::config::Settings;
use crate::event::Timestamp;
use crate::failure::{Failure, Result};
use crate::retry::{Backoff, LogThrottle, retrying};
use crate::sink::KafkaOutput;
use crate::source::{Deployment, Nudger, Topology};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Tries again after a failure that may pass, for `patience` from the first.
pub async fn patiently<T>(patience: Duration, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let (mut failed_at, mut backoff) = (None, Backoff::default());
    loop {
        match attempt().await {
            Err(failure)
                if failure.is_transient()
                    && failed_at.get_or_insert_with(Instant::now).elapsed() < patience =>
            {
                debug!("{}; trying again", failure.cause);
                tokio::time::sleep(backoff.next_pause()).await;
            }
            outcome => return outcome,
        }
    }
}

/// Fails unless there is such a stream, and it follows this deployment.
pub async fn checkpoint_of(
    kafka: &KafkaOutput,
    settings: &Settings,
    live: &Deployment,
) -> Result<Checkpoint> {
    let copy = retrying(false, async || block_in_place(|| kafka.read_copy())).await?;
    let checkpoint = copy.filter(|copy| copy.cut().is_some()).ok_or_else(|| {
        Failure::usage(
            Code::CheckpointMissing,
            format!("Kafka has no checkpoint of a stream named {:?}", settings.name),
            "give the --name and --kafka of a running `optail run`; if it has only just started, try again",
        )
    })?;
    live.vet(&checkpoint).map_err(|failure| Failure {
        fix: "point --uri at the deployment that the stream follows".to_owned(),
        ..failure
    })?;
    Ok(checkpoint)
}

/// The stream passes a time only once every shard has, which an idle one would do at its next periodic noop.
pub fn nudge_shards(topology: &Topology, time: Timestamp) -> Vec<Nudger> {
    let start = |router| topology.shards.iter().map(move |shard| Nudger::start(shard.roster.clone(), router));
    topology.router.iter().flat_map(start).inspect(|nudger| nudger.aim_at(Some(time))).collect()
}

/// Returns once Kafka has every change up to `time`, from every shard.
pub async fn until_delivered(kafka: &KafkaOutput, time: Timestamp, patience: Duration) -> Result<()> {
    let (mut furthest, mut moved_at, mut reminder) =
        (Timestamp::ZERO, Instant::now(), LogThrottle::default());
    loop {
        let copy = block_in_place(|| kafka.read_copy());
        let trouble = match copy.map(|copy| Some(copy?.cut()?.position.reached())) {
            Ok(Some(through)) if through >= time => return Ok(()),
            Ok(Some(through)) if through > furthest => {
                (furthest, moved_at) = (through, Instant::now());
                None
            }
            Ok(_) => None,
            Err(failure) if failure.is_transient() => Some(failure),
            Err(failure) => return Err(failure),
        };
        if moved_at.elapsed() > patience {
            return Err(trouble.unwrap_or_else(|| stalled(furthest, time, patience)));
        }
        if reminder.is_due() {
            info!(
                code = %Code::VerifyProgress,
                "waiting for the stream to reach {time}; it has delivered up to {furthest}"
            );
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn stalled(furthest: Timestamp, time: Timestamp, patience: Duration) -> Failure {
    Failure::transient(
        Code::VerifyStreamStalled,
        format!(
            "no daemon is making progress: the stream has stood at {furthest} for {} s, and must reach {time}",
            patience.as_secs()
        ),
        "keep `optail run` running with these settings, and look in its log; or raise --wait",
    )
}
