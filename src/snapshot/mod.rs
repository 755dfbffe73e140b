//! What is still to be copied, as the checkpoint holds it.
//!
//! A job names collections by pattern and works through them in order of name. So this state grows with the copies
//! under way, and not with the number of collections. `bounds` holds it to one size in all other cases.

mod bounds;
mod division;
mod job;
mod scan;
mod sharded;
mod strays;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

pub use division::Arrivals;
pub use job::{Job, Rename, Wanted};
pub use scan::{Advance, Id, Natural, Range, Scan, ScanChoice, Step, is_scattered};
use serde::{Deserialize, Serialize};
pub use sharded::{Crowd, Key, KeyRange, Layout, Piece, Sharded, Sharding, Unmoved};
use strays::Strays;

use crate::event::{Change, Filter, Namespace, Timestamp};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "bounds::Stored")]
pub struct Snapshots {
    coverage: Coverage,
    jobs: VecDeque<Job>,
    copies: Vec<CollectionCopy>,
    /// The last number given to a job or a copy.
    numbered: u32,
}

/// What consumers have been, or will be, given in full.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
enum Coverage {
    /// The stream did not begin with a snapshot, so it copies only on request.
    #[default]
    NotWanted,
    Nothing,
    Watched(Filter),
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CollectionCopy {
    pub number: u32,
    pub name: String,
    pub copied: u64,
    /// The server's count when the scan was planned.
    pub expected: u64,
    /// `None` until it is planned.
    pub scan: Option<Scan>,
    /// Its scan in natural order could not be finished.
    pub fell_back: bool,
    /// Of its job, until the scan takes it over. A copy that starts again takes in all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<Arrivals>,
}

impl CollectionCopy {
    pub fn unplanned(number: u32, name: String) -> Self {
        Self { number, name, copied: 0, expected: 0, scan: None, fell_back: false, only: None }
    }

    pub fn namespace(&self) -> Namespace<'_> {
        Namespace::parse(self.name.as_bytes())
    }

    /// Its pattern, if the collection is sharded.
    pub fn shard_key(&self) -> Option<&Key> {
        if let Some(Scan::Sharded(scan)) = &self.scan { Some(&scan.layout.sharding.key) } else { None }
    }

    fn start_again(&mut self) {
        (self.scan, self.copied) = (None, 0);
    }
}

impl Snapshots {
    /// Owes a copy of everything, whatever the filter turns out to be.
    pub fn of_everything() -> Self {
        Self { coverage: Coverage::Nothing, ..Self::default() }
    }

    pub fn is_unused(&self) -> bool {
        *self == Self::default()
    }

    /// Whether the stream keeps consumers supplied with whole collections, as it began with a snapshot.
    pub fn is_wanted(&self) -> bool {
        self.coverage != Coverage::NotWanted
    }

    pub fn is_busy(&self) -> bool {
        !self.jobs.is_empty() || !self.copies.is_empty() || self.coverage == Coverage::Nothing
    }

    /// Whether there was work since `earlier`, and all of it is done.
    pub fn is_completed_since(&self, earlier: &Self) -> bool {
        !self.is_busy() && (earlier.is_busy() || earlier.numbered < self.numbered)
    }

    pub fn copies(&self) -> &[CollectionCopy] {
        &self.copies
    }

    pub fn copy(&self, number: u32) -> Option<&CollectionCopy> {
        self.copies.iter().find(|copy| copy.number == number)
    }

    pub fn next_job(&self) -> Option<&Job> {
        self.jobs.front()
    }

    /// Whether the job with this number was taken on by now.
    pub fn knows(&self, number: u32) -> bool {
        number <= self.numbered
    }

    /// Follows a change of filter. Returns the copies that are given up because they are no longer watched.
    pub fn watch(&mut self, filter: &Filter) -> Vec<CollectionCopy> {
        let uncovered = match &self.coverage {
            Coverage::NotWanted => None,
            Coverage::Nothing => Some(Wanted::All),
            Coverage::Watched(covered) => (covered != filter).then(|| Wanted::AllBut(covered.clone())),
        };
        if let Some(wanted) = uncovered {
            self.coverage = Coverage::Watched(filter.clone());
            self.add(wanted);
        }
        self.copies.extract_if(.., |copy| !filter.watches(copy.namespace())).collect()
    }

    /// After a gap, nothing that was copied can be relied on.
    pub fn start_over(&mut self, filter: &Filter) {
        *self = Self { numbered: self.numbered, ..Self::of_everything() };
        self.watch(filter);
    }

    /// Returns the job's number.
    pub fn add(&mut self, wanted: Wanted) -> u32 {
        let number = self.next_number();
        self.push_job(Job::new(number, wanted));
        number
    }

    /// Begins the next collection of the next job.
    pub fn begin(&mut self, name: String) -> CollectionCopy {
        if let Some(job) = self.jobs.front_mut() {
            job.pass(&name);
        }
        let (number, only) = (self.next_number(), self.next_job().and_then(|job| job.only.clone()));
        let copy = CollectionCopy { only, ..CollectionCopy::unplanned(number, name) };
        self.copies.push_mut(copy).clone()
    }

    pub fn close_job(&mut self) {
        self.jobs.pop_front();
    }

    pub fn plan(&mut self, number: u32, mut scan: Scan, expected: u64) {
        if let Some(copy) = self.copy_mut(number) {
            if let Some((Scan::Sharded(scan), only)) = Some(&mut scan).zip(copy.only.take()) {
                scan.limit_to(only);
            }
            (copy.scan, copy.expected) = (Some(scan), expected);
        }
    }

    /// Returns false if the copy has since been given up or has started again, so that the read is of no use.
    pub fn advance(&mut self, number: u32, advance: &Advance, documents: u64) -> bool {
        let Some(copy) = self.copy_mut(number) else { return false };
        let applies = copy.scan.as_mut().is_some_and(|scan| scan.advance(advance));
        copy.copied += if applies { documents } else { 0 };
        applies
    }

    /// Natural order is that of one process, so no other can go on from the middle of it.
    pub fn fall_back(&mut self, number: u32) {
        if let Some(copy) = self.copy_mut(number) {
            copy.start_again();
            copy.fell_back = true;
        }
    }

    pub fn plan_again(&mut self, number: u32) {
        self.copy_mut(number).into_iter().for_each(CollectionCopy::start_again);
    }

    /// Returns whether a copy has to start again.
    #[inline]
    pub fn note_change(&mut self, namespace: Namespace<'_>, change: &Change<'_>) -> bool {
        self.note_change_for_jobs(namespace, change);
        let mut starts_again = false;
        for copy in self.copies.iter_mut().filter(|copy| copy.namespace() == namespace) {
            division::note_change(&mut copy.only, change);
            if let Some(Scan::Sharded(scan)) = &mut copy.scan
                && !scan.note_change(change)
            {
                copy.start_again();
                starts_again = true;
            }
        }
        starts_again
    }

    pub fn end(&mut self, number: u32) {
        self.copies.retain(|copy| copy.number != number);
    }

    pub fn note_drop(&mut self, name: &str) {
        self.copies.retain(|copy| copy.name != name);
        // Such a job may have been listed while no collection had the name, so it cannot serve the next one that does.
        self.jobs.retain(|job| job.wanted.name() != Some(name));
    }

    /// Consumers of `to` lack its new documents, unless the stream owes them none. It always owes those of a temporary
    /// collection, since they are what a command has just written, and their inserts were left out.
    pub fn would_copy_after_rename(&self, from: &str, to: &str, filter: &Filter) -> bool {
        let is_watched = |name: &str| filter.watches(Namespace::parse(name.as_bytes()));
        let is_owed = [from, to].into_iter().any(|name| is_watched(name) && self.owes(name));
        is_watched(to) && (is_owed || Namespace::parse(from.as_bytes()).is_temporary() || self.is_wanted())
    }

    pub fn note_rename(&mut self, from: &str, to: &str, at: Timestamp, filter: &Filter) {
        let starts_a_copy = self.would_copy_after_rename(from, to, filter);
        self.note_drop(from);
        self.note_drop(to);
        if starts_a_copy {
            let (number, rename) =
                (self.next_number(), (from != to).then(|| Rename { from: from.to_owned(), at }));
            self.push_job(Job { rename, ..Job::new(number, Wanted::Named(to.to_owned())) });
        }
    }

    /// Whether a copy that has yet to begin will show what `cloneCollectionAsCapped` has put in this collection.
    pub fn awaits_clone(&self, name: &str) -> bool {
        self.jobs.iter().any(|job| matches!(job.wanted, Wanted::Capped(_)) && job.wants(name))
    }

    /// Whether consumers have had a full snapshot that takes in this collection.
    pub fn covers(&self, name: &str) -> bool {
        let namespace = Namespace::parse(name.as_bytes());
        matches!(&self.coverage, Coverage::Watched(filter) if filter.watches(namespace)) && !self.owes(name)
    }

    pub fn owes(&self, name: &str) -> bool {
        self.copies.iter().any(|copy| copy.name == name) || self.jobs.iter().any(|job| job.wants(name))
    }

    fn copy_mut(&mut self, number: u32) -> Option<&mut CollectionCopy> {
        self.copies.iter_mut().find(|copy| copy.number == number)
    }

    fn next_number(&mut self) -> u32 {
        self.numbered += 1;
        self.numbered
    }
}
