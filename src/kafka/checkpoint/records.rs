//! The records of the checkpoint topic: how each is written, and what they add up to.

use std::collections::{BTreeMap, BTreeSet};

use rdkafka::Message;
use rdkafka::message::{Header, OwnedHeaders};

use super::claims::{CHECKED_TO_HEADER, CLAIM_HEADER, ClaimSearch};
use crate::code::Code;
use crate::config::KafkaSettings;
use crate::failure::{Failure, Result, Severity};
use crate::kafka::cluster::Claim;
use crate::kafka::wire::header;
use crate::state::{Checkpoint, CheckpointTable};

/// Marks a checkpoint that was written in a transaction, whose writer may have left another open.
pub const TRANSACTIONAL_HEADER: &str = "optail.transactional";
/// Marks a checkpoint that was written by a pool, which may still be running.
pub const POOL_HEADER: &str = "optail.pool";

/// A key with this prefix cannot collide with the stream's own key, as no stream's name has a slash in it.
const SHARD_PREFIX: &str = "/shard/";
pub const REQUEST_PREFIX: &str = "/snapshot/";

/// The value of a record whose key says everything. A record without a value would delete its key.
pub const NOTE_VALUE: &[u8] = b"{}";

/// Adds or removes the note in this record, if its key has the prefix. `parse` gets the rest of the key.
pub fn apply_note<T: Ord>(
    notes: &mut BTreeSet<T>,
    record: &impl Message,
    prefix: &str,
    parse: impl FnOnce(&str) -> Option<T>,
) {
    let note = record.key().and_then(|key| parse(str::from_utf8(key).ok()?.strip_prefix(prefix)?));
    match (note, record.payload()) {
        (Some(note), Some(_)) => drop(notes.insert(note)),
        (Some(note), None) => drop(notes.remove(&note)),
        (None, _) => {}
    }
}

pub fn checkpoint_key(settings: &KafkaSettings, checkpoint: &Checkpoint) -> String {
    match checkpoint.task.as_ref().filter(|task| !task.is_root()) {
        Some(task) => format!("{SHARD_PREFIX}{}", task.shard),
        None => settings.stream_name().to_owned(),
    }
}

pub fn checkpoint_headers(
    settings: &KafkaSettings,
    transactional: bool,
    claim: Option<&Claim>,
) -> OwnedHeaders {
    let checked_to = claim.map(|claim| claim.checked_to.to_string());
    let headers = [
        (TRANSACTIONAL_HEADER, transactional.then_some("true")),
        (POOL_HEADER, (transactional && settings.pool.is_some()).then_some("true")),
        (CLAIM_HEADER, claim.map(|claim| claim.token.as_str())),
        (CHECKED_TO_HEADER, checked_to.as_deref()),
    ];
    let add = |headers: OwnedHeaders, (key, value)| headers.insert(Header { key, value });
    headers.into_iter().filter(|(_, value)| value.is_some()).fold(OwnedHeaders::new(), add)
}

pub fn has_header(record: &impl Message, key: &str) -> bool {
    header(record, key).is_some()
}

pub fn checkpoint_in(settings: &KafkaSettings, record: &impl Message) -> Result<Option<Checkpoint>> {
    let decode = |bytes| Checkpoint::decode(bytes, &format!("topic {}", settings.checkpoint_topic));
    record.payload().map(decode).transpose()
}

#[derive(Default)]
pub struct TableBuilder {
    pub table: CheckpointTable,
    /// The offsets of the snapshot requests, by key.
    request_keys: BTreeMap<String, i64>,
    /// The error of each key whose latest record cannot be decoded.
    corrupt_records: BTreeMap<String, Failure>,
    claims: ClaimSearch,
}

impl TableBuilder {
    pub fn apply(&mut self, settings: &KafkaSettings, record: &impl Message) {
        self.claims.apply(record);
        // A late checkpoint is better than none, as when compaction has removed those before it.
        if self.claims.is_late(record) && self.table.root.is_some() {
            return;
        }
        let key = String::from_utf8_lossy(record.key().unwrap_or_default());
        if key.starts_with(REQUEST_PREFIX) {
            return self.apply_request(key.into_owned(), record);
        }
        let shard = key.strip_prefix(SHARD_PREFIX);
        if shard.is_none() && key != settings.stream_name() {
            return;
        }
        self.corrupt_records.remove(&*key);
        match (checkpoint_in(settings, record), shard) {
            (Err(failure), _) => drop(self.corrupt_records.insert(key.to_string(), failure)),
            (Ok(checkpoint), None) => {
                // The stream is no longer split, so corrupt checkpoints of an earlier epoch's tasks do not matter.
                if checkpoint.as_ref().is_none_or(|root| root.task.is_none()) {
                    self.corrupt_records.clear();
                }
                self.table.root = checkpoint;
            }
            (Ok(Some(checkpoint)), Some(shard)) => {
                drop(self.table.shards.insert(shard.to_owned(), checkpoint))
            }
            (Ok(None), Some(shard)) => drop(self.table.shards.remove(shard)),
        }
    }

    fn apply_request(&mut self, key: String, record: &impl Message) {
        if let Some(offset) = self.request_keys.remove(&key) {
            self.table.requests.remove(&offset);
        }
        if let Some(request) = record.payload().and_then(|bytes| serde_json::from_slice(bytes).ok()) {
            self.request_keys.insert(key, record.offset());
            self.table.requests.insert(record.offset(), request);
        }
    }

    /// The keys of the snapshot requests that every task has served. The list is empty while a checkpoint is missing or
    /// corrupt, as that checkpoint's task may still need the requests.
    pub fn served_requests(&self) -> Vec<String> {
        let Ok(table) = self.table() else { return Vec::new() };
        let served = self.request_keys.iter().filter(|&(_, &offset)| table.has_served(offset));
        served.map(|(key, _)| key.clone()).collect()
    }

    pub fn table(&self) -> Result<&CheckpointTable> {
        let missing = |shard| {
            Failure::new(
                Code::CheckpointCorrupt,
                Severity::Corrupt,
                format!("the checkpoint topic has lost the checkpoint of shard {shard:?}"),
                "drain the pool, and replace its checkpoints with `optail checkpoint set POSITION`",
            )
        };
        let fault =
            self.corrupt_records.values().next().cloned().or_else(|| self.table.missing_task().map(missing));
        fault.map_or(Ok(&self.table), Err)
    }
}
