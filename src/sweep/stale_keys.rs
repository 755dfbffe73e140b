//! Keys on their way from the reading of a topic to their lookup.

use std::collections::VecDeque;
use std::sync::Arc;

use super::tail::TopicTail;
use crate::event::Timestamp;
use crate::format::RecordSchemas;
use crate::raw::DocumentBuf;
use crate::state::Id;

/// Some keys of one collection.
pub struct StaleKeys {
    pub collection: String,
    /// How many partitions its topic has.
    pub partitions: i32,
    pub schemas: Arc<RecordSchemas>,
    pub keys: VecDeque<StaleKey>,
    /// Whether a document that is found in its place is published all the same, as for a repair.
    pub publishes_documents: bool,
    /// No lookup may be as of an earlier time. An earlier session may have published changes up to this one.
    pub earliest: Timestamp,
    /// Set if others may write to the topic too.
    pub tail: Option<TopicTail>,
}

pub struct StaleKey {
    /// Exactly as the topic has it.
    pub record_key: Vec<u8>,
    /// `None` if no document can have this key, so that there is nothing to look up.
    pub id: Option<Id>,
    /// For a delete event. `None` where it is `_id` alone, with the type that the record key reads back as.
    pub document_key: Option<DocumentBuf>,
    /// Those in which it is live.
    pub partitions: Vec<i32>,
    /// Another writer's record has the same key, which a tombstone would delete too.
    pub is_shared: bool,
}

impl StaleKey {
    /// A key that is deleted nowhere, and only looked up for its document.
    pub fn to_publish(record_key: Vec<u8>, id: Option<Id>) -> Self {
        Self { record_key, id, document_key: None, partitions: Vec::new(), is_shared: false }
    }

    /// Roughly the memory that it takes.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + 3 * self.record_key.len() + size_of_val(&self.partitions[..])
    }
}

impl StaleKeys {
    pub fn bytes(&self) -> usize {
        self.keys.iter().map(StaleKey::bytes).sum()
    }
}
