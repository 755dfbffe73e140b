//! [`PublishedTopics`] on real brokers.

use std::cell::{OnceCell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::task::block_in_place;

use super::reader::TopicReader;
use crate::config::KafkaSettings;
use crate::failure::Result;
use crate::kafka::checkpoint::{
    CheckpointTopic, Isolation, PLACEMENT_VALUE, TopicConsumer, apply_placement, placement_key,
};
use crate::kafka::client::Clients;
use crate::kafka::cluster::View;
use crate::sink::{Destination, EndOffsets, PlacementNote, PublishedTopics, ReadBack, TopicState, Visit};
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
    /// The notes before an offset of the checkpoint topic, so that each call reads only what is new.
    notes: RefCell<(BTreeSet<PlacementNote>, i64)>,
}

impl KafkaTopics {
    pub fn new(settings: KafkaSettings, timeout: Duration) -> Result<Self> {
        let reader = TopicReader::new(settings, timeout)?;
        Ok(Self { reader, checkpoint_reader: OnceCell::new(), notes: RefCell::default() })
    }

    fn checkpoint_topic(&self) -> CheckpointTopic<'_> {
        CheckpointTopic::new(&self.reader.admin.clients)
    }
}

impl PublishedTopics for KafkaTopics {
    fn partition_counts(&self) -> Result<HashMap<String, i32>> {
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

    /// A note of a transaction that is then aborted does no harm, so an open transaction need not hold this up.
    fn placement_notes(&self) -> Result<BTreeSet<PlacementNote>> {
        block_in_place(|| {
            let (topic, (notes, next)) = (self.checkpoint_topic(), &mut *self.notes.borrow_mut());
            let reader = match self.checkpoint_reader.get() {
                Some(reader) => reader,
                None => topic
                    .reader(Isolation::Uncommitted)
                    .map(|it| self.checkpoint_reader.get_or_init(|| it))?,
            };
            *next = topic.read_from(reader, *next, |record| apply_placement(notes, record))?;
            Ok(notes.clone())
        })
    }

    fn add_placement_notes(&self, notes: &[PlacementNote]) -> Result<()> {
        let keys = Vec::from_iter(notes.iter().map(placement_key));
        block_in_place(|| self.checkpoint_topic().set(&keys, Some(PLACEMENT_VALUE)))
    }

    fn remove_placement_notes(&self, notes: &[PlacementNote]) -> Result<()> {
        block_in_place(|| self.checkpoint_topic().remove(&Vec::from_iter(notes.iter().map(placement_key))))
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
