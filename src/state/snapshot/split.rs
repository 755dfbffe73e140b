//! The snapshots of a stream that a pool has split by shard. Each task reads the documents that its shard has at the time.

use super::job::{CollectionSelector, Job, SnapshotPurpose};
use super::key::Key;
use super::migrated::MigratedChunks;
use super::scan::Scan;
use super::snapshots::{Coverage, Snapshots};

impl Snapshots {
    /// The state that a new task starts with.
    pub fn without_running(&self) -> Self {
        Self { running: Vec::new(), ..self.clone() }
    }

    /// The state of the merged stream. A collection that any task has yet to finish is snapshotted from its start.
    pub fn merged<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let parts = Vec::from_iter(parts);
        let coverage = match parts.split_first() {
            // A task that has lost history snapshots only its own shard, which does not cover the merged stream.
            _ if parts.iter().any(|part| part.coverage == Coverage::NotWanted) => Coverage::NotWanted,
            Some((first, others)) if others.iter().all(|it| it.coverage == first.coverage) => {
                first.coverage.clone()
            }
            _ => Coverage::Nothing,
        };
        let numbered = parts.iter().map(|part| part.numbered).max().unwrap_or_default();
        let mut merged = Self { coverage, numbered, ..Self::default() };
        for job in parts.iter().flat_map(|part| &part.jobs) {
            match merged
                .jobs
                .iter_mut()
                .find(|known| known.selector == job.selector && known.purpose == job.purpose)
            {
                Some(known) => {
                    known.after = job.after.clone().min(known.after.clone());
                    known.since = known.since.zip(job.since).map(|(one, other)| one.max(other));
                    known.has_empty_topics &= job.has_empty_topics;
                    known.follows_gap |= job.follows_gap;
                }
                None => {
                    let number = merged.next_number();
                    merged.push_job(Job { number, only: None, ..job.clone() });
                }
            }
        }
        for snapshot in parts.iter().flat_map(|part| &part.running) {
            if !merged.is_surely_pending(&snapshot.name) {
                merged.add_once_for(
                    snapshot.purpose.clone(),
                    CollectionSelector::Named(snapshot.name.clone()),
                    None,
                );
            }
        }
        merged
    }

    /// Adds a job, or widens one for the same collections that has yet to begin.
    pub fn add_once(&mut self, selector: CollectionSelector, only: Option<MigratedChunks>) {
        self.add_once_for(SnapshotPurpose::Whole, selector, only);
    }

    pub fn add_once_for(
        &mut self,
        purpose: SnapshotPurpose,
        selector: CollectionSelector,
        only: Option<MigratedChunks>,
    ) {
        // The first job is skipped: its collections may have been listed already, before the new one had its name.
        let mut waiting = self.jobs.iter_mut().skip(1);
        match waiting.find(|job| job.selector == selector && job.purpose == purpose && job.after.is_empty()) {
            Some(job) => {
                let both = job.only.take().zip(only);
                job.only = both.map(|(old, new)| old.widened(new));
            }
            None => {
                let number = self.next_number();
                self.push_job(Job { only, purpose, ..Job::new(number, selector) });
            }
        }
    }

    /// The chunk that ends at `max` has migrated away from this shard, perhaps while it was being read.
    pub fn note_chunk_departure(&mut self, chunks: &Key, max: &Key) {
        for snapshot in &mut self.running {
            if let Some(Scan::Sharded(scan)) = &mut snapshot.scan
                && scan.layout.sharding.chunks == *chunks
            {
                scan.forget_chunks(max.is_top());
            }
        }
    }
}
