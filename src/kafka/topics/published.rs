//! [`PublishedTopics`] on real brokers.

use std::cell::{OnceCell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::Consumer;
use tokio::task::block_in_place;

use super::reader::TopicReader;
use super::recreated::{TopicAge, age_key, apply_age, true_ages};
use crate::config::KafkaSettings;
use crate::failure::Result;
use crate::kafka::checkpoint::{
    CheckpointTopic, Isolation, PLACEMENT_VALUE, TopicConsumer, apply_placement, placement_key,
};
use crate::kafka::client::Clients;
use crate::kafka::cluster::View;
use crate::runtime::unix_millis;
use crate::sink::{
    Destination, EndOffsets, PartitionCounts, PlacementNote, PublishedTopics, ReadBack, TopicState, Visit,
};
use crate::state::Checkpoint;

/// How long Kafka may deliver nothing before a read fails, and is begun again.
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct KafkaReadBack(pub Arc<KafkaSettings>);

impl ReadBack for KafkaReadBack {
    fn reader(&self) -> Result<Box<dyn PublishedTopics>> {
        Ok(Box::new(KafkaTopics::new(KafkaSettings::clone(&self.0), TIMEOUT)?))
    }
}

pub struct KafkaTopics {
    pub reader: TopicReader,
    checkpoint_reader: OnceCell<TopicConsumer>,
    notes: RefCell<Notes>,
}

/// What the checkpoint topic says of the event topics before an offset, so that each call reads only what is new.
#[derive(Default)]
struct Notes {
    placements: BTreeSet<PlacementNote>,
    ages: BTreeMap<String, TopicAge>,
    next_offset: i64,
}

impl KafkaTopics {
    pub fn new(settings: KafkaSettings, timeout: Duration) -> Result<Self> {
        let reader = TopicReader::new(settings, timeout)?;
        Ok(Self { reader, checkpoint_reader: OnceCell::new(), notes: RefCell::default() })
    }

    fn checkpoint_topic(&self) -> CheckpointTopic<'_> {
        CheckpointTopic::new(&self.reader.admin.clients)
    }

    /// A note of a transaction that is then aborted does no harm, so an open transaction need not hold this one up.
    fn checkpoint_reader(&self) -> Result<&TopicConsumer> {
        if let Some(reader) = self.checkpoint_reader.get() {
            return Ok(reader);
        }
        let reader = self.checkpoint_topic().reader(Isolation::Uncommitted)?;
        Ok(self.checkpoint_reader.get_or_init(|| reader))
    }

    fn current_notes(&self) -> Result<RefMut<'_, Notes>> {
        let mut notes = self.notes.borrow_mut();
        let Notes { placements, ages, next_offset } = &mut *notes;
        *next_offset =
            self.checkpoint_topic().read_from(self.checkpoint_reader()?, *next_offset, |record| {
                apply_placement(placements, record);
                apply_age(ages, record);
            })?;
        Ok(notes)
    }

    fn true_ages<'a>(&self, ages: &[(&'a str, TopicAge)]) -> Result<BTreeMap<&'a str, TopicAge>> {
        let reader = self.checkpoint_reader()?;
        true_ages(reader, ages).map(BTreeMap::from_iter).map_err(|error| {
            reader.context().explain(
                &self.reader.admin.clients.settings,
                "list the offsets of the event topics",
                &error,
            )
        })
    }
}

impl PublishedTopics for KafkaTopics {
    fn partition_counts(&self) -> Result<PartitionCounts> {
        block_in_place(|| self.reader.admin.partition_counts(None))
    }

    fn topic_of(&self, destination: &Destination) -> Result<Option<String>> {
        block_in_place(|| Ok(self.reader.find(&self.reader.topic_of(destination)?)?.map(|(name, _)| name)))
    }

    fn describe(&self, topic: &str) -> Result<Option<TopicState>> {
        block_in_place(|| self.reader.describe(topic))
    }

    fn is_empty(&self, topic: &str) -> Result<bool> {
        block_in_place(|| self.reader.is_empty(topic))
    }

    fn read_first(&self, topic: &str, visit: Visit<'_>) -> Result<()> {
        block_in_place(|| self.reader.read_first(topic, visit))
    }

    fn read_all(&self, topic: &str, visit: Visit<'_>) -> Result<EndOffsets> {
        block_in_place(|| self.reader.read_once(topic, visit))
    }

    fn read_tail(&self, topic: &str, offsets: &mut EndOffsets, visit: Visit<'_>) -> Result<()> {
        block_in_place(|| self.reader.read_tail(topic, offsets, visit))
    }

    fn placement_notes(&self) -> Result<BTreeSet<PlacementNote>> {
        block_in_place(|| Ok(self.current_notes()?.placements.clone()))
    }

    fn add_placement_notes(&self, notes: &[PlacementNote]) -> Result<()> {
        let keys = Vec::from_iter(notes.iter().map(placement_key));
        block_in_place(|| self.checkpoint_topic().set(keys.iter().map(|key| (&**key, Some(PLACEMENT_VALUE)))))
    }

    fn remove_placement_notes(&self, notes: &[PlacementNote]) -> Result<()> {
        let ages = BTreeSet::from_iter(notes.iter().map(|note| age_key(&note.topic)));
        let keys = Vec::from_iter(notes.iter().map(placement_key).chain(ages));
        block_in_place(|| self.checkpoint_topic().remove(&keys))
    }

    fn note_ages(&self, topics: &PartitionCounts) -> Result<()> {
        block_in_place(|| {
            let (notes, unix_millis) = (self.current_notes()?, unix_millis() as i64);
            let mut guesses = Vec::new();
            for (topic, &partitions) in topics.iter().filter(|(topic, _)| !notes.ages.contains_key(*topic)) {
                guesses
                    .extend((0..partitions).map(|partition| (&**topic, TopicAge { partition, unix_millis })));
            }
            let record =
                |(topic, age)| (age_key(topic), serde_json::to_vec(&age).expect("an age has only numbers"));
            let records = Vec::from_iter(self.true_ages(&guesses)?.into_iter().map(record));
            self.checkpoint_topic().set(records.iter().map(|(key, value)| (&**key, Some(&**value))))
        })
    }

    fn recreated(&self, topics: &PartitionCounts) -> Result<BTreeSet<String>> {
        block_in_place(|| {
            let notes = self.current_notes()?;
            let stored = topics.keys().filter_map(|topic| Some((&**topic, *notes.ages.get(topic)?)));
            let possible =
                Vec::from_iter(stored.clone().filter(|&(topic, age)| age.partition < topics[topic]));
            let confirmed = self.true_ages(&possible)?;
            Ok(stored
                .filter(|(topic, _)| !confirmed.contains_key(topic))
                .map(|(it, _)| it.to_owned())
                .collect())
        })
    }

    fn other_streams(&self) -> Result<Vec<(String, Option<Checkpoint>)>> {
        let own = &self.reader.admin.clients.settings;
        let others = self.partition_counts()?.into_keys().filter(|topic| *topic != own.checkpoint_topic);
        let read = |settings: KafkaSettings| {
            let name = settings.stream_name().to_owned();
            match CheckpointTopic::new(&Clients::new(settings)).latest_checkpoint(View::Visible) {
                Err(failure) if failure.is_transient() => Some(Err(failure)),
                Err(_) => Some(Ok((name, None))),
                // The topic is another program's, or its stream has never run.
                Ok(latest) => latest.checkpoint.map(|checkpoint| Ok((name, Some(checkpoint)))),
            }
        };
        block_in_place(|| others.filter_map(|topic| own.for_stream_of(&topic)).filter_map(read).collect())
    }
}
