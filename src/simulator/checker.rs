//! Reads the output as a consumer does, and holds it to the promises of docs/guarantees.md.

use std::collections::BTreeMap;

use serde_json::Value as Json;
use tokio::time::Instant;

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
        }
    }

    pub fn take(&mut self, published: &Published) -> Result<(), String> {
        let event: Json = serde_json::from_slice(&published.json)
            .map_err(|error| format!("an event is not JSON: {error}"))?;
        self.take_event(&event, published).map_err(|broken| format!("{broken}; the event is {event}"))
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

    pub fn check_complete(&self, requests: &[ConfirmedRequest]) -> Result<(), String> {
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

    fn take_event(&mut self, event: &Json, published: &Published) -> Result<(), String> {
        let text = |value: &Json| value.as_str().unwrap_or_default().to_owned();
        let number = |value: &Json| value.as_i64().map(|number| number as i32);
        let id = EventId::parse(&text(&event["_id"])).ok_or("it has no _id")?;
        let (operation, collection) = (
            text(&event["operationType"]),
            format!("{}.{}", text(&event["ns"]["db"]), text(&event["ns"]["coll"])),
        );
        if self.scenario.mode != Mode::PoolShards {
            let highest = self.highest_ids.entry(published.topic.clone()).or_default();
            let is_repeat =
                |highest: EventId| if id.is_of_snapshot() { id.ts < highest.ts } else { id <= highest };
            match highest.is_some_and(is_repeat) {
                true if self.scenario.may_repeat() => return Ok(()),
                true => return Err("its _id does not ascend".to_owned()),
                false => *highest = Some(id).max(*highest),
            }
        }
        let Some(document) = number(&event["documentKey"]["_id"]) else {
            self.collection_changes.push((operation, collection));
            return Ok(());
        };
        let changes = self.mongo.changes.get(&document).map_or(&[][..], Vec::as_slice);
        let (delivered, whole) =
            (self.documents.entry(document).or_default(), number(&event["fullDocument"]["n"]));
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
