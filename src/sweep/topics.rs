//! Finds the topics that may hold documents of some collections, including collections that no longer exist.

use std::collections::{BTreeMap, BTreeSet};

use tracing::warn;

use super::ownership::Writer;
use crate::code::Code;
use crate::config::Settings;
use crate::event::{Namespace, Pattern};
use crate::failure::Result;
use crate::sink::{ConsumedRecord, PartitionCounts, PublishedTopics, Route, Visit};
use crate::state::CollectionSelector;

pub struct TopicToRead {
    pub name: String,
    /// Only its name suggests that it is one of the stream's. It may be any other program's.
    pub is_guess: bool,
}

impl TopicToRead {
    /// Visits the first record of each partition. A topic that was guessed, and may not be read, seems to have none.
    pub fn read_first(&self, topics: &dyn PublishedTopics, visit: Visit<'_>) -> Result<()> {
        match topics.read_first(&self.name, visit) {
            Err(failure) if self.is_guess && failure.code == Code::KafkaUnauthorized => {
                warn!(
                    code = %Code::SweepKeysSkipped,
                    topic = self.name,
                    "topic {} has a name like the stream's own, and is left out, as this principal may not read it",
                    self.name
                );
                Ok(())
            }
            read => read,
        }
    }

    pub fn is_confirmed(&self, settings: &Settings, topics: &dyn PublishedTopics) -> Result<bool> {
        let mut is_confirmed = !self.is_guess;
        if self.is_guess {
            self.read_first(topics, &mut |record| {
                is_confirmed |= Self::is_confirmed_by(&record, settings);
                Ok(())
            })?;
        }
        Ok(is_confirmed)
    }

    /// Whether a record shows that a topic that was guessed is worth reading.
    pub fn is_confirmed_by(record: &ConsumedRecord<'_>, settings: &Settings) -> bool {
        Writer::of(record, settings) != Writer::Unknown
    }
}

/// The topics that exist, in order of name.
pub fn topics_of(
    settings: &Settings,
    selector: &CollectionSelector,
    topics: &dyn PublishedTopics,
) -> Result<Vec<TopicToRead>> {
    let filter = &settings.decoder.filter;
    if let Some(namespace) = selector.name().map(|name| Namespace::parse(name.as_bytes())) {
        let topic = topics.topic_of(&Route::new(settings, namespace).destination)?;
        return Ok(Vec::from_iter(topic.map(|name| TopicToRead { name, is_guess: false })));
    }
    // The first release and Debezium have left no placement notes, so their topics can be found only by name.
    let existing = topics.partition_counts()?;
    let mut found =
        BTreeMap::from_iter(topics_by_name(settings, selector, &existing).into_iter().map(|it| (it, true)));
    for note in topics.placement_notes()?.into_iter().filter(|note| !note.is_of_whole_topic()) {
        let is_watched = filter.watches(Namespace::parse(note.collection.as_bytes()));
        if is_watched && selector.includes(&note.collection) && existing.contains_key(&note.topic) {
            found.insert(note.topic, false);
        }
    }
    Ok(found.into_iter().map(|(name, is_guess)| TopicToRead { name, is_guess }).collect())
}

/// Those of the `existing` topics that have a name which the stream could give to one of these collections.
pub fn topics_by_name(
    settings: &Settings,
    selector: &CollectionSelector,
    existing: &PartitionCounts,
) -> BTreeSet<String> {
    let (filter, everything) = (&settings.decoder.filter, Vec::from_iter("*".parse::<Pattern>()));
    let patterns = match selector {
        CollectionSelector::Matching(patterns) => patterns,
        _ if filter.include.is_empty() => &everything,
        _ => &filter.include,
    };
    let templates = settings.topic_templates();
    let globs = Vec::from_iter(
        templates.flat_map(|it| patterns.iter().map(|pattern| settings.topics.glob(pattern, it))),
    );
    let may_be_own = |topic: &&String| {
        !topic.starts_with("__")
            && !settings.topics.reserved.contains(topic)
            && globs.iter().any(|it| it.matches(topic))
    };
    existing.keys().filter(may_be_own).cloned().collect()
}
