//! Reads the output as a consumer does, and holds it to the promises of docs/guarantees.md.

use std::collections::BTreeMap;

use serde_json::Value as Json;
use tokio::time::Instant;

use super::kafka::KafkaModel;
use super::mirror::Mirrors;
use super::mongo::{ExpectedChange, LATEST, MongoModel, Version};
use super::scenario::{Mode, Scenario};
use super::world::Published;
use crate::event::{EventId, Timestamp};

/// A request for a snapshot that a daemon has confirmed.
pub struct ConfirmedRequest {
    pub collection: usize,
    /// How many names the collection had had by then. A later rename or drop releases the stream from the request.
    pub names: usize,
    pub made_at: Instant,
}

pub struct Checker<'a> {
    scenario: &'a Scenario,
    mongo: &'a MongoModel,
    /// The serial of each document that is older than the stream.
    initial: BTreeMap<i32, i32>,
    documents: BTreeMap<i32, Delivered>,
    collection_changes: Vec<(String, String)>,
    /// By topic.
    highest_ids: BTreeMap<String, Option<EventId>>,
    mirrors: Mirrors,
}

/// What a consumer has had of one document.
#[derive(Default)]
struct Delivered {
    changes: usize,
    /// The collection of the last event that held all of it, and when that became visible.
    last_whole: Option<(String, Instant)>,
}

impl<'a> Checker<'a> {
    pub fn new(scenario: &'a Scenario, mongo: &'a MongoModel, initial: BTreeMap<i32, i32>) -> Self {
        Self {
            scenario,
            mongo,
            initial,
            documents: BTreeMap::new(),
            collection_changes: Vec::new(),
            highest_ids: BTreeMap::new(),
            mirrors: Mirrors::default(),
        }
    }

    pub fn take(&mut self, published: &Published) -> Result<(), String> {
        let is_tombstone = published.json.is_empty();
        let event = if is_tombstone { Ok(Json::Null) } else { serde_json::from_slice(&published.json) };
        let event = event.map_err(|error| format!("an event is not JSON: {error}"))?;
        let in_event = || EventId::parse(event["_id"].as_str()?);
        let id = published
            .record
            .as_ref()
            .map(|record| record.id)
            .or_else(in_event)
            .ok_or("an event has no _id")?;
        let mut check = || {
            if !self.is_repeat(id, is_tombstone, &published.topic)? {
                self.mirrors.take(published);
                if !is_tombstone && !self.scenario.goes_on_after_gap() {
                    return self.take_event(id, &event, published);
                }
            }
            Ok(())
        };
        check().map_err(|broken: String| format!("{broken}; the event is {event}"))
    }

    /// By the rules that consumers are given.
    fn is_repeat(&mut self, id: EventId, is_tombstone: bool, topic: &str) -> Result<bool, String> {
        let highest = self.highest_ids.entry(topic.to_owned()).or_default();
        let is_repeat = |highest: EventId| match id {
            _ if is_tombstone => id < highest,
            _ if id.is_of_snapshot() => id.ts < highest.ts,
            _ => id <= highest,
        };
        match self.scenario.mode != Mode::PoolShards && highest.is_some_and(is_repeat) {
            true if self.scenario.may_repeat() => Ok(true),
            true => Err("its _id does not ascend".to_owned()),
            false => {
                *highest = Some(id).max(*highest);
                Ok(false)
            }
        }
    }

    /// For a stream that has stopped: its checkpoint must not have passed a change that was not delivered.
    pub fn check_delivered_through(&self, checkpoint: Timestamp) -> Result<(), String> {
        for (id, changes) in &self.mongo.changes {
            let next = changes.get(self.documents.get(id).map_or(0, |delivered| delivered.changes));
            if let Some(missing) = next.filter(|next| next.commit.is_some_and(|(_, ts)| ts <= checkpoint)) {
                return Err(format!("skipped: document {id} never got {missing:?}"));
            }
        }
        Ok(())
    }

    pub fn check_complete(&self, requests: &[ConfirmedRequest], kafka: &KafkaModel) -> Result<(), String> {
        if self.scenario.is_compacted {
            self.mirrors.check(self.mongo, kafka)?;
        }
        if self.scenario.goes_on_after_gap() {
            return Ok(());
        }
        self.check_delivered_through(LATEST)?;
        let mut expected = Vec::new();
        for &(operation, ref name) in &self.mongo.collection_changes {
            // In Kafka, the topics of both names get a rename.
            let records = if operation == "rename" && self.scenario.mode != Mode::Stdout { 2 } else { 1 };
            expected.extend(std::iter::repeat_n((operation.to_owned(), name.clone()), records));
        }
        let mut delivered = self.collection_changes.clone();
        expected.sort();
        delivered.sort();
        if delivered != expected {
            return Err(format!("the renames and drops are {delivered:?}, and not {expected:?}"));
        }
        for (place, collection) in self.mongo.collections.iter().enumerate() {
            let Some(name) = collection.name() else { continue };
            let requests =
                requests.iter().filter(|it| it.collection == place && it.names == collection.names.len());
            let requested_at = requests.map(|request| request.made_at).max();
            if !self.scenario.starts_with_snapshot && requested_at.is_none() {
                continue;
            }
            for Version { id, .. } in collection.documents_at(LATEST) {
                let last = self.documents.get(&id).and_then(|delivered| delivered.last_whole.as_ref());
                if !last.is_some_and(|(last_name, at)| last_name == name && Some(*at) >= requested_at) {
                    return Err(format!(
                        "the snapshot of {name} lacks document {id}, whose last whole event is {last:?}"
                    ));
                }
            }
        }
        Ok(())
    }

    fn take_event(&mut self, id: EventId, event: &Json, published: &Published) -> Result<(), String> {
        let text = |value: &Json| value.as_str().unwrap_or_default().to_owned();
        let number = |value: &Json| value.as_i64().map(|number| number as i32);
        let (operation, collection) = (
            text(&event["operationType"]),
            format!("{}.{}", text(&event["ns"]["db"]), text(&event["ns"]["coll"])),
        );
        let Some(document) = number(&event["documentKey"]["_id"]) else {
            self.collection_changes.push((operation, collection));
            return Ok(());
        };
        let changes = self.mongo.changes.get(&document).map_or(&[][..], Vec::as_slice);
        let (delivered, whole) =
            (self.documents.entry(document).or_default(), number(&event["fullDocument"]["n"]));
        // The mirrors show whether a sweep's delete was right. In a split stream, its documents may be ahead of a task.
        if id.is_of_sweep() && (operation == "delete" || self.scenario.mode == Mode::PoolShards) {
            return Ok(());
        }
        if id.is_of_snapshot() {
            let current = changes[..delivered.changes]
                .last()
                .map_or(self.initial.get(&document).copied(), |last| last.serial);
            if whole != current {
                return Err(format!(
                    "inexact snapshot: at this place in the stream, the document's serial is {current:?}"
                ));
            }
        } else {
            let serial = number(&event["updateDescription"]["updatedFields"]["n"]).or(whole);
            let is_this = |it: &ExpectedChange| {
                (it.operation, &it.collection, it.serial) == (&*operation, &collection, serial)
            };
            let (earlier, later) = changes.split_at(delivered.changes);
            let expected = match later.first() {
                Some(next) if is_this(next) => next,
                _ if earlier.iter().any(is_this) => return Err("repeated".to_owned()),
                next => return Err(format!("skipped: the document's next change is {next:?}")),
            };
            if whole.is_some() && whole < serial {
                return Err("the document that was looked up is older than its change".to_owned());
            }
            // The delete and the insert of a move are one transaction, which is decided once either shard commits it.
            let parts = later.iter().take(if operation == "delete" { 2 } else { 1 });
            let mut commits = parts.filter_map(|part| self.mongo.entry_of(part)?.committed_at);
            if !commits.any(|at| at <= published.visible_at) {
                return Err("it was published before a majority had it".to_owned());
            }
            let readable_at = self.mongo.entry_of(expected).and_then(|entry| entry.readable_at);
            let delay = readable_at.map(|at| published.visible_at - at).unwrap_or_default();
            if self.scenario.delay_bound().is_some_and(|bound| delay > bound) {
                return Err(format!("late: it took {delay:?} after its commit"));
            }
            delivered.changes += 1;
        }
        if matches!(&*operation, "insert" | "replace") {
            delivered.last_whole = Some((collection, published.visible_at));
        }
        Ok(())
    }
}
