//! The sweeps and repairs that a stream owes its topics.
//!
//! Invariant: a sweep leaves this state only with the checkpoint that follows its last delete. It stores no keys: after
//! a crash it reads its topic again, where the keys that it has deleted are no longer live.
//!
//! A sweep looks each key up before it deletes it, so it is always correct to sweep more than is needed.

use std::collections::{BTreeSet, VecDeque};

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};

use super::snapshot::{CollectionSelector, Rename, json_bytes, union};
use crate::event::{EventId, Timestamp};

/// Beyond either of these, the older sweeps are merged into a wider one.
const MAX_SWEEPS: usize = 128;
const MAX_SWEEP_BYTES: usize = 128 << 10;
/// No repair is added while those that are owed take this much of the checkpoint.
const MAX_REPAIR_BYTES: usize = 64 << 10;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sweeps {
    owed: Vec<Sweep>,
    repairs: VecDeque<Repair>,
    /// The collections with documents that have been deleted in their old place, and that have yet to be published
    /// again in their new one. Only the session that deleted them knows which they are.
    pub moving: BTreeSet<String>,
    /// The last number that has been given out.
    numbered: u32,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sweep {
    pub number: u32,
    pub selector: CollectionSelector,
    pub cause: SweepCause,
    /// Every document that should be in the topic has a record that follows the changes of this time.
    pub since: Timestamp,
    /// The last topic that it has finished. It takes them in order of name.
    pub after: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SweepCause {
    Drop,
    /// The collection was renamed to another name.
    Rename,
    Snapshot,
    /// A filter has changed. A record of the old one can have any time, so every key is looked up.
    Reshape,
}

impl Sweep {
    /// The least id of a record that shows that its document should be in the topic.
    pub fn fresh_from(&self) -> EventId {
        let never = Timestamp::new(u32::MAX, u32::MAX);
        EventId::of_snapshot(if self.cause == SweepCause::Reshape { never } else { self.since }, 0, 0)
    }
}

/// Keys of one collection that are to be looked up, and then published or deleted as MongoDB has them.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Repair {
    #[serde(default)]
    pub number: u32,
    pub collection: String,
    pub keys: Vec<RepairKey>,
    /// The time of the first change that calls for it. Zero if it was requested.
    #[serde(default)]
    pub since: Timestamp,
    /// In a shared topic, the offset of each partition up to which `verify` has read it.
    #[serde(rename = "readTo", default, skip_serializing_if = "Option::is_none")]
    pub read_to: Option<Vec<i64>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RepairKey {
    pub key: RecordKeyBytes,
    /// Where the key may have to be deleted. `None` for wherever the stream would have put it.
    pub partitions: Option<Vec<i32>>,
    /// Another writer's record has the same key, which a tombstone would delete too.
    #[serde(rename = "shared", default, skip_serializing_if = "std::ops::Not::not")]
    pub is_shared: bool,
}

/// It is stored as base64, because the key of another producer's record need not be text.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RecordKeyBytes(pub Vec<u8>);

impl Sweeps {
    pub fn is_unused(&self) -> bool {
        *self == Self::default()
    }

    pub fn is_busy(&self) -> bool {
        !self.owed.is_empty() || !self.repairs.is_empty() || !self.moving.is_empty()
    }

    /// Where shard keys keep changing there is always some repair, so whoever waits must leave out the later ones.
    pub fn is_busy_as_of(&self, time: Timestamp) -> bool {
        !self.owed.is_empty() || self.repairs.iter().any(|it| it.since <= time) || !self.moving.is_empty()
    }

    pub fn owed(&self) -> &[Sweep] {
        &self.owed
    }

    pub fn repairs(&self) -> &VecDeque<Repair> {
        &self.repairs
    }

    /// The collections that a sweep or a repair may yet publish something for, by name or by pattern.
    pub fn namespaces(&self) -> Vec<String> {
        self.namespaces_but(|_| false)
    }

    /// See [`is_busy_as_of`](Self::is_busy_as_of).
    pub fn namespaces_as_of(&self, time: Timestamp) -> Vec<String> {
        self.namespaces_but(|repair| repair.since > time)
    }

    fn namespaces_but(&self, is_left_out: impl Fn(&Repair) -> bool) -> Vec<String> {
        let swept = self.owed.iter().flat_map(|sweep| sweep.selector.patterns());
        let others =
            self.repairs.iter().filter(|it| !is_left_out(it)).map(|it| &it.collection).chain(&self.moving);
        BTreeSet::from_iter(swept.chain(others.map(String::as_str))).into_iter().map(str::to_owned).collect()
    }

    /// A sweep that is owed already is never changed, since it may have read its topic by now.
    pub fn owe(&mut self, selector: CollectionSelector, cause: SweepCause, since: Timestamp) {
        let number = self.next_number();
        self.owed.push(Sweep { number, selector, cause, since, after: String::new() });
        let is_too_large = |owed: &Vec<Sweep>| owed.len() > MAX_SWEEPS || json_bytes(owed) > MAX_SWEEP_BYTES;
        if self.owed.len() > 1 && is_too_large(&self.owed) {
            self.merge_older();
        }
    }

    fn merge_older(&mut self) {
        let older = Vec::from_iter(self.owed.drain(..(self.owed.len() / 2).max(2)));
        // Each of these can stand for those after it, as it spares less.
        let cause = if older.iter().any(|sweep| sweep.cause == SweepCause::Reshape) {
            SweepCause::Reshape
        } else if older.iter().any(|sweep| sweep.cause != SweepCause::Drop) {
            SweepCause::Snapshot
        } else {
            SweepCause::Drop
        };
        let merged = Sweep {
            number: self.next_number(),
            cause,
            since: older.iter().map(|sweep| sweep.since).max().unwrap_or_default(),
            selector: union(&Vec::from_iter(older.into_iter().map(|sweep| sweep.selector))),
            after: String::new(),
        };
        self.owed.insert(0, merged);
    }

    pub fn has_room_for_repair(&self) -> bool {
        json_bytes(&self.repairs) < MAX_REPAIR_BYTES
    }

    pub fn add_repair(&mut self, repair: Repair) {
        let number = self.next_number();
        self.repairs.push_back(Repair { number, ..repair });
    }

    pub fn pass_topic(&mut self, numbers: &[u32], topic: &str) {
        for sweep in self.owed.iter_mut().filter(|sweep| numbers.contains(&sweep.number)) {
            sweep.after = sweep.after.as_str().max(topic).to_owned();
        }
    }

    /// Forgets the sweeps and repairs with these numbers.
    pub fn finish(&mut self, is_done: impl Fn(u32) -> bool) {
        self.owed.retain(|sweep| !is_done(sweep.number));
        self.repairs.retain(|repair| !is_done(repair.number));
    }

    pub fn numbers(&self) -> impl Iterator<Item = u32> {
        self.owed.iter().map(|sweep| sweep.number).chain(self.repairs.iter().map(|repair| repair.number))
    }

    /// Takes on the sweep or repair that another task owes under this number. Returns false if there is no room yet.
    ///
    /// The calls in one pass share `repair_bytes`, which starts as `None`. Measuring the queue anew for each of a backlog's
    /// hundreds of repairs would hold up the whole pool.
    pub fn take_on(&mut self, other: &Self, number: u32, repair_bytes: &mut Option<usize>) -> bool {
        if let Some(sweep) = other.owed.iter().find(|sweep| sweep.number == number) {
            self.owe(sweep.selector.clone(), sweep.cause, sweep.since);
        }
        if let Some(repair) = other.repairs.iter().find(|repair| repair.number == number) {
            let bytes = repair_bytes.get_or_insert_with(|| json_bytes(&self.repairs));
            if *bytes >= MAX_REPAIR_BYTES {
                return false;
            }
            self.add_repair(repair.clone());
            *bytes += json_bytes(&self.repairs.back()) + ",".len();
        }
        true
    }

    /// Takes on all that another task owes. Returns the collections whose repairs do not fit, and that therefore need a
    /// snapshot.
    pub fn merge(&mut self, other: &Self) -> BTreeSet<String> {
        let bytes = &mut None;
        let left_out = BTreeSet::from_iter(other.numbers().filter(|&it| !self.take_on(other, it, bytes)));
        let repairs = other.repairs.iter().filter(|repair| left_out.contains(&repair.number));
        repairs.map(|repair| repair.collection.clone()).collect()
    }

    pub fn next_number(&mut self) -> u32 {
        self.numbered = self.numbered.wrapping_add(1);
        self.numbered
    }
}

impl Sweep {
    /// The rename that every shard must have carried out before the collection's keys are looked up.
    pub fn rename(&self) -> Option<Rename> {
        let from = self.selector.name().filter(|_| self.cause == SweepCause::Rename)?;
        Some(Rename { from: from.to_owned(), at: self.since })
    }
}

impl Repair {
    /// The most that the keys of one repair should take, as [`RepairKey::stored_bytes`] counts them.
    pub const MAX_BYTES: usize = MAX_REPAIR_BYTES;

    pub fn new(collection: String) -> Self {
        Self { number: 0, collection, keys: Vec::new(), since: Timestamp::ZERO, read_to: None }
    }
}

impl RepairKey {
    pub fn stored_bytes(&self) -> usize {
        json_bytes(self)
    }
}

impl TryFrom<String> for RecordKeyBytes {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        BASE64.decode(text).map(Self)
    }
}

impl From<RecordKeyBytes> for String {
    fn from(key: RecordKeyBytes) -> Self {
        BASE64.encode(key.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_drops_fits_the_checkpoint_and_none_is_forgotten() {
        let (mut sweeps, name) = (Sweeps::default(), |number| format!("db{}.{number:0200}", number % 7));
        for number in 0..3000 {
            sweeps.owe(CollectionSelector::Named(name(number)), SweepCause::Drop, Timestamp::new(number, 1));
        }
        assert!(json_bytes(&sweeps) <= MAX_SWEEP_BYTES + 1000);
        for number in 0..3000 {
            let covers = |it: &Sweep| it.selector.includes(&name(number)) && it.since.seconds >= number;
            assert!(sweeps.owed().iter().any(covers), "{number}");
        }
    }

    #[test]
    fn a_merge_takes_repairs_until_there_is_no_room_and_names_the_rest() {
        let (mut sweeps, mut other) = (Sweeps::default(), Sweeps::default());
        (0..2000).for_each(|number| other.add_repair(Repair::new(format!("db.{number}"))));
        assert_eq!(sweeps.merge(&other).len() + sweeps.repairs().len(), 2000);
        assert!(!sweeps.has_room_for_repair() && json_bytes(&sweeps.repairs) < MAX_REPAIR_BYTES + 100);
    }

    #[test]
    fn a_repair_counts_only_from_the_time_of_its_change() {
        let mut sweeps = Sweeps::default();
        sweeps.add_repair(Repair { since: Timestamp::new(5, 1), ..Repair::new("a.b".to_owned()) });
        assert_eq!([4, 5].map(|seconds| sweeps.is_busy_as_of(Timestamp::new(seconds, 1))), [false, true]);
    }

    #[test]
    fn the_stored_form_is_fixed() {
        let stored = r#"{"owed":[{"number":1,"selector":{"named":"a.b"},"cause":"rename","since":{"t":5,"i":6},"after":"t"}],"repairs":[{"number":2,"collection":"a.b","keys":[{"key":"/wA=","partitions":[3],"shared":true}],"since":{"t":7,"i":8},"readTo":[9]}],"moving":["a.c"],"numbered":2}"#;
        let sweeps: Sweeps = serde_json::from_str(stored).unwrap();
        assert_eq!(sweeps.repairs()[0].keys[0].key.0, [255, 0]);
        assert_eq!(serde_json::to_string(&sweeps).unwrap(), stored);
    }
}
