use std::collections::{BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};

use super::migrated::{self, MigratedChunks};
use super::reread;
use crate::event::{Change, Filter, Namespace, Pattern, Timestamp};
use crate::matcher::MatchExpression;

/// Selects some of the watched collections for a snapshot.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum CollectionSelector {
    All,
    AllBut(Filter),
    Matching(Vec<Pattern>),
    /// One exact name. It is not a pattern, because a name may contain `*`.
    Named(String),
    /// The collection of this name, if it is capped.
    Capped(String),
    /// The collections of the databases whose primary shard this is. Only a listing can tell which those are.
    OfShard(String),
}

impl CollectionSelector {
    /// The collection, if only one is wanted.
    pub fn name(&self) -> Option<&str> {
        if let Self::Named(name) | Self::Capped(name) = self { Some(name) } else { None }
    }

    /// Names and patterns that take in all its collections, and perhaps others.
    pub fn patterns(&self) -> Vec<&str> {
        match self {
            Self::Matching(patterns) => patterns.iter().map(Pattern::as_str).collect(),
            _ => vec![self.name().unwrap_or("*.*")],
        }
    }

    pub fn includes(&self, name: &str) -> bool {
        let namespace = Namespace::parse(name.as_bytes());
        match self {
            Self::All | Self::OfShard(_) => true,
            Self::AllBut(covered) => !covered.watches(namespace),
            Self::Matching(patterns) => patterns.iter().any(|pattern| pattern.matches(namespace)),
            Self::Named(only) | Self::Capped(only) => only == name,
        }
    }

    /// The databases to list, if the patterns name them. Otherwise all databases must be listed, which takes a
    /// privilege of its own.
    pub fn databases<'a>(&'a self, filter: &'a Filter) -> Option<BTreeSet<&'a str>> {
        let named = |patterns: &'a [Pattern]| {
            patterns
                .iter()
                .map(Pattern::database)
                .collect::<Option<BTreeSet<_>>>()
                .filter(|all| !all.is_empty())
        };
        match self {
            Self::Named(name) | Self::Capped(name) => Some(name.split('.').take(1).collect()),
            Self::Matching(patterns) => named(patterns).or_else(|| named(&filter.include)),
            _ => named(&filter.include),
        }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SnapshotPurpose {
    #[default]
    Whole,
    /// A rule's filter or renames have changed, so consumers must also give up what the snapshot does not publish.
    Reshape,
    /// Only the documents that match. It says nothing of the others, so it has neither markers nor a sweep.
    Only(MatchExpression),
}

impl SnapshotPurpose {
    pub fn is_default(&self) -> bool {
        *self == Self::Whole
    }

    pub fn filter(&self) -> Option<&MatchExpression> {
        if let Self::Only(filter) = self { Some(filter) } else { None }
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Job {
    pub number: u32,
    #[serde(rename = "wanted")]
    pub selector: CollectionSelector,
    /// The last collection whose snapshot this job has begun.
    pub(super) after: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) only: Option<MigratedChunks>,
    /// The rename that gave the collection its name. Other shards may not have carried it out yet.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rename: Option<Rename>,
    /// When the job got its turn, or listed its collections if that was later. Only an output that can be swept notes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
    /// Its topics had no records then, so no sweep need follow it, unless it follows a gap.
    #[serde(rename = "empty", default, skip_serializing_if = "std::ops::Not::not")]
    pub has_empty_topics: bool,
    /// It makes up for lost history. Empty topics then spare it no sweep, as other shards may yet publish changes of a
    /// collection whose drop was lost.
    #[serde(rename = "afterGap", default, skip_serializing_if = "std::ops::Not::not")]
    pub follows_gap: bool,
    #[serde(default, skip_serializing_if = "SnapshotPurpose::is_default")]
    pub purpose: SnapshotPurpose,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rename {
    pub from: String,
    /// When one shard logged it.
    pub at: Timestamp,
}

impl Job {
    pub(super) fn new(number: u32, selector: CollectionSelector) -> Self {
        let (after, only, rename, since, has_empty_topics, follows_gap, purpose) = Default::default();
        Self { number, selector, after, only, rename, since, has_empty_topics, follows_gap, purpose }
    }

    /// For a listing that is to wait until every shard has carried out this rename.
    pub fn after_rename(rename: Rename) -> Self {
        let selector = CollectionSelector::Named(rename.from.clone());
        Self { rename: Some(rename), ..Self::new(0, selector) }
    }

    /// Whether one sweep is to follow all of it. A job for some chunks only goes on with a snapshot that owes its own
    /// sweep. A shard's collections get a sweep each, since their selector would take in every topic.
    pub fn owes_sweep(&self) -> bool {
        (!self.has_empty_topics || self.follows_gap)
            && self.only.is_none()
            && self.purpose.filter().is_none()
            && !matches!(self.selector, CollectionSelector::OfShard(_))
    }

    pub fn has_begun(&self) -> bool {
        !self.after.is_empty()
    }

    pub fn wants(&self, name: &str) -> bool {
        *name > *self.after && self.selector.includes(name)
    }

    pub(super) fn pass(&mut self, name: &str) {
        name.clone_into(&mut self.after);
    }
}

/// Notes the ids to reread for each job. All jobs share one size limit, while each running snapshot has its own,
/// because there can be many more jobs.
#[inline]
pub(super) fn note_change(jobs: &mut VecDeque<Job>, namespace: Namespace<'_>, change: &Change<'_>) {
    let mut room = reread::MAX_BYTES;
    for Job { selector, only, .. } in jobs.iter_mut().filter(|job| job.only.is_some()) {
        if selector.name().is_some_and(|name| Namespace::parse(name.as_bytes()) == namespace) {
            migrated::note_change(only, change);
        }
        only.take_if(|only| only.reread.bytes() > room);
        room -= only.as_ref().map_or(0, |only| only.reread.bytes());
    }
}
