//! Events by collection and operation. The number of collections is bounded, because each is a label of a metric.

use std::collections::BTreeMap;
use std::sync::Mutex;

use crate::event::{Change, Event};
use crate::runtime::locked;

/// The collections after these share one name.
const MAX_COLLECTIONS: usize = 500;
const OTHER_COLLECTIONS: &str = "other";

pub const OPERATIONS: [&str; 6] = ["insert", "update", "replace", "delete", "snapshot", "other"];

/// In the order of [`OPERATIONS`].
enum Operation {
    Insert,
    Update,
    Replace,
    Delete,
    Snapshot,
    Other,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct CollectionCounts {
    /// In the order of [`OPERATIONS`].
    pub events: [u64; OPERATIONS.len()],
    /// The cluster time of its latest change. Zero if it has had none.
    pub last_change_seconds: u32,
}

/// The counts of some events, by their collections' slots. It needs no lock, so each thread that encodes has its own.
#[derive(Debug, Default)]
pub struct EventCounts(Vec<CollectionCounts>);

#[derive(Debug, Default)]
pub struct CollectionTotals {
    slots: Mutex<BTreeMap<String, usize>>,
    counts: Mutex<EventCounts>,
}

impl EventCounts {
    #[inline]
    pub fn note(&mut self, slot: usize, Event { id, change, .. }: &Event<'_>) {
        let operation = match change {
            Change::Insert { .. } if id.is_of_snapshot() => Operation::Snapshot,
            Change::Insert { .. } => Operation::Insert,
            Change::Update { .. } => Operation::Update,
            Change::Replace { .. } => Operation::Replace,
            Change::Delete { .. } => Operation::Delete,
            _ => Operation::Other,
        };
        let counts = self.at(slot);
        counts.events[operation as usize] += 1;
        if !id.is_of_snapshot() {
            counts.last_change_seconds = id.ts.seconds;
        }
    }

    pub fn note_swept_keys(&mut self, slot: usize, keys: u64) {
        self.at(slot).events[Operation::Delete as usize] += keys;
    }

    pub fn add(&mut self, other: &Self) {
        for (slot, more) in other.0.iter().enumerate() {
            let counts = self.at(slot);
            counts.events.iter_mut().zip(more.events).for_each(|(count, more)| *count += more);
            counts.last_change_seconds = counts.last_change_seconds.max(more.last_change_seconds);
        }
    }

    #[inline]
    fn at(&mut self, slot: usize) -> &mut CollectionCounts {
        if slot >= self.0.len() {
            self.0.resize(slot + 1, CollectionCounts::default());
        }
        &mut self.0[slot]
    }
}

impl CollectionTotals {
    pub fn slot_of(&self, name: &str) -> usize {
        let mut slots = locked(&self.slots);
        let next = slots.len();
        let name = if next < MAX_COLLECTIONS || slots.contains_key(name) { name } else { OTHER_COLLECTIONS };
        *slots.entry(name.to_owned()).or_insert(next)
    }

    pub fn add(&self, delivered: &EventCounts) {
        locked(&self.counts).add(delivered);
    }

    pub fn by_name(&self) -> Vec<(String, CollectionCounts)> {
        let (slots, mut counts) = (locked(&self.slots), locked(&self.counts));
        slots.iter().map(|(name, &slot)| (name.clone(), *counts.at(slot))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn collections_beyond_the_limit_share_a_name_and_none_goes_uncounted() {
        let (totals, mut counts) = (CollectionTotals::default(), EventCounts::default());
        for number in (0..2000).chain(0..2000) {
            counts.note_swept_keys(totals.slot_of(&format!("db.{number}")), 1);
        }
        totals.add(&counts);
        let deletes = BTreeMap::from_iter(
            totals.by_name().into_iter().map(|(name, it)| (name, it.events[Operation::Delete as usize])),
        );
        assert_eq!((deletes.len(), deletes["db.499"], deletes["other"]), (501, 2, 3000));
    }
}
