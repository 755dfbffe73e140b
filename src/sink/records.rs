use std::ops::Range;
use std::sync::Arc;

use crate::event::EventId;
use crate::route::{Contested, Placement};

/// Formatted events, end to end in one buffer.
#[derive(Debug, Default)]
pub struct Records {
    /// For stdout, whole lines. For Kafka, the keys and values that `index` points into.
    pub bytes: Vec<u8>,
    /// Empty for stdout.
    pub index: Vec<Record>,
    /// The id of the first event.
    pub first: Option<EventId>,
    pub events: u64,
    /// How many of the events come from a snapshot.
    pub snapshot_events: u64,
    /// How many of the events are deletes of a sweep.
    pub swept_keys: u64,
}

#[derive(Debug, Clone)]
pub struct Record {
    pub id: EventId,
    pub operation: &'static str,
    pub destination: Arc<Destination>,
    pub placement: Placement,
    /// Set for a partition that the document has left, while it lives on under the same key in another.
    pub is_moved: bool,
    pub key: Range<usize>,
    /// Empty for a tombstone.
    pub value: Range<usize>,
}

#[derive(Debug, Clone)]
pub struct Destination {
    pub topic: String,
    /// Set if another collection may have that topic already.
    pub contested: Option<Contested>,
    pub stream: String,
    pub namespace: String,
    /// Updates may come without their document, which a compacted topic cannot serve.
    pub gets_partial_updates: bool,
    /// How much of each key is a schema, and of no use in a message.
    pub key_schema_bytes: usize,
}

impl Destination {
    /// Equal for two destinations only if they are meant to share a topic.
    pub fn unique_name(&self) -> &str {
        self.contested.as_ref().map_or(&self.topic, |contested| &contested.alternative)
    }
}

impl Record {
    /// A size near Kafka's default limit. A change of this size always begins a batch, so that the events before it can
    /// be committed first, and are not sent again each time Kafka rejects it.
    pub const LARGE: usize = 900_000;

    pub fn tombstone(&self) -> Self {
        Self { value: 0..0, ..self.clone() }
    }

    pub fn size(&self) -> usize {
        self.key.len() + self.value.len()
    }
}

impl Records {
    /// Moves the bytes from `byte` on and the records from `record` on into a new `Records`. The events that move must
    /// not have been counted yet.
    pub fn split_off(&mut self, byte: usize, record: usize) -> Self {
        let mut index = self.index.split_off(record);
        for range in index.iter_mut().flat_map(|record| [&mut record.key, &mut record.value]) {
            *range = range.start.saturating_sub(byte)..range.end.saturating_sub(byte);
        }
        Self { bytes: self.bytes.split_off(byte), index, ..Self::default() }
    }

    pub fn begin_with_large(&self) -> bool {
        self.index.first().is_some_and(|record| record.size() >= Record::LARGE)
    }
}
