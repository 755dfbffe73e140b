//! Snapshots of a stream that is divided by shard. Each unit copies the documents that its shard has at the time.

use super::{Coverage, Job, Key, Scan, Snapshots, Wanted};
use crate::event::Timestamp;

impl Snapshots {
    /// For a new unit.
    pub fn without_copies(&self) -> Self {
        Self { copies: Vec::new(), ..self.clone() }
    }

    /// What the whole stream owes. A collection that any unit has yet to finish is copied from its start.
    pub fn joined<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let parts = Vec::from_iter(parts);
        let coverage = match parts.split_first() {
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
                    whole.jobs.push_back(Job { number, since: None, ..job.clone() });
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
    pub fn add_once(&mut self, wanted: Wanted, since: Option<Timestamp>) {
        // The first job may have been listed already, before a collection had its name.
        let mut waiting = self.jobs.iter_mut().skip(1);
        match waiting.find(|job| job.wanted == wanted && job.after.is_empty()) {
            Some(job) => job.since = job.since.min(since),
            None => {
                let number = self.next_number();
                self.jobs.push_back(Job { since, ..Job::new(number, wanted) });
            }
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
