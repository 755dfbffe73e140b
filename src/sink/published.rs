//! What a sweep needs of an output that can be read back. `kafka/topics/` provides it from real brokers.

use std::collections::{BTreeSet, HashMap};

use super::records::Destination;
use super::schema_log::{Access, SchemaLog};
use crate::code::Code;
use crate::event::EventId;
use crate::failure::{Failure, Result};
use crate::state::Checkpoint;

pub trait ReadBack: Send + Sync {
    /// Each reader has connections of its own, so several can be used at once.
    fn reader(&self) -> Result<Box<dyn PublishedTopics>>;

    /// `None` if the output keeps no schemas. It connects at its first use.
    fn schema_log(&self, access: Access) -> Option<Box<dyn SchemaLog>>;
}

/// The topics of one stream, as a `read_committed` consumer finds them. The methods block, so the caller needs a thread
/// of its own.
pub trait PublishedTopics {
    /// The number of partitions of every topic that the principal may see.
    fn partition_counts(&self) -> Result<PartitionCounts>;

    /// The topic that the sink would write to. `None` if that does not exist.
    fn topic_of(&self, destination: &Destination) -> Result<Option<String>>;

    /// `None` if there is no such topic.
    fn describe(&self, topic: &str) -> Result<Option<TopicState>>;

    /// It needs no permission to read the topic.
    fn is_empty(&self, topic: &str) -> Result<bool>;

    /// Visits the first record of each partition that has any.
    fn read_first(&self, topic: &str, visit: Visit<'_>) -> Result<()>;

    /// Visits the first record of each partition and its last few, committed or not. It waits for no transaction.
    fn read_ends(&self, topic: &str, visit: Visit<'_>) -> Result<()>;

    /// Visits every record that was committed before this call, in order within each partition.
    fn read_all(&self, topic: &str, visit: Visit<'_>) -> Result<EndOffsets>;

    /// Visits the records from these offsets on, whether they are committed or not, and advances the offsets.
    fn read_tail(&self, topic: &str, offsets: &mut EndOffsets, visit: Visit<'_>) -> Result<()>;

    fn placement_notes(&self) -> Result<BTreeSet<PlacementNote>>;

    fn add_placement_notes(&self, notes: &[PlacementNote]) -> Result<()>;

    fn remove_placement_notes(&self, notes: &[PlacementNote]) -> Result<()>;

    fn age_notes(&self) -> Result<BTreeSet<AgeNote>>;

    fn add_age_notes(&self, notes: &[AgeNote]) -> Result<()>;

    fn remove_age_notes(&self, notes: &[AgeNote]) -> Result<()>;

    /// Those of the notes that are true. Their partitions must exist.
    fn confirm_ages(&self, notes: Vec<AgeNote>) -> Result<BTreeSet<AgeNote>>;

    /// The other streams that have a checkpoint topic here, each with its checkpoint if that can be read.
    fn other_streams(&self) -> Result<Vec<(String, Option<Checkpoint>)>>;
}

/// By the topic's name.
pub type PartitionCounts = HashMap<String, i32>;

/// A failure ends the read.
pub type Visit<'a> = &'a mut dyn FnMut(ConsumedRecord<'_>) -> Result<()>;

/// Where the reading of each partition has ended, by the partition's number.
pub type EndOffsets = Vec<i64>;

#[derive(Clone, Copy)]
pub struct TopicState {
    pub partitions: i32,
    /// This is also set if the topic's settings cannot be read.
    pub may_be_compacted: bool,
}

/// Says that the stream has placed documents of a collection in a topic while that had this many partitions.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct PlacementNote {
    pub topic: String,
    pub partitions: i32,
    /// Empty if any collection may have had documents there.
    pub collection: String,
}

impl PlacementNote {
    pub fn is_of_whole_topic(&self) -> bool {
        self.collection.is_empty()
    }
}

/// Says that a partition had a record before this time.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct AgeNote {
    pub topic: String,
    pub partition: i32,
    pub unix_millis: i64,
}

/// A record that has been read from a topic, with the headers that optail gives its own.
#[derive(Default)]
pub struct ConsumedRecord<'a> {
    pub partition: i32,
    pub offset: i64,
    pub key: &'a [u8],
    /// Empty for a tombstone.
    pub value: &'a [u8],
    pub id: Option<EventId>,
    pub operation: Option<&'a [u8]>,
    pub namespace: Option<&'a [u8]>,
    /// The first release did not write this one.
    pub stream: Option<&'a [u8]>,
}

impl ConsumedRecord<'_> {
    pub fn is_delete(&self) -> bool {
        self.value.is_empty() || self.operation == Some(b"delete")
    }

    /// Whether it is about one document, as a record without optail's headers is taken to be.
    pub fn is_of_document(&self) -> bool {
        matches!(self.operation, None | Some(b"insert" | b"update" | b"replace" | b"delete"))
    }
}

/// For the checkpoint topic. It is transient, as the next session claims the stream again and restores the notes.
pub fn checkpoint_topic_deleted(topic: &str) -> Failure {
    let cause = format!("topic {topic} has been deleted and made again, without the records that it had");
    Failure::transient(Code::TopicDeleted, cause, "find what deletes it").with_topic(topic)
}
