//! Tells a new stream from one that has lost every copy of its checkpoint, by the records in its topics.
//!
//! That happens when the checkpoint topic is deleted, and the next daemon to run the stream has no state directory. To
//! start from now would leave the topics without the changes in between, and stale for good.

use super::ownership::{Ownership, Writer};
use super::topics::topics_by_name;
use crate::code::Code;
use crate::config::{Settings, Start};
use crate::event::Namespace;
use crate::failure::{Failure, Result, Severity};
use crate::sink::{PublishedTopics, Route};
use crate::state::{Checkpoint, CollectionSelector, Resumption};

/// Whether the checkpoints show no earlier run to Kafka, and no start that the user has chosen by hand.
pub fn seems_first_start(local: Option<&Checkpoint>, in_kafka: Option<&Checkpoint>) -> bool {
    let says_nothing_of_kafka = |local: &Checkpoint| match local.resumption() {
        Resumption::Unset => local.moved_at == 0,
        Resumption::At(_) => false,
        Resumption::From(_) => local.scope().is_some_and(|scope| scope.output.cluster().is_none()),
    };
    in_kafka.is_none() && local.is_none_or(says_nothing_of_kafka)
}

/// For what [seems a first start](seems_first_start). Returns the gap that it would leave, if any. It blocks.
///
/// Any other `--from` than `now` is the user's own way back.
pub fn find_lost_checkpoint(settings: &Settings, topics: &dyn PublishedTopics) -> Result<Option<Failure>> {
    if settings.from.is_some_and(|from| from != Start::Now) {
        return Ok(None);
    }
    for topic in topics_by_name(settings, &CollectionSelector::All, &topics.partition_counts()?) {
        if has_own_record(settings, topics, &topic)? {
            return Ok(Some(checkpoint_lost(&settings.name, &topic)));
        }
    }
    Ok(None)
}

/// Debezium's records do not count, as a stream may take a connector's place with no position.
fn has_own_record(settings: &Settings, topics: &dyn PublishedTopics, topic: &str) -> Result<bool> {
    let (ownership, mut is_own) = (Ownership::new(settings, None), false);
    let read = topics.read_ends(topic, &mut |record| {
        let watched =
            record.namespace.map(Namespace::parse).filter(|&it| settings.decoder.filter.watches(it));
        let Some(route) = watched.map(|namespace| Route::new(settings, namespace)) else { return Ok(()) };
        is_own |= match Writer::of(&record, settings) {
            Writer::Own { .. } => true,
            Writer::Unnamed { .. } => ownership.other_writer(topics, &route, false)?.is_none(),
            Writer::OtherStream { .. } | Writer::Unknown => false,
        };
        Ok(())
    });
    match read {
        // Only its name suggests that the topic is the stream's.
        Err(failure) if failure.code == Code::KafkaUnauthorized => Ok(false),
        read => read.map(|()| is_own),
    }
}

fn checkpoint_lost(stream: &str, topic: &str) -> Failure {
    Failure::new(
        Code::CheckpointLost,
        Severity::Gap,
        format!(
            "topic {topic} has records of the stream {stream:?}, but neither the checkpoint topic nor this state \
             directory has its checkpoint, so the changes since it last ran would be skipped"
        ),
        "start a daemon that has the stream's state directory first. If there is none, bring the topics up to date \
         with --from snapshot, or accept the gap with `optail checkpoint reset`. After a replay, give --from a \
         position in the dump. Give a new stream its own --name",
    )
    .with_topic(topic)
}
