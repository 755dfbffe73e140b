//! Record keys. Their bytes pick the partition, so they never depend on a setting such as `--json`.

use super::change_event::document_key;
use super::{Json, JsonMode};
use crate::event::{DocumentKey, Event};
use crate::raw::{Malformed, Value};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum RecordKey {
    /// The document's _id
    Id,
    /// Its shard key and _id, for where _id is not unique across shards
    DocumentKey,
}

/// `{"_id":...}` or the whole key for a document, and `{"ns":"db.coll"}` for a change to a collection or database.
pub fn write(out: &mut Vec<u8>, event: &Event<'_>, kind: RecordKey) -> Result<(), Malformed> {
    let mut json = Json::new(out, JsonMode::Relaxed);
    match event.change.key() {
        Some(key) if kind == RecordKey::DocumentKey => document_key(&mut json, key),
        Some(key) => document_key(&mut json, key.id().map_or(key, DocumentKey::Id)),
        None => {
            json.raw(r#"{"ns":"#);
            json.text(event.namespace.full_name().as_bytes());
            json.raw("}");
            Ok(())
        }
    }
}

/// The key that a document would have if `value` were its `_id`.
pub fn write_as_id(out: &mut Vec<u8>, value: Value<'_>) -> Result<(), Malformed> {
    document_key(&mut Json::new(out, JsonMode::Relaxed), DocumentKey::Id(value))
}

/// The key of an event, for a message.
pub fn shown(event: &Event<'_>) -> String {
    let mut key = Vec::new();
    // Part of a key still helps to find the document.
    write(&mut key, event, RecordKey::Id).ok();
    abridged(&key)
}

/// A key cut to a length that suits a log line.
pub fn abridged(key: &[u8]) -> String {
    const MAX_CHARACTERS: usize = 200;
    let key = String::from_utf8_lossy(key);
    match key.char_indices().nth(MAX_CHARACTERS) {
        Some((cut, _)) => format!("{}...", &key[..cut]),
        None => key.into_owned(),
    }
}
