//! Snapshots of a stream that is divided by shard. Each unit copies the documents that its shard has at the time.

use serde::{Deserialize, Serialize};

use super::{Coverage, Job, Key, Scan, Snapshots, Strays, Wanted, strays};
use crate::event::{Change, Namespace, Timestamp};

/// Limits a copy of a sharded collection to the chunks that have come to its shard since a time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Arrivals {
    pub since: Timestamp,
    /// Any key with its fields. `None` if no chunk has come, so that only unsharded collections are copied.
    shard_key: Option<Key>,
    /// Until the scan begins, a change of key can carry a document from those chunks to an older one.
    pub(super) strays: Strays,
}

impl Arrivals {
    pub fn new(since: Timestamp, shard_key: Option<Key>) -> Self {
        Self { since, shard_key: shard_key.as_ref().map(Key::without_values), strays: Strays::default() }
    }
}

/// With too many strays to keep, all is copied.
pub(super) fn note_change(only: &mut Option<Arrivals>, change: &Change<'_>) {
    if let Some(Arrivals { shard_key: Some(key), strays, .. }) = only
        && !strays.note(change, key, key)
    {
        *only = None;
    }
}

impl Snapshots {
    /// For a new unit.
    pub fn without_copies(&self) -> Self {
        Self { copies: Vec::new(), ..self.clone() }
    }

    /// What the whole stream owes. A collection that any unit has yet to finish is copied from its start.
    pub fn joined<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let parts = Vec::from_iter(parts);
        let coverage = match parts.split_first() {
            // A unit that has lost history copies its own part, which is no snapshot of the whole.
            _ if parts.iter().any(|part| part.coverage == Coverage::NotWanted) => Coverage::NotWanted,
            Some((first, others)) if others.iter().all(|it| it.coverage == first.coverage) => {
                first.coverage.clone()
            }
            _ => Coverage::Nothing,
        };
        let numbered = parts.iter().map(|part| part.numbered).max().unwrap_or_default();
        let mut whole = Self { coverage, numbered, ..Self::default() };
        for job in parts.iter().flat_map(|part| &part.jobs) {
            match whole.jobs.iter_mut().find(|known| known.wanted == job.wanted) {
                Some(known) => known.after = job.after.clone().min(known.after.clone()),
                None => {
                    let number = whole.next_number();
                    whole.push_job(Job { number, only: None, ..job.clone() });
                }
            }
        }
        for copy in parts.iter().flat_map(|part| &part.copies) {
            if !whole.owes(&copy.name) {
                whole.add(Wanted::Named(copy.name.clone()));
            }
        }
        whole
    }

    /// Widens a job that has yet to begin, if there is one for the same collections.
    pub fn add_once(&mut self, wanted: Wanted, only: Option<Arrivals>) {
        // The first job may have been listed already, before a collection had its name.
        let mut waiting = self.jobs.iter_mut().skip(1);
        match waiting.find(|job| job.wanted == wanted && job.after.is_empty()) {
            Some(job) => {
                let both = job.only.take().zip(only);
                job.only = both.map(|(old, new)| Arrivals {
                    since: old.since.min(new.since),
                    strays: old.strays,
                    ..new
                });
            }
            None => {
                let number = self.next_number();
                self.push_job(Job { only, ..Job::new(number, wanted) });
            }
        }
    }

    /// The jobs share the room for strays that each copy has to itself, since there can be many more of them.
    #[inline]
    pub(super) fn note_change_for_jobs(&mut self, namespace: Namespace<'_>, change: &Change<'_>) {
        let mut room = strays::MAX_BYTES;
        for Job { wanted, only, .. } in self.jobs.iter_mut().filter(|job| job.only.is_some()) {
            if wanted.name().is_some_and(|name| Namespace::parse(name.as_bytes()) == namespace) {
                note_change(only, change);
            }
            only.take_if(|only| only.strays.bytes() > room);
            room -= only.as_ref().map_or(0, |only| only.strays.bytes());
        }
    }

    /// The chunk that ends at `max` has left this shard, perhaps in the midst of being read.
    pub fn note_departure(&mut self, chunks: &Key, max: &Key) {
        for copy in &mut self.copies {
            if let Some(Scan::Sharded(scan)) = &mut copy.scan
                && scan.layout.sharding.chunks == *chunks
            {
                scan.forget_chunks(max.is_top());
            }
        }
    }
}
