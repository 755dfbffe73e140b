//! The application's writes, each logged in the form that a server gives it. One that a shard cannot take is left out.

use std::time::Duration;

use bson::doc;
use fastrand::Rng;
use tokio::time::Instant;

use super::collection::{CollectionModel, KEYS, LATEST, Version};
use super::model::{ExpectedChange, MongoModel, PreparedPart};
use super::replica_set::EntryKind;
use crate::event::Timestamp;

struct Write {
    before: Option<Version>,
    after: Option<Version>,
    is_replacement: bool,
}

pub struct Writer<'a> {
    pub mongo: &'a mut MongoModel,
    pub rng: &'a mut Rng,
    pub collection: usize,
    pub changes_shard_keys: bool,
}

impl Writer<'_> {
    pub fn write_any(mut self) -> Option<()> {
        match self.rng.u8(..20) {
            0..2 => self.transaction(),
            2..6 if self.model().is_sharded() => self.cross_shard_transaction(),
            6 => {
                let set = self
                    .rng
                    .choice(self.mongo.shards.clone())
                    .filter(|&set| self.mongo.sets[set].is_writable())?;
                let unwatched = doc! { "op": "i", "ns": "other.things", "o": { "_id": 0 } };
                self.mongo.sets[set].append(EntryKind::Unwatched, unwatched);
                Some(())
            }
            _ => self.any_write().and_then(|write| self.commit(&[write])),
        }
    }

    pub fn insert(mut self) -> Option<()> {
        let write = self.new_document();
        self.commit(&[write])
    }

    fn model(&self) -> &CollectionModel {
        &self.mongo.collections[self.collection]
    }

    fn new_document(&mut self) -> Write {
        let serial = self.mongo.next_serial();
        let id = self.mongo.collections[self.collection].ids_to_bring_back.pop().unwrap_or(serial);
        Write {
            before: None,
            after: Some(Version { id, key: self.rng.i32(0..KEYS), serial }),
            is_replacement: false,
        }
    }

    fn unlocked_document(&mut self) -> Option<Version> {
        let is_unlocked =
            |version: &Version| self.mongo.prepared.iter().all(|part| part.document != version.id);
        let unlocked = Vec::from_iter(self.model().documents_at(LATEST).filter(is_unlocked));
        self.rng.choice(unlocked)
    }

    /// It leaves the document on its shard.
    fn any_write(&mut self) -> Option<Write> {
        let kind = self.rng.u8(..10);
        let least_kind = if self.model().ids_to_bring_back.is_empty() { 2 } else { 8 };
        let Some(before) = self.unlocked_document().filter(|_| kind >= least_kind) else {
            return Some(self.new_document());
        };
        let mut after = Version { serial: self.mongo.next_serial(), ..before };
        let other_key = self.rng.i32(0..KEYS);
        if kind == 3
            && self.changes_shard_keys
            && self.model().owner(other_key) == self.model().owner(before.key)
        {
            after.key = other_key;
        }
        Some(Write { before: Some(before), after: (kind != 2).then_some(after), is_replacement: kind == 3 })
    }

    fn transaction(&mut self) -> Option<()> {
        let mut writes = vec![self.any_write()?];
        for _ in 0..self.rng.u8(1..6) {
            let write = self.any_write()?;
            if self.shard_of(&write) == self.shard_of(&writes[0])
                && writes.iter().all(|it| it.id() != write.id())
            {
                writes.push(write);
            }
        }
        self.commit(&writes)
    }

    /// Several writes are one transaction, which is logged in one entry or in one for each.
    fn commit(&mut self, writes: &[Write]) -> Option<()> {
        let set = Some(self.shard_of(&writes[0])).filter(|&set| self.mongo.sets[set].is_writable())?;
        let mut operations = Vec::from_iter(writes.iter().map(|write| self.operation(write)));
        let entry = if writes.len() == 1 {
            operations.remove(0)
        } else {
            let (number, mut previous) = (self.mongo.next_serial(), Timestamp::ZERO);
            for operation in operations.drain(..if self.rng.bool() { writes.len() - 1 } else { 0 }) {
                let part = in_session(number, previous, doc! { "applyOps": [operation], "partialTxn": true });
                previous = self.mongo.sets[set].append(EntryKind::Ordinary, part);
            }
            in_session(number, previous, doc! { "applyOps": operations })
        };
        let ts = self.mongo.sets[set].append(EntryKind::Ordinary, entry);
        writes.iter().for_each(|write| _ = self.apply(write, ts, Some((set, ts))));
        Some(())
    }

    /// Writes on two shards, or a change of shard key that moves a document from one to the other.
    pub fn cross_shard_transaction(&mut self) -> Option<()> {
        let writes = if self.changes_shard_keys && self.rng.bool() {
            let before = self.unlocked_document()?;
            let after = Version { key: self.rng.i32(0..KEYS), serial: self.mongo.next_serial(), ..before };
            [(Some(before), None), (None, Some(after))].map(|(before, after)| Write {
                before,
                after,
                is_replacement: false,
            })
        } else {
            [self.any_write()?, self.any_write()?]
        };
        let sets = writes.each_ref().map(|write| self.shard_of(write));
        if sets[0] == sets[1] || !sets.iter().all(|&set| self.mongo.sets[set].is_writable()) {
            return None;
        }
        let (number, commits) = (self.mongo.next_serial(), self.rng.u8(..8) > 0);
        let prepares = [0, 1].map(|part| {
            let prepare = in_session(
                number,
                Timestamp::ZERO,
                doc! { "applyOps": [self.operation(&writes[part])], "prepare": true },
            );
            (sets[part], self.mongo.sets[sets[part]].append(EntryKind::TransactionStep, prepare))
        });
        // Reads show the transaction from this time, which comes before both commit entries.
        let commit_time = prepares[0].1.max(prepares[1].1);
        for (write, (set, prepared)) in writes.iter().zip(prepares) {
            let decision = match commits {
                true => doc! { "commitTransaction": 1, "commitTimestamp": commit_time },
                false => doc! { "abortTransaction": 1 },
            };
            let part = PreparedPart {
                set,
                collection: self.collection,
                document: write.id(),
                change: commits.then(|| self.apply(write, commit_time, None)),
                decision: in_session(number, prepared, decision),
                prepares,
                due: Instant::now() + Duration::from_millis(self.rng.u64(..400)),
            };
            self.mongo.prepared.push(part);
        }
        Some(())
    }

    fn shard_of(&self, write: &Write) -> usize {
        self.model().owner(write.before.or(write.after).unwrap().key)
    }

    fn operation(&self, write: &Write) -> bson::Document {
        let model = self.model();
        let key = model.document_key(write.before.or(write.after).unwrap());
        let mut operation = match (write.before, write.after) {
            (_, None) => doc! { "op": "d", "o": key },
            (None, Some(after)) => doc! { "op": "i", "o": after.document(), "o2": key },
            (_, Some(after)) if write.is_replacement => doc! { "op": "u", "o": after.document(), "o2": key },
            (_, Some(after)) => {
                doc! { "op": "u", "o": { "$v": 2, "diff": { "u": { "n": after.serial } } }, "o2": key }
            }
        };
        operation.extend(doc! { "ns": model.name(), "ui": model.uuid });
        operation
    }

    /// Returns the place of the change among those of its document.
    fn apply(&mut self, write: &Write, visible_from: Timestamp, commit: Option<(usize, Timestamp)>) -> usize {
        let operation = match (write.before, write.after) {
            (_, None) => "delete",
            (None, _) => "insert",
            _ if write.is_replacement => "replace",
            _ => "update",
        };
        let model = &mut self.mongo.collections[self.collection];
        model.documents.entry(write.id()).or_default().push((visible_from, write.after));
        let (collection, serial) = (model.name().unwrap().to_owned(), write.after.map(|after| after.serial));
        let changes = self.mongo.changes.entry(write.id()).or_default();
        changes.push(ExpectedChange { operation, collection, serial, commit });
        changes.len() - 1
    }
}

impl Write {
    fn id(&self) -> i32 {
        self.before.or(self.after).unwrap().id
    }
}

fn in_session(number: i32, previous: Timestamp, command: bson::Document) -> bson::Document {
    doc! {
        "op": "c", "ns": "admin.$cmd", "o": command,
        "lsid": { "id": number }, "txnNumber": 1_i64, "prevOpTime": { "ts": previous },
    }
}
