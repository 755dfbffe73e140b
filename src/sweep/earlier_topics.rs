//! Gives placement notes to the topics that the first release or Debezium has filled, since those wrote none.
//!
//! A note without a collection records how many partitions such a topic had when this stream first saw it. Only if it gets
//! more is the topic read, to learn whose documents it has.

use std::collections::BTreeSet;

use super::ownership::Writer;
use super::topics::{TopicToRead, topics_of};
use crate::config::Settings;
use crate::failure::Result;
use crate::sink::{PlacementNote, PublishedTopics};
use crate::state::CollectionSelector;

pub fn note_earlier_topics(settings: &Settings, topics: &dyn PublishedTopics) -> Result<()> {
    let mut unnoted = topics_of(settings, &CollectionSelector::All, topics)?;
    // One collection's note says nothing of the others in its topic.
    unnoted.retain(|topic| topic.is_guess || settings.may_share_topics());
    if unnoted.is_empty() {
        return Ok(());
    }
    let mut counts = topics.partition_counts()?;
    for note in topics.placement_notes()?.iter().filter(|note| note.is_of_whole_topic()) {
        counts.remove(&note.topic);
    }
    let note = |TopicToRead { name, .. }| {
        Some(PlacementNote { partitions: *counts.get(&name)?, topic: name, collection: String::new() })
    };
    topics.add_placement_notes(&Vec::from_iter(unnoted.into_iter().filter_map(note)))
}

/// Replaces the note of a whole topic with one for each of the stream's collections that has records there.
pub fn name_collections(
    settings: &Settings,
    topics: &dyn PublishedTopics,
    note: &PlacementNote,
) -> Result<()> {
    let mut names = BTreeSet::new();
    if (TopicToRead { name: note.topic.clone(), is_guess: true }).is_confirmed(settings, topics)? {
        topics.read_all(&note.topic, &mut |record| {
            // The topic of a collection's new name gets a copy of the `rename`, under the old one.
            if record.operation != Some(b"rename") {
                names.extend(Writer::of(&record, settings).own_collection().map(Vec::from));
            }
            Ok(())
        })?;
    }
    let of_collection = |name| PlacementNote { collection: name, ..note.clone() };
    let names = names.into_iter().filter_map(|name| String::from_utf8(name).ok());
    topics.add_placement_notes(&Vec::from_iter(names.map(of_collection)))?;
    topics.remove_placement_notes(std::slice::from_ref(note))
}
