use std::ops::Range;
use std::sync::Arc;

use crate::event::{EventId, TransactionPlace};
use crate::route::{Contested, Placement};
use crate::telemetry::EventCounts;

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
    pub counts: EventCounts,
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
    pub extras: Option<Arc<Extras>>,
}

/// What only the records of an outbox, of a transaction or of a heartbeat have.
#[derive(Debug, Default)]
pub struct Extras {
    /// In place of the text of the event's id.
    pub id: Option<String>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
    pub timestamp: Option<i64>,
    pub has_no_key: bool,
    /// Its value is empty, and yet it is no tombstone.
    pub has_empty_value: bool,
}

impl Extras {
    /// A row, a bare document and a message of an outbox have no other place for it.
    pub fn of_transaction(TransactionPlace { id, total_order, collection_order }: &TransactionPlace) -> Self {
        let headers = [
            ("optail.transaction.id", id.to_string()),
            ("optail.transaction.total_order", total_order.to_string()),
            ("optail.transaction.data_collection_order", collection_order.to_string()),
        ];
        let headers = headers.map(|(key, value)| (key.to_owned(), Some(value.into_bytes())));
        Self { headers: headers.into(), ..Self::default() }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum TopicUse {
    /// Its keys are those of a collection's documents.
    Documents,
    /// A document has named it. The stream creates no more than this many such topics.
    Outbox {
        limit: usize,
    },
    Other,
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
    pub topic_use: TopicUse,
}

impl Destination {
    /// For a topic that mirrors no collection.
    pub fn other(stream: &str, topic: String) -> Self {
        Self {
            topic,
            contested: None,
            stream: stream.to_owned(),
            namespace: String::new(),
            gets_partial_updates: false,
            key_schema_bytes: 0,
            topic_use: TopicUse::Other,
        }
    }

    /// Equal for two destinations only if they are meant to share a topic.
    pub fn unique_name(&self) -> &str {
        self.contested.as_ref().map_or(&self.topic, |contested| &contested.alternative)
    }
}

impl Record {
    /// A size near Kafka's default limit. A change of this size always begins a batch, so that the events before it can
    /// be committed first, and are not sent again each time Kafka rejects it.
    pub const LARGE: usize = 900_000;

    /// It follows this record, and so is no event of a transaction itself.
    pub fn tombstone(&self) -> Self {
        Self { value: 0..0, extras: None, ..self.clone() }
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

    /// Returns where the bytes have gone.
    pub fn append(&mut self, bytes: &[u8]) -> Range<usize> {
        self.bytes.extend_from_slice(bytes);
        self.bytes.len() - bytes.len()..self.bytes.len()
    }

    pub fn begin_with_large(&self) -> bool {
        self.index.first().is_some_and(|record| record.size() >= Record::LARGE)
    }
}
