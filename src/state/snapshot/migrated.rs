//! Snapshots of a stream that is divided by shard. Each unit copies the documents that its shard has at the time.

use serde::{Deserialize, Serialize};

use super::reread::{self, RereadIds};
use super::{CollectionSelector, Coverage, Job, Key, Scan, Snapshots};
use crate::event::{Change, Namespace, Timestamp};

/// Limits a copy of a sharded collection to the chunks that have come to its shard since a time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MigratedChunks {
    pub since: Timestamp,
    /// Any key with its fields. `None` if no chunk has come, so that only unsharded collections are copied.
    shard_key: Option<Key>,
    /// Until the scan begins, a change of key can carry a document from those chunks to an older one.
    #[serde(rename = "strays")]
    pub(super) reread: RereadIds,
}

impl MigratedChunks {
    pub fn new(since: Timestamp, shard_key: Option<Key>) -> Self {
        Self { since, shard_key: shard_key.as_ref().map(Key::without_values), reread: RereadIds::default() }
    }
}

/// With too many strays to keep, all is copied.
pub(super) fn note_change(only: &mut Option<MigratedChunks>, change: &Change<'_>) {
    if let Some(MigratedChunks { shard_key: Some(key), reread, .. }) = only
        && !reread.note(change, key, key)
    {
        *only = None;
    }
}

impl Snapshots {
    /// For a new unit.
    pub fn without_running(&self) -> Self {
        Self { running: Vec::new(), ..self.clone() }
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
            match whole.jobs.iter_mut().find(|known| known.selector == job.selector) {
                Some(known) => known.after = job.after.clone().min(known.after.clone()),
                None => {
                    let number = whole.next_number();
                    whole.push_job(Job { number, only: None, ..job.clone() });
                }
            }
        }
        for snapshot in parts.iter().flat_map(|part| &part.running) {
            if !whole.is_pending(&snapshot.name) {
                whole.add(CollectionSelector::Named(snapshot.name.clone()));
            }
        }
        whole
    }

    /// Widens a job that has yet to begin, if there is one for the same collections.
    pub fn add_once(&mut self, selector: CollectionSelector, only: Option<MigratedChunks>) {
        // The first job may have been listed already, before a collection had its name.
        let mut waiting = self.jobs.iter_mut().skip(1);
        match waiting.find(|job| job.selector == selector && job.after.is_empty()) {
            Some(job) => {
                let both = job.only.take().zip(only);
                job.only = both.map(|(old, new)| MigratedChunks {
                    since: old.since.min(new.since),
                    reread: old.reread,
                    ..new
                });
            }
            None => {
                let number = self.next_number();
                self.push_job(Job { only, ..Job::new(number, selector) });
            }
        }
    }

    /// The jobs share the room for strays that each copy has to itself, since there can be many more of them.
    #[inline]
    pub(super) fn note_change_for_jobs(&mut self, namespace: Namespace<'_>, change: &Change<'_>) {
        let mut room = reread::MAX_BYTES;
        for Job { selector, only, .. } in self.jobs.iter_mut().filter(|job| job.only.is_some()) {
            if selector.name().is_some_and(|name| Namespace::parse(name.as_bytes()) == namespace) {
                note_change(only, change);
            }
            only.take_if(|only| only.reread.bytes() > room);
            room -= only.as_ref().map_or(0, |only| only.reread.bytes());
        }
    }

    /// The chunk that ends at `max` has left this shard, perhaps in the midst of being read.
    pub fn note_departure(&mut self, chunks: &Key, max: &Key) {
        for snapshot in &mut self.running {
            if let Some(Scan::Sharded(scan)) = &mut snapshot.scan
                && scan.layout.sharding.chunks == *chunks
            {
                scan.forget_chunks(max.is_top());
            }
        }
    }
}
