//! Limits the size of the stored snapshot state, whatever the ids, the shards and the number of collections.
//!
//! It is always correct to snapshot more than is needed, because a consumer upserts each document. So too many jobs are
//! merged into a wider job, and a snapshot whose progress is too large is stored as not yet planned. The running scan
//! keeps its progress in memory, so only a restart repeats that collection.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};

use serde::Serialize;

use super::{CollectionSelector, CollectionSnapshot, Job};
use crate::event::{Filter, Pattern};

/// Half of what a Kafka broker takes by default, which leaves room for the positions of the shards.
const MAX_BYTES: usize = 500 << 10;
const MAX_JOB_BYTES: usize = 256 << 10;
/// The first job and the second may both be merged ones, and must leave room for new jobs.
const MAX_MERGED_JOB_BYTES: usize = 96 << 10;

/// Discards the progress of the largest snapshots until the state fits. `total_bytes` is the size of the whole state.
pub(super) fn fit_running(running: &mut [CollectionSnapshot], total_bytes: usize) {
    let mut excess = total_bytes.saturating_sub(MAX_BYTES);
    let mut largest_first =
        Vec::from_iter(running.iter_mut().map(|snapshot| (json_bytes(snapshot), snapshot)));
    largest_first.sort_by_key(|&(bytes, _)| Reverse(bytes));
    for (bytes, snapshot) in largest_first {
        if excess > 0 {
            snapshot.start_again();
            snapshot.only = None;
            excess = excess.saturating_sub(bytes - json_bytes(snapshot));
        }
    }
}

/// Widens and merges jobs until they fit. `numbered` is the last number given out, and each merged job takes the next.
pub(super) fn fit_jobs(jobs: &mut VecDeque<Job>, numbered: &mut u32) {
    while json_bytes(jobs) > MAX_JOB_BYTES {
        let reread_bytes = |job: &Job| job.only.as_ref().map_or(0, |only| only.reread.bytes());
        match jobs.iter_mut().max_by_key(|job| reread_bytes(job)).filter(|job| reread_bytes(job) > 0) {
            Some(job) => job.only = None,
            None => {
                *numbered += 1;
                merge_older_jobs(jobs, *numbered);
            }
        }
    }
}

/// The first job is left alone because it has made progress. The newer jobs are left alone because the shards may
/// still be carrying out their renames, and a merged job does not wait for a rename.
fn merge_older_jobs(jobs: &mut VecDeque<Job>, number: u32) {
    let count = jobs.len();
    let first = usize::from(count > 2);
    let older = jobs.drain(first..(count / 2).max(first + 2).min(count));
    let selector = union(&Vec::from_iter(older.map(|job| job.selector)));
    jobs.insert(first, Job::new(number, selector));
}

impl CollectionSelector {
    /// At least these collections, and more if their names are too many to store.
    pub fn of_names(names: &[String]) -> Self {
        union(&Vec::from_iter(names.iter().cloned().map(Self::Named)))
    }
}

/// The narrowest selector that covers all `parts` and is small enough: the same collections, all collections in their
/// databases, or all that are watched.
pub fn union(parts: &[CollectionSelector]) -> CollectionSelector {
    let unfiltered = Filter::default();
    let collections = parts.iter().map(|selector| match selector {
        CollectionSelector::Matching(patterns) => Some(patterns.iter().map(Pattern::as_str).collect()),
        other => other.name().map(|name| BTreeSet::from([name])),
    });
    matching(collections)
        .or_else(|| matching(parts.iter().map(|selector| selector.databases(&unfiltered))))
        .unwrap_or(CollectionSelector::All)
}

/// As a pattern, a name with a `*` in it matches itself and maybe more.
fn matching<'a>(names: impl Iterator<Item = Option<BTreeSet<&'a str>>>) -> Option<CollectionSelector> {
    let names = BTreeSet::from_iter(names.collect::<Option<Vec<_>>>()?.into_iter().flatten());
    let selector =
        CollectionSelector::Matching(names.into_iter().map(|name| name.parse().ok()).collect::<Option<_>>()?);
    (json_bytes(&selector) <= MAX_MERGED_JOB_BYTES).then_some(selector)
}

pub fn json_bytes(value: &impl Serialize) -> usize {
    serde_json::to_vec(value).expect("snapshots have only string keys").len()
}
