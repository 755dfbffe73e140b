//! The current scope of a stream, and where the earlier ones ended.

use serde::{Deserialize, Serialize};

use super::published::PublishedPositions;
use super::{Returning, Scope, ScopeChange, overlap};
use crate::event::{EventId, Namespace, Pattern, Timestamp};

/// The oldest ends are forgotten beyond this size, which takes hundreds of ordinary changes of scope.
pub const MAX_ENDS_BYTES: usize = 128 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Scopes {
    current: Scope,
    /// Sorted by the time up to which each was published.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ends: Vec<ScopeEnd>,
    /// How far the stream had published when it went back. A collection that it has never published starts there.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    went_back_from: Option<PublishedPositions>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ScopeEnd {
    pub scope: Scope,
    #[serde(rename = "reach")]
    published: PublishedPositions,
    prepared_since: Option<Timestamp>,
    #[serde(rename = "wasCopying")]
    had_pending_snapshots: bool,
    /// The excludes of later scopes. The events that they hid are never published.
    excluded: Vec<Exclusion>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Exclusion {
    pattern: Pattern,
    /// The pattern came from a change of settings within one state directory, and therefore not from a second stream.
    is_on_purpose: bool,
}

impl Scopes {
    pub fn new(current: Scope) -> Self {
        Self { current, ends: Vec::new(), went_back_from: None }
    }

    pub fn current(&self) -> &Scope {
        &self.current
    }

    pub fn all_mut(&mut self) -> impl Iterator<Item = &mut Scope> {
        self.ends.iter_mut().map(|end| &mut end.scope).chain([&mut self.current])
    }

    /// Adds the ends that the state directory's checkpoint knows. `own` is the end of that checkpoint's scope. It has
    /// no exclusions, and replaces an end here at the same position, whose exclusions came from another daemon.
    pub fn learn_from(&mut self, local: &Self, own: ScopeEnd) {
        for end in &local.ends {
            if self
                .ends
                .iter()
                .all(|known| known.scope != end.scope || known.published.time < end.published.time)
            {
                self.add(end.clone());
            }
        }
        self.add(own);
    }

    /// Ends the current scope `here`, and begins `next`.
    pub fn change(&mut self, here: ScopeEnd, next: Scope, is_on_purpose: bool) -> ScopeChange {
        self.add(here.clone());
        for end in self.ends.iter_mut().filter(|end| end.scope.output.cluster() == next.output.cluster()) {
            end.exclude(&next.filter.exclude, is_on_purpose);
        }
        self.current = next;

        let (mut missed, mut patterns, mut readmitted) = (Vec::new(), Vec::new(), Vec::new());
        for (index, end) in
            self.ends.iter().enumerate().filter(|(_, end)| end.published.may_be_behind(&here.published))
        {
            let was_left_there = |namespace: Namespace<'_>| {
                let mut watchers = self.ends.iter().map(|end| end.scope.shares(&self.current, namespace));
                watchers.rposition(|shares| shares) == Some(index)
            };
            let returning =
                self.find(end, &self.current, |it| was_left_there(it) && end.exclusion(it).is_none());
            missed.extend((!returning.is_empty()).then_some(end));
            patterns.extend(returning);
            readmitted.extend(
                self.find(end, &self.current, |it| was_left_there(it) && end.exclusion(it) == Some(false)),
            );
        }
        let is_shared = |end: &ScopeEnd, namespace: Namespace<'_>| end.scope.shares(&self.current, namespace);
        let lacks_snapshot = |namespace: Namespace<'_>| {
            !is_shared(&here, namespace)
                && self.ends.iter().all(|end| end.had_pending_snapshots || !is_shared(end, namespace))
        };
        let starts = || missed.iter().copied().chain([&here]);
        ScopeChange {
            is_unrelated: self
                .ends
                .iter()
                .all(|end| self.find(end, &self.current, |it| is_shared(end, it)).is_empty()),
            rerouted: self.find(&here, &self.current, lacks_snapshot),
            readmitted,
            returning: (!missed.is_empty()).then(|| Returning {
                patterns,
                // `None` sorts first, so one unknown time makes the result unknown.
                since: starts().map(|end| end.published.earliest()).min().flatten(),
                prepared_since: starts().filter_map(|end| end.prepared_since).min(),
                had_pending_snapshots: missed.iter().any(|end| end.had_pending_snapshots),
            }),
        }
    }

    /// Records how far the stream had published before it goes back. With `None`, the stream starts afresh for all
    /// collections.
    pub fn go_back_from(&mut self, mut published: Option<PublishedPositions>) {
        if let Some((published, earlier)) = published.as_mut().zip(self.went_back_from.as_ref()) {
            published.extend_to(earlier);
        }
        self.went_back_from = published;
    }

    #[inline]
    pub fn is_repeat(&self, id: EventId, namespace: Namespace<'_>) -> bool {
        if self.ends.last().is_none_or(|last| last.published.time < id.ts) {
            return false;
        }
        let watchers = || self.ends.iter().filter(|end| end.scope.shares(&self.current, namespace));
        let is_new = || watchers().next_back().is_none_or(|end| end.exclusion(namespace).is_some());
        watchers().any(|end| end.published.has_passed(id))
            || (self.went_back_from.as_ref().is_some_and(|published| published.has_passed(id)) && is_new())
    }

    pub fn prune(&mut self, reached: Timestamp) {
        // Another Kafka cluster keeps a checkpoint of its own.
        if let Some(live) = self.current.output.cluster() {
            self.ends.retain(|end| end.scope.output.cluster().is_none_or(|cluster| cluster == live));
        }
        // Every end is needed to recognise repeats until the stream has passed all ends.
        if self.ends.iter().all(|end| end.published.time <= reached) {
            self.went_back_from = None;
            for index in (0..self.ends.len()).rev() {
                let end = &self.ends[index];
                let later = || self.ends[index + 1..].iter().map(|end| &end.scope).chain([&self.current]);
                if self
                    .find(end, &end.scope, |it| !later().any(|scope| scope.shares(&end.scope, it)))
                    .is_empty()
                {
                    self.ends.remove(index);
                }
            }
        }
        let size = |end: &ScopeEnd| serde_json::to_vec(end).map_or(0, |json| json.len());
        let mut bytes: usize = self.ends.iter().map(size).sum();
        while bytes > MAX_ENDS_BYTES && self.ends[0].published.time <= reached {
            bytes -= size(&self.ends.remove(0));
        }
    }

    /// Keeps one end for each scope: the later one, or at equal times the new one.
    fn add(&mut self, mut new: ScopeEnd) {
        if let Some(index) = self.ends.iter().position(|end| end.scope == new.scope) {
            if self.ends[index].published.time > new.published.time {
                return;
            }
            new.published.extend_to(&self.ends.remove(index).published);
        }
        self.ends.insert(self.ends.partition_point(|end| end.published.time <= new.published.time), new);
    }

    /// Patterns for the collections that both `end` and `scope` watch, and that pass `test`.
    fn find(&self, end: &ScopeEnd, scope: &Scope, test: impl Fn(Namespace<'_>) -> bool) -> Vec<Pattern> {
        let scopes = self.ends.iter().map(|end| &end.scope).chain([&self.current]);
        let excluded = end.excluded.iter().map(|exclusion| &exclusion.pattern).collect();
        let boundaries = scopes.flat_map(Scope::boundaries).chain([excluded]);
        overlap::watched_by_both(&end.scope.filter, &scope.filter, boundaries, test)
    }
}

impl ScopeEnd {
    pub fn new(
        scope: Scope,
        published: PublishedPositions,
        prepared_since: Option<Timestamp>,
        had_pending_snapshots: bool,
    ) -> Self {
        Self { scope, published, prepared_since, had_pending_snapshots, excluded: Vec::new() }
    }

    fn exclude(&mut self, patterns: &[Pattern], is_on_purpose: bool) {
        for pattern in patterns.iter().filter(|pattern| !self.scope.filter.exclude.contains(pattern)) {
            if self.excluded.iter().all(|known| known.pattern != *pattern) {
                self.excluded.push(Exclusion { pattern: pattern.clone(), is_on_purpose });
            }
        }
    }

    /// If a later scope has excluded this collection, whether that is known to have been on purpose.
    fn exclusion(&self, namespace: Namespace<'_>) -> Option<bool> {
        let matching = self.excluded.iter().filter(|exclusion| exclusion.pattern.matches(namespace));
        matching.map(|exclusion| exclusion.is_on_purpose).max()
    }
}
