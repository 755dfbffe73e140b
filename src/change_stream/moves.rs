//! Orders the events of a transaction that moves a document between shards, so that a consumer does not see the delete
//! after the insert.
//!
//! [`order::moves`](crate::order::moves) does the same for the oplog, where each write's shard is known. An event does
//! not name its shard, but it has the shard key. So the writes to one `_id` are sorted into stays: each begins with an
//! insert or with the document as it was, follows it through changes of its key, and may end with a delete. The stays
//! must be published one after another, and the writes of an earlier stay are hoisted before a later stay's insert.

use std::collections::{HashMap, VecDeque};

use bytes::Bytes;
use xxhash_rust::xxh3::Xxh3;

use super::decode::ServerEvent;
use crate::event::{Change, Timestamp, document_hash};
use crate::order::Effect;
use crate::raw::{Document, Value};

/// Even a write whose key is `_id` alone can be part of a move, because a key leaves out a field that the document lacks.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TransactionWrite {
    /// A hash of the transaction, the namespace and the `_id`.
    pub document: u64,
    pub time: Timestamp,
    pub index: u32,
    pub effect: Effect,
    /// Hashes of the document's key before and after the write.
    pub key: u64,
    pub key_after: u64,
}

impl TransactionWrite {
    pub fn of(event: &ServerEvent<'_>, time: Timestamp, index: u32) -> Option<Self> {
        let (transaction, key) = (event.transaction()?, event.key?);
        let change = event.write().ok()?;
        let mut document = Xxh3::with_seed(document_hash(event.namespace().ok()?, key.get("_id").ok()??));
        document.update(transaction.session.bytes());
        document.update(&transaction.number.to_le_bytes());
        let effect = match change {
            Change::Insert { .. } => Effect::Insert,
            Change::Delete { .. } => Effect::Delete,
            _ => Effect::Change,
        };
        Some(Self {
            document: document.digest(),
            time,
            index,
            effect,
            key: hash_of_key(key, |_, value| Some(value)),
            key_after: hash_of_key(key, |path, value| value_after(&change, path, value)),
        })
    }
}

fn hash_of_key<'a>(key: Document<'a>, value_of: impl Fn(&[u8], Value<'a>) -> Option<Value<'a>>) -> u64 {
    let mut hash = Xxh3::new();
    for (path, value) in key.fields().flatten().filter_map(|(path, it)| Some((path, value_of(path, it)?))) {
        [path, &[value.kind() as u8], value.bytes()].into_iter().for_each(|part| hash.update(part));
    }
    hash.digest()
}

/// What a field of the key holds after the change. A document stays on its shard if the new key belongs there too.
fn value_after<'a>(change: &Change<'a>, path: &[u8], before: Value<'a>) -> Option<Value<'a>> {
    let rest_of = |changed: &[u8]| path.strip_prefix(changed).filter(|rest| matches!(rest, [] | [b'.', ..]));
    match change {
        Change::Replace { document, .. } => document.at(path),
        Change::Update { description, .. } if description.removed().any(|it| rest_of(it).is_some()) => None,
        Change::Update { description, .. } => {
            match description.updated().find_map(|(changed, value)| Some((rest_of(changed)?, value))) {
                Some(([_dot, rest @ ..], value)) => value.as_document()?.at(rest),
                Some(([], value)) => Some(value),
                None => Some(before),
            }
        }
        _ => Some(before),
    }
}

/// Where an event is published.
#[derive(Debug, PartialEq, Eq)]
pub enum Fate {
    /// At its own place, after these later events.
    After(Vec<Bytes>),
    /// Before an earlier insert.
    Hoisted,
}

/// The writes in a span of the stream.
#[derive(Default)]
pub struct TransactionWrites {
    /// In stream order. A write has its event if it follows an insert, and so may be hoisted.
    by_document: HashMap<u64, Vec<(TransactionWrite, Option<Bytes>)>>,
    in_order: VecDeque<(Timestamp, u64)>,
    /// The times of the first and the last write of each document that has a delete after an insert.
    moves: HashMap<u64, (Timestamp, Timestamp)>,
}

impl TransactionWrites {
    pub fn len(&self) -> usize {
        self.in_order.len()
    }

    /// The writes must come in stream order. One that is known already may come again.
    pub fn push(&mut self, write: TransactionWrite, event: &[u8]) {
        let writes = self.by_document.entry(write.document).or_insert_with(|| Vec::with_capacity(1));
        if writes
            .iter()
            .rev()
            .take_while(|(known, _)| known.time >= write.time)
            .any(|(known, _)| *known == write)
        {
            return;
        }
        let follows_insert = writes.iter().any(|(earlier, _)| earlier.effect == Effect::Insert);
        // A slice of the reply would keep all of the reply in memory.
        writes.push((write, follows_insert.then(|| Bytes::copy_from_slice(event))));
        if follows_insert && write.effect == Effect::Delete {
            self.moves.insert(write.document, (writes[0].0.time, write.time));
        }
        self.in_order.push_back((write.time, write.document));
    }

    /// Forgets each document whose writes all lie before `time`.
    pub fn forget_before(&mut self, time: Timestamp) {
        while let Some((_, document)) = self.in_order.pop_front_if(|(written, _)| *written < time) {
            if self
                .by_document
                .get(&document)
                .and_then(|it| it.last())
                .is_some_and(|(last, _)| last.time < time)
            {
                self.by_document.remove(&document);
                self.moves.remove(&document);
            }
        }
    }

    /// When the first move began that may be published in part once the stream has passed `time`.
    pub fn oldest_unfinished_move(&self, time: Timestamp) -> Option<Timestamp> {
        self.moves.values().filter(|&&(_, last)| last > time).map(|&(first, _)| first).min()
    }

    pub fn has_any_move(&self) -> bool {
        !self.moves.is_empty()
    }

    pub fn fate(&self, write: TransactionWrite) -> Fate {
        let writes = self.moves.get(&write.document).and(self.by_document.get(&write.document));
        let writes = writes.map_or(&[][..], Vec::as_slice);
        let Some(own) = writes.iter().position(|(known, _)| *known == write) else {
            return Fate::After(Vec::new());
        };
        let stays = stays(writes.iter().map(|(write, _)| write));
        let mut is_hoisted = vec![false; writes.len()];
        for place in 0..own + 1 {
            let earlier_stays = &stays[..stays.iter().position(|stay| stay[0] == place).unwrap_or(0)];
            let is_due = |&&later: &&usize| later > place && !is_hoisted[later];
            let due = Vec::from_iter(earlier_stays.iter().flatten().filter(is_due).copied());
            match place == own {
                true if is_hoisted[own] => break,
                true => return Fate::After(due.iter().filter_map(|&it| writes[it].1.clone()).collect()),
                false => due.into_iter().for_each(|later| is_hoisted[later] = true),
            }
        }
        Fate::Hoisted
    }
}

/// The places of each stay's writes. The stay that the transaction found comes first, and the one that it left last.
fn stays<'a>(writes: impl Iterator<Item = &'a TransactionWrite>) -> Vec<Vec<usize>> {
    struct Stay {
        places: Vec<usize>,
        begins_with_insert: bool,
        /// `None` after its delete.
        key: Option<u64>,
    }
    let mut stays = Vec::<Stay>::new();
    for (place, write) in writes.enumerate() {
        let begins_with_insert = write.effect == Effect::Insert;
        let key = (write.effect != Effect::Delete).then_some(write.key_after);
        match stays.iter_mut().rev().find(|stay| !begins_with_insert && stay.key == Some(write.key)) {
            Some(stay) => {
                stay.places.push(place);
                stay.key = key;
            }
            None => stays.push(Stay { places: vec![place], begins_with_insert, key }),
        }
    }
    stays.sort_by_key(|stay| (stay.key.is_some(), stay.begins_with_insert));
    stays.into_iter().map(|stay| stay.places).collect()
}
