//! Tells a topic from a later one of the same name, as a topic id would. rdkafka does not show those.
//!
//! An [`AgeNote`] says that a partition had a record before some time. Offsets never go back, so neither retention nor
//! compaction can make that untrue. In a topic that was created after that time, even offset 0 is later.
//!
//! A sink that writes a partition's very first record commits a note with it. A topic that has records and no true note,
//! as one of the first release does, gets its note here.

use std::collections::BTreeSet;

use crate::failure::Result;
use crate::runtime::unix_millis;
use crate::sink::{AgeNote, PartitionCounts, PublishedTopics};

pub struct TopicAges {
    confirmed: BTreeSet<AgeNote>,
    disproved: Vec<AgeNote>,
}

impl TopicAges {
    /// Checks the notes of the topics in `counts`. The notes must have been read first, or that of a partition which was
    /// added in between would be taken for a deleted topic's.
    pub fn check(
        topics: &dyn PublishedTopics,
        mut notes: BTreeSet<AgeNote>,
        counts: &PartitionCounts,
    ) -> Result<Self> {
        notes.retain(|note| counts.contains_key(&note.topic));
        let possible = notes.iter().filter(|note| note.partition < counts[&note.topic]);
        let confirmed = topics.confirm_ages(possible.cloned().collect())?;
        Ok(Self { disproved: notes.difference(&confirmed).cloned().collect(), confirmed })
    }

    /// There are none unless the topic has been deleted and created again.
    pub fn disproved_of(&self, topic: &str) -> Vec<AgeNote> {
        self.disproved.iter().filter(|note| note.topic == topic).cloned().collect()
    }

    /// Leaves each topic in `counts` that has ever had a record with one true note.
    pub fn keep_one_each(&self, topics: &dyn PublishedTopics, counts: &PartitionCounts) -> Result<()> {
        let mut noted = BTreeSet::new();
        let surplus =
            Vec::from_iter(self.confirmed.iter().filter(|note| !noted.insert(&note.topic)).cloned());
        topics.remove_age_notes(&surplus)?;

        let unnoted = counts.iter().filter(|(topic, _)| !noted.contains(topic));
        topics.add_age_notes(&age_notes_at(
            topics,
            unnoted.map(|(topic, &count)| (&**topic, count)),
            unix_millis(),
        )?)
    }
}

/// One true note for each of these topics that had a record before this time. Each comes with its number of partitions.
pub fn age_notes_at<'a>(
    topics: &dyn PublishedTopics,
    counts: impl IntoIterator<Item = (&'a str, i32)>,
    unix_millis: u64,
) -> Result<Vec<AgeNote>> {
    let unix_millis = unix_millis as i64;
    let guesses = counts.into_iter().flat_map(|(topic, count)| {
        (0..count).map(move |partition| AgeNote { topic: topic.to_owned(), partition, unix_millis })
    });
    let mut notes = Vec::from_iter(topics.confirm_ages(guesses.collect())?);
    notes.dedup_by(|next, first| next.topic == first.topic);
    Ok(notes)
}
