use std::ops::Range;
use std::sync::Arc;

use crate::event::EventId;
use crate::route::Placement;

/// Formatted events, end to end in one buffer.
#[derive(Debug, Default)]
pub struct Records {
    /// For stdout, whole lines. For Kafka, the keys and values that `index` points into.
    pub bytes: Vec<u8>,
    /// Empty for stdout.
    pub index: Vec<Record>,
    pub events: u64,
    /// How many of the events come from a snapshot.
    pub copies: u64,
}

#[derive(Debug, Clone)]
pub struct Record {
    pub id: EventId,
    pub operation: &'static str,
    pub destination: Arc<Destination>,
    pub placement: Placement,
    pub key: Range<usize>,
    /// Empty for a tombstone.
    pub value: Range<usize>,
}

#[derive(Debug, Clone)]
pub struct Destination {
    pub topic: String,
    pub namespace: String,
    /// Updates may come without their document, which a compacted topic cannot serve.
    pub gets_bare_diffs: bool,
    /// How much of each key is a schema, and of no use in a message.
    pub key_schema_bytes: usize,
}

impl Record {
    /// Near Kafka's default limit. A change of this size always begins a batch, so that what came before it can
    /// be committed first and is not sent again each time it is refused.
    pub const LARGE: usize = 900_000;

    pub fn tombstone(&self) -> Self {
        Self { value: 0..0, ..self.clone() }
    }

    pub fn size(&self) -> usize {
        self.key.len() + self.value.len()
    }
}

impl Records {
    pub fn begin_with_large(&self) -> bool {
        self.index.first().is_some_and(|record| record.size() >= Record::LARGE)
    }
}
