//! Makes up for a deleted checkpoint topic. Its notes alone could tell which event topics were deleted with it, and which
//! collections had records there.
//!
//! A checkpoint in the topic does not show that the topic is the old one, since a running producer goes on to write to the
//! new one. So each checkpoint says how old its topic is, and the brokers are asked whether that is still true.

use std::collections::BTreeSet;
use std::sync::Arc;

use tracing::warn;

use super::context::SweepContext;
use super::topic_ages::age_notes_at;
use crate::code::Code;
use crate::config::Settings;
use crate::event::Timestamp;
use crate::failure::{Failure, Result};
use crate::route::with_suffix;
use crate::runtime::{on_own_thread, outcome_of, unix_millis};
use crate::sink::{
    AgeNote, Destination, PlacementNote, PublishedTopics, ReadBack, Route, checkpoint_topic_deleted,
};
use crate::snapshot::reason_to_skip;
use crate::state::CollectionSelector;

/// A topic that is this much older than the checkpoint is not one that the stream wrote to before it noticed that it was
/// new. The margin covers the longest pause between two looks at the topics, and the difference between MongoDB's clock
/// and the one that dates the records.
const MARGIN_MILLIS: u64 = 5 * 60 * 1000;

/// What a session knows of its checkpoint topic before it has asked the brokers.
#[derive(Clone, Copy)]
pub enum FormerTopic {
    /// The stream is new to this Kafka cluster, or its checkpoint does not say.
    Unknown,
    /// It had a record before this time, in Unix milliseconds.
    ExistedAt(u64),
    /// It has no checkpoint, although the stream has reached one in this Kafka cluster.
    Lost,
}

#[derive(Default)]
pub struct CheckpointTopicAge {
    pub was_deleted: bool,
    /// For the session's checkpoints. `None` if the topic's records are dated by a clock that is ahead of this one.
    pub existed_at: Option<u64>,
}

impl CheckpointTopicAge {
    pub async fn ask(
        settings: Arc<Settings>,
        read_back: Arc<dyn ReadBack>,
        former: FormerTopic,
    ) -> Result<Self> {
        let asking = on_own_thread(move || async move {
            let topics = read_back.reader()?;
            let existed_at = |time| checkpoint_topic_existed_at(&settings, &*topics, time);
            if let FormerTopic::ExistedAt(time) = former
                && existed_at(time)?
            {
                return Ok(Self { was_deleted: false, existed_at: Some(time) });
            }
            // The daemon's claim may be of this very millisecond.
            let now = unix_millis() + 1;
            let was_deleted = !matches!(former, FormerTopic::Unknown);
            Ok(Self { was_deleted, existed_at: existed_at(now)?.then_some(now) })
        });
        outcome_of(asking.await).await
    }
}

/// Returns the failure that ends the session if the topic has been created again. The next session makes up for that.
pub fn recreation_failure(context: &SweepContext, topics: &dyn PublishedTopics) -> Result<Option<Failure>> {
    let SweepContext { settings, checkpoint_topic_existed_at: time, .. } = context;
    let (Some(kafka), Some(time)) = (&settings.kafka, *time) else { return Ok(None) };
    let is_new = !checkpoint_topic_existed_at(settings, topics, time)?;
    Ok(is_new.then(|| checkpoint_topic_deleted(&kafka.checkpoint_topic)))
}

fn checkpoint_topic_existed_at(settings: &Settings, topics: &dyn PublishedTopics, time: u64) -> Result<bool> {
    let Some(kafka) = &settings.kafka else { return Ok(false) };
    Ok(!age_notes_at(topics, [(&*kafka.checkpoint_topic, 1)], time)?.is_empty())
}

/// Returns the collections that need a snapshot, and writes the notes of the others again.
///
/// A stream that has had a full snapshot takes all again. Any other is not meant to have all documents, so it leaves the
/// topics alone that were there well before `reached`, the time of its checkpoint.
pub async fn collections_to_refill(
    context: &SweepContext,
    had_full_snapshot: bool,
    reached: Timestamp,
) -> Result<Vec<String>> {
    let known_until = unix_millis().min(u64::from(reached.seconds) * 1000).saturating_sub(MARGIN_MILLIS);
    let collections = context.collections.list_uncommitted(&CollectionSelector::All).await?;
    let (settings, read_back) = (Arc::clone(&context.settings), Arc::clone(&context.read_back));
    let choosing = on_own_thread(move || async move {
        let wanted = collections.iter().filter(|it| reason_to_skip(&settings, it).is_none());
        let routes = wanted.map(|collection| Route::new(&settings, collection.namespace()));
        match had_full_snapshot {
            true => Ok(routes.map(|route| route.destination.namespace.clone()).collect()),
            false => {
                note_survivors(&settings, &*read_back.reader()?, routes.filter(Route::is_mirror), known_until)
            }
        }
    });
    let names = outcome_of(choosing.await).await?;
    warn!(
        code = %Code::TopicRecreated,
        "the checkpoint topic was deleted, and event topics may have changed meanwhile; collections that therefore get \
         a snapshot: {}",
        names.len()
    );
    Ok(names)
}

/// Returns the collections whose topics are missing, or were created or grew after this time. The others get their notes.
fn note_survivors(
    settings: &Settings,
    topics: &dyn PublishedTopics,
    routes: impl Iterator<Item = Route>,
    time: u64,
) -> Result<Vec<String>> {
    let (counts, mut placements, mut missing) = (topics.partition_counts()?, Vec::new(), Vec::new());
    let (creates_topics, mut changed) =
        (settings.kafka.as_ref().is_some_and(|it| it.create_topics), Vec::new());
    for Route { destination, .. } in routes {
        let collection = destination.namespace.clone();
        match topics.topic_of(&destination)?.and_then(|topic| Some((*counts.get(&topic)?, topic))) {
            Some((partitions, topic)) => placements.push(PlacementNote { topic, partitions, collection }),
            None if creates_topics => changed.push(collection),
            None => missing.extend(notes_of_missing_topic(&destination)),
        }
    }
    // Partitions are only ever added at the end, so if the last one is old, the topic and its count are too.
    let age_of_last_partition = |note: &PlacementNote| AgeNote {
        topic: note.topic.clone(),
        partition: note.partitions - 1,
        unix_millis: time as i64,
    };
    let guesses = BTreeSet::from_iter(placements.iter().map(age_of_last_partition));
    let mut ages = topics.confirm_ages(Vec::from_iter(guesses))?;
    let young = placements.extract_if(.., |note| !ages.contains(&age_of_last_partition(note)));
    changed.extend(young.map(|note| note.collection));

    ages.extend(missing.iter().map(age_of_last_partition));
    placements.extend(missing);
    topics.add_age_notes(&Vec::from_iter(ages))?;
    topics.add_placement_notes(&placements)?;
    Ok(changed)
}

/// A snapshot into a topic that optail may not create would stop the stream, although the topic may never have existed. So
/// it is noted as an old one, under each name that it can get, and is filled like any deleted topic once it exists.
fn notes_of_missing_topic(destination: &Destination) -> impl Iterator<Item = PlacementNote> {
    let wanted = BTreeSet::from([&*destination.topic, destination.unique_name()]);
    let names = wanted.into_iter().flat_map(|topic| [topic.to_owned(), with_suffix(topic)]);
    names.map(|topic| PlacementNote { topic, partitions: 1, collection: destination.namespace.clone() })
}
