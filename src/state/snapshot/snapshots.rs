//! The pending jobs and the running snapshots of a stream.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::collection::CollectionSnapshot;
use super::job::{self, CollectionSelector, Job, Rename, SnapshotPurpose};
use super::scan::{Advance, Scan};
use super::{bounds, migrated};
use crate::event::{Change, Filter, Namespace, Timestamp};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Stored")]
pub struct Snapshots {
    pub(super) coverage: Coverage,
    pub(super) jobs: VecDeque<Job>,
    #[serde(rename = "copies")]
    pub(super) running: Vec<CollectionSnapshot>,
    /// The last number given to a job or a snapshot.
    pub(super) numbered: u32,
    /// There has been a gap, of which the pipeline has yet to take note.
    #[serde(rename = "gap", default)]
    pub follows_new_gap: bool,
}

/// The collections of which consumers have had a full snapshot, or for which one is pending.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Coverage {
    /// The stream did not begin with a snapshot, so it takes snapshots only on request.
    #[default]
    NotWanted,
    Nothing,
    Watched(Filter),
}

/// The form in which [`Snapshots`] is written, after `bounds` has limited its size.
#[derive(Serialize)]
struct Stored {
    coverage: Coverage,
    jobs: VecDeque<Job>,
    #[serde(rename = "copies")]
    running: Vec<CollectionSnapshot>,
    numbered: u32,
    #[serde(rename = "gap", skip_serializing_if = "std::ops::Not::not")]
    follows_new_gap: bool,
}

impl From<Snapshots> for Stored {
    fn from(mut snapshots: Snapshots) -> Self {
        bounds::fit_jobs(&mut snapshots.jobs, &mut snapshots.numbered);
        let bytes = snapshots.unbounded_bytes();
        let Snapshots { coverage, jobs, mut running, numbered, follows_new_gap } = snapshots;
        bounds::fit_running(&mut running, bytes);
        Self { coverage, jobs, running, numbered, follows_new_gap }
    }
}

impl Snapshots {
    /// Makes a snapshot of every watched collection pending, whatever the filter turns out to be.
    pub fn of_everything() -> Self {
        Self { coverage: Coverage::Nothing, ..Self::default() }
    }

    pub fn is_unused(&self) -> bool {
        *self == Self::default()
    }

    /// Whether the stream began with a snapshot, and so also snapshots the collections that it gains later.
    pub fn is_wanted(&self) -> bool {
        self.coverage != Coverage::NotWanted
    }

    pub fn is_busy(&self) -> bool {
        !self.jobs.is_empty() || !self.running.is_empty() || self.coverage == Coverage::Nothing
    }

    /// Whether there was work since `earlier`, and all of it is done.
    pub fn is_completed_since(&self, earlier: &Self) -> bool {
        !self.is_busy() && (earlier.is_busy() || earlier.numbered < self.numbered)
    }

    pub fn running(&self) -> &[CollectionSnapshot] {
        &self.running
    }

    pub fn snapshot(&self, number: u32) -> Option<&CollectionSnapshot> {
        self.running.iter().find(|snapshot| snapshot.number == number)
    }

    pub fn next_job(&self) -> Option<&Job> {
        self.jobs.front()
    }

    pub fn next_job_mut(&mut self) -> Option<&mut Job> {
        self.jobs.front_mut()
    }

    /// Whether a snapshot is still to publish documents that a sweep of these collections would otherwise look up.
    pub fn precedes_sweep_of(&self, selector: &CollectionSelector) -> bool {
        self.running.iter().any(|snapshot| selector.includes(&snapshot.name))
            || self.jobs.iter().any(|job| job.selector == *selector)
    }

    /// The collections whose snapshots are running or pending. `None` stands for those of a job with patterns.
    pub fn pending_names(&self) -> impl Iterator<Item = Option<&str>> {
        let running = self.running.iter().map(|snapshot| Some(snapshot.name.as_str()));
        running.chain(self.jobs.iter().map(|job| job.selector.name()))
    }

    /// The names and patterns of the collections that will be owed a sweep once a job has had its turn.
    pub fn sweeps_to_come(&self) -> impl Iterator<Item = &str> {
        self.jobs.iter().filter(|job| job.owes_sweep()).flat_map(|job| job.selector.patterns())
    }

    /// Adds a job for the collections that a new filter gains. Returns the running snapshots that are cancelled because
    /// their collections are no longer watched.
    pub fn watch(&mut self, filter: &Filter) -> Vec<CollectionSnapshot> {
        let uncovered = match &self.coverage {
            Coverage::NotWanted => None,
            Coverage::Nothing => Some(CollectionSelector::All),
            Coverage::Watched(covered) => {
                (covered != filter).then(|| CollectionSelector::AllBut(covered.clone()))
            }
        };
        if let Some(selector) = uncovered {
            self.coverage = Coverage::Watched(filter.clone());
            self.add(selector);
        }
        self.running.extract_if(.., |snapshot| !filter.watches(snapshot.namespace())).collect()
    }

    /// Makes every watched collection pending, in place of whatever was running or pending.
    pub fn start_over(&mut self, filter: &Filter) {
        *self = Self { numbered: self.numbered, ..Self::of_everything() };
        self.watch(filter);
    }

    /// A gap invalidates the earlier snapshots, and may have hidden deletes and drops.
    pub fn start_over_after_gap(&mut self, filter: &Filter) {
        self.start_over(filter);
        self.follows_new_gap = true;
        self.jobs.iter_mut().for_each(|job| job.follows_gap = true);
    }

    /// Returns the job's number.
    pub fn add(&mut self, selector: CollectionSelector) -> u32 {
        self.add_for(SnapshotPurpose::Whole, selector)
    }

    pub fn add_for(&mut self, purpose: SnapshotPurpose, selector: CollectionSelector) -> u32 {
        let number = self.next_number();
        self.push_job(Job { purpose, ..Job::new(number, selector) });
        number
    }

    /// For collections whose filter or renames have changed.
    pub fn reshape(&mut self, selector: CollectionSelector) {
        let number = self.next_number();
        // One that has yet to have its turn would only do the same twice.
        self.jobs.retain(|job| {
            (&job.selector, &job.purpose) != (&selector, &SnapshotPurpose::Reshape) || job.has_begun()
        });
        self.push_job(Job { purpose: SnapshotPurpose::Reshape, ..Job::new(number, selector) });
    }

    /// What one snapshot must be for, to stand for all that are running or pending of this collection.
    pub fn purpose_for(&self, name: &str) -> SnapshotPurpose {
        let running = self.running.iter().filter(|it| it.name == name).map(|it| &it.purpose);
        let mut all = running.chain(self.jobs.iter().filter(|job| job.wants(name)).map(|job| &job.purpose));
        all.next().filter(|&first| all.all(|it| it == first)).cloned().unwrap_or_default()
    }

    /// Begins the next collection of the next job.
    pub fn begin(&mut self, name: String) -> CollectionSnapshot {
        if let Some(job) = self.jobs.front_mut() {
            job.pass(&name);
        }
        let (number, only) = (self.next_number(), self.next_job().and_then(|job| job.only.clone()));
        let purpose = self.next_job().map(|job| job.purpose.clone()).unwrap_or_default();
        let snapshot = CollectionSnapshot { only, purpose, ..CollectionSnapshot::unplanned(number, name) };
        self.running.push_mut(snapshot).clone()
    }

    pub fn close_job(&mut self) -> Option<Job> {
        self.jobs.pop_front()
    }

    pub fn plan(&mut self, number: u32, mut scan: Scan, expected: u64) {
        if let Some(snapshot) = self.snapshot_mut(number) {
            if let Some((Scan::Sharded(scan), only)) = Some(&mut scan).zip(snapshot.only.take()) {
                scan.limit_to(only);
            }
            (snapshot.scan, snapshot.expected) = (Some(scan), expected);
        }
    }

    /// Returns false if the snapshot has since been cancelled or has started again, so that the page must be discarded.
    pub fn advance(&mut self, number: u32, advance: &Advance, documents: u64) -> bool {
        let Some(snapshot) = self.snapshot_mut(number) else { return false };
        let applies = snapshot.scan.as_mut().is_some_and(|scan| scan.advance(advance));
        snapshot.documents += if applies { documents } else { 0 };
        applies
    }

    /// Starts the snapshot again without a natural scan. Record ids are valid within one `mongod` process, so no other
    /// process can resume such a scan.
    pub fn fall_back(&mut self, number: u32) {
        if let Some(snapshot) = self.snapshot_mut(number) {
            snapshot.start_again();
            snapshot.fell_back = true;
        }
    }

    pub fn plan_again(&mut self, number: u32) {
        self.snapshot_mut(number).into_iter().for_each(CollectionSnapshot::start_again);
    }

    /// Returns whether a snapshot has to start again.
    #[inline]
    pub fn note_change(&mut self, namespace: Namespace<'_>, change: &Change<'_>) -> bool {
        job::note_change(&mut self.jobs, namespace, change);
        let mut starts_again = false;
        for snapshot in self.running.iter_mut().filter(|snapshot| snapshot.namespace() == namespace) {
            migrated::note_change(&mut snapshot.only, change);
            if let Some(Scan::Sharded(scan)) = &mut snapshot.scan
                && !scan.note_change(change)
            {
                snapshot.start_again();
                starts_again = true;
            }
        }
        starts_again
    }

    pub fn end(&mut self, number: u32) {
        self.running.retain(|snapshot| snapshot.number != number);
    }

    pub fn note_drop(&mut self, name: &str) {
        self.running.retain(|snapshot| snapshot.name != name);
        // A job for this name may have been listed while no collection had the name, so it would miss the next
        // collection that takes it.
        self.jobs.retain(|job| job.selector.name() != Some(name));
    }

    /// A rename gives `to` documents without events, so it makes a snapshot of `to` pending.
    pub fn note_rename(&mut self, from: &str, to: &str, at: Timestamp) {
        self.note_drop(from);
        self.note_drop(to);
        let (number, rename) =
            (self.next_number(), (from != to).then(|| Rename { from: from.to_owned(), at }));
        self.push_job(Job { rename, ..Job::new(number, CollectionSelector::Named(to.to_owned())) });
    }

    /// Whether a snapshot that has yet to begin will show what `cloneCollectionAsCapped` has put in this collection.
    pub fn awaits_clone(&self, name: &str) -> bool {
        self.jobs.iter().any(|job| matches!(job.selector, CollectionSelector::Capped(_)) && job.wants(name))
    }

    /// Whether consumers have had a full snapshot that takes in this collection.
    pub fn covers(&self, name: &str) -> bool {
        let namespace = Namespace::parse(name.as_bytes());
        matches!(&self.coverage, Coverage::Watched(filter) if filter.watches(namespace))
            && !self.is_pending(name)
    }

    /// Whether a snapshot of it is running, or may be still to come.
    pub fn is_pending(&self, name: &str) -> bool {
        self.running.iter().any(|snapshot| snapshot.name == name)
            || self.jobs.iter().any(|job| job.wants(name))
    }

    /// Like [`is_pending`](Self::is_pending), without the jobs of which only a listing tells what they take in, and
    /// without what takes only some documents.
    pub fn is_surely_pending(&self, name: &str) -> bool {
        use CollectionSelector::{Capped, OfShard};
        let is_sure =
            |job: &&Job| !matches!(job.selector, Capped(_) | OfShard(_)) && job.purpose.filter().is_none();
        self.running.iter().any(|snapshot| snapshot.name == name && snapshot.purpose.filter().is_none())
            || self.jobs.iter().filter(is_sure).any(|job| job.wants(name))
    }

    fn snapshot_mut(&mut self, number: u32) -> Option<&mut CollectionSnapshot> {
        self.running.iter_mut().find(|snapshot| snapshot.number == number)
    }

    /// The size as JSON with nothing left out, which is a measure of the memory that this state takes.
    pub fn unbounded_bytes(&self) -> usize {
        bounds::json_bytes(&(&self.coverage, &self.jobs, &self.running))
    }

    pub(super) fn push_job(&mut self, job: Job) {
        self.jobs.push_back(job);
        bounds::fit_jobs(&mut self.jobs, &mut self.numbered);
    }

    pub(super) fn next_number(&mut self) -> u32 {
        self.numbered += 1;
        self.numbered
    }
}
