//! [`PublishedTopics`] on real brokers.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rdkafka::consumer::Consumer;
use tokio::task::block_in_place;

use super::ages::confirm_ages;
use super::reader::TopicReader;
use super::schema_log::KafkaSchemaLog;
use crate::config::KafkaSettings;
use crate::failure::Result;
use crate::kafka::checkpoint::{
    CheckpointTopic, Isolation, TopicConsumer, age_key, apply_age, apply_placement, placement_key,
};
use crate::kafka::client::Clients;
use crate::kafka::cluster::View;
use crate::sink::{
    Access, AgeNote, Destination, EndOffsets, PartitionCounts, PlacementNote, PublishedTopics, ReadBack,
    SchemaLog, TopicState, Visit,
};
use crate::state::Checkpoint;

/// How long Kafka may deliver nothing before a read fails, and is begun again.
const TIMEOUT: Duration = Duration::from_secs(30);

pub struct KafkaReadBack(pub Arc<KafkaSettings>);

impl ReadBack for KafkaReadBack {
    fn reader(&self) -> Result<Box<dyn PublishedTopics>> {
        Ok(Box::new(KafkaTopics::new(KafkaSettings::clone(&self.0), TIMEOUT)?))
    }

    fn schema_log(&self, access: Access) -> Option<Box<dyn SchemaLog>> {
        Some(Box::new(KafkaSchemaLog::new(KafkaSettings::clone(&self.0), access)))
    }
}

pub struct KafkaTopics {
    pub reader: TopicReader,
    checkpoint_reader: RefCell<Option<Rc<TopicConsumer>>>,
    notes: RefCell<Notes>,
}

/// What the checkpoint topic says of the event topics before an offset, so that each call reads only what is new.
#[derive(Default)]
struct Notes {
    placements: BTreeSet<PlacementNote>,
    ages: BTreeSet<AgeNote>,
    next_offset: i64,
}

impl KafkaTopics {
    pub fn new(settings: KafkaSettings, timeout: Duration) -> Result<Self> {
        let reader = TopicReader::new(settings, timeout)?;
        Ok(Self { reader, checkpoint_reader: RefCell::default(), notes: RefCell::default() })
    }

    fn checkpoint_topic(&self) -> CheckpointTopic<'_> {
        CheckpointTopic::new(&self.reader.admin.clients)
    }

    /// A note of a transaction that is then aborted does no harm, so an open transaction need not hold this one up.
    fn checkpoint_reader(&self) -> Result<Rc<TopicConsumer>> {
        let reader = match self.checkpoint_reader.take() {
            Some(reader) => reader,
            None => Rc::new(self.checkpoint_topic().reader(Isolation::Uncommitted)?),
        };
        self.checkpoint_reader.replace(Some(Rc::clone(&reader)));
        Ok(reader)
    }

    fn current_notes(&self) -> Result<RefMut<'_, Notes>> {
        let mut notes = self.notes.borrow_mut();
        let Notes { placements, ages, next_offset } = &mut *notes;
        *next_offset =
            self.checkpoint_topic().read_from(&*self.checkpoint_reader()?, *next_offset, |record| {
                apply_placement(placements, record);
                apply_age(ages, record);
            })?;
        Ok(notes)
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

    fn read_ends(&self, topic: &str, visit: Visit<'_>) -> Result<()> {
        block_in_place(|| self.reader.read_ends(topic, visit))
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
        block_in_place(|| self.checkpoint_topic().add_notes(&Vec::from_iter(notes.iter().map(placement_key))))
    }

    fn remove_placement_notes(&self, notes: &[PlacementNote]) -> Result<()> {
        block_in_place(|| self.checkpoint_topic().remove(&Vec::from_iter(notes.iter().map(placement_key))))
    }

    fn age_notes(&self) -> Result<BTreeSet<AgeNote>> {
        block_in_place(|| Ok(self.current_notes()?.ages.clone()))
    }

    fn add_age_notes(&self, notes: &[AgeNote]) -> Result<()> {
        block_in_place(|| self.checkpoint_topic().add_notes(&Vec::from_iter(notes.iter().map(age_key))))
    }

    fn remove_age_notes(&self, notes: &[AgeNote]) -> Result<()> {
        block_in_place(|| self.checkpoint_topic().remove(&Vec::from_iter(notes.iter().map(age_key))))
    }

    fn confirm_ages(&self, notes: Vec<AgeNote>) -> Result<BTreeSet<AgeNote>> {
        let ask = || {
            let (reader, settings) = (self.checkpoint_reader()?, &self.reader.admin.clients.settings);
            confirm_ages(&reader, notes.clone()).map_err(|error| {
                // A client takes minutes to learn of a topic's new partitions, and a new one knows of them at once.
                self.checkpoint_reader.take();
                reader.context().explain(settings, "list the offsets of the event topics", &error)
            })
        };
        block_in_place(|| ask().or_else(|_| ask()))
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
