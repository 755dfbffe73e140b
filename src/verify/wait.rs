//! Waits for the stream, by its checkpoint in Kafka, and for servers that are briefly away.

use std::time::Duration;

use tokio::task::block_in_place;
use tokio::time::Instant;
use tracing::{debug, info};

use crate::code::Code;
use crate::config::Settings;
use crate::event::{Namespace, Pattern, Timestamp};
use crate::failure::{Failure, Result};
use crate::kafka::{Brokers, KafkaTopics};
use crate::mongo::{Deployment, Topology};
use crate::runtime::{Backoff, LogThrottle, retrying};
use crate::source::oplog::NoopTrigger;
use crate::state::Checkpoint;
use crate::sweep::outdated_placements;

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

/// Fails if Kafka has no checkpoint of the stream, or if that belongs to another deployment.
pub async fn check_stream_exists(kafka: &Brokers, settings: &Settings, live: &Deployment) -> Result<()> {
    let in_kafka = retrying(false, async || block_in_place(|| kafka.read_checkpoint())).await?;
    let checkpoint = in_kafka.filter(|in_kafka| in_kafka.global_position().is_some()).ok_or_else(|| {
        Failure::usage(
            Code::CheckpointMissing,
            format!("Kafka has no checkpoint of a stream named {:?}", settings.name),
            "give the --name and --kafka of a running `optail run`; if that has only just started, or its \
             checkpoint topic was deleted, try again once it streams",
        )
    })?;
    live.check_identity(&checkpoint).map_err(|failure| Failure {
        fix: "point --uri at the deployment that the stream follows".to_owned(),
        ..failure
    })
}

/// The stream passes a time only once every shard has, which an idle one would do at its next periodic noop.
pub fn trigger_noops(topology: &Topology, time: Timestamp) -> Vec<NoopTrigger> {
    let shards = topology.shards.iter().filter(|_| topology.is_cluster());
    shards
        .map(|shard| NoopTrigger::start(shard.replica_set.clone()))
        .inspect(|it| it.aim_at(Some(time)))
        .collect()
}

/// Returns the checkpoint once Kafka has every change up to `time`, from every shard, and nothing else is awaited.
/// `awaited` is called before each read of the checkpoint, and gives a test that says what that has yet to show.
pub async fn until_delivered<Test: FnOnce(&Checkpoint) -> Option<String>>(
    kafka: &Brokers,
    time: Timestamp,
    timeout: Duration,
    awaited: impl Fn() -> Result<Test>,
) -> Result<Checkpoint> {
    let (mut last, mut moved_at, mut throttle) =
        (Checkpoint::default(), Instant::now(), LogThrottle::default());
    loop {
        let look = block_in_place(|| {
            let (test, checkpoint) = (awaited()?, kafka.read_checkpoint()?.unwrap_or_default());
            let goal =
                if checkpoint.reached() < time { Some(format!("reach {time}")) } else { test(&checkpoint) };
            Ok::<_, Failure>((checkpoint, goal))
        });
        let (goal, last_failure) = match look {
            Ok((checkpoint, None)) => return Ok(checkpoint),
            Ok((checkpoint, Some(goal))) => {
                if checkpoint != last {
                    (last, moved_at) = (checkpoint, Instant::now());
                }
                (goal, None)
            }
            Err(failure) if failure.is_transient() => (format!("reach {time}"), Some(failure)),
            Err(failure) => return Err(failure),
        };
        if moved_at.elapsed() > timeout {
            return Err(last_failure.unwrap_or_else(|| stalled(last.reached(), &goal, timeout)));
        }
        if throttle.is_due() {
            info!(
                code = %Code::VerifyProgress,
                "waiting for the stream to {goal}; it has delivered up to {}",
                last.reached()
            );
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Tests for what the stream has yet to do for the collections that `patterns` match, or for any if there are none.
///
/// The placement notes are read before the checkpoint, because the daemon removes a note only once its checkpoint holds
/// the snapshot that the note calls for.
pub fn owed_work<'a>(
    settings: &Settings,
    topics: &KafkaTopics,
    patterns: &'a [Pattern],
    time: Timestamp,
) -> Result<impl FnOnce(&Checkpoint) -> Option<String> + use<'a>> {
    let is_chosen = move |name: &&str| patterns.is_empty() || patterns.iter().any(|it| may_overlap(it, name));
    let outdated =
        outdated_placements(settings, topics)?.into_iter().find(|it| is_chosen(&it.note.collection.as_str()));
    Ok(move |checkpoint: &Checkpoint| {
        let owed = checkpoint.sweeps.namespaces_as_of(time);
        let swept =
            owed.iter().map(String::as_str).chain(checkpoint.snapshots.sweeps_to_come()).find(is_chosen);
        let sweep = swept.map(|name| format!("finish its sweep of {name:?}, and any snapshot before that"));
        sweep
            .or(outdated
                .map(|it| format!("fill topic {}, which is new or has new partitions", it.note.topic)))
    })
}

/// `other` is a name or a pattern.
fn may_overlap(pattern: &Pattern, other: &str) -> bool {
    pattern.matches(Namespace::parse(other.as_bytes()))
        || other.parse().is_ok_and(|it| pattern.intersects(&it))
}

fn stalled(furthest: Timestamp, goal: &str, timeout: Duration) -> Failure {
    Failure::transient(
        Code::VerifyStreamStalled,
        format!(
            "no daemon is making progress: the stream has stood at {furthest} for {} s, and must {goal}",
            timeout.as_secs()
        ),
        "keep `optail run` running with these settings, and look in its log; or raise --wait",
    )
}
