//! What a checkpoint's position is good for: one output, and the collections that were watched.
//!
//! A position says nothing of other collections or other outputs. So when a daemon with another scope goes on from a
//! checkpoint, the checkpoint remembers where the earlier scope ended. A daemon that later watches those collections
//! again goes back there, and leaves out the events that the output has had meanwhile. Two streams that share a name
//! by mistake then lose nothing, and need not be told from one stream whose `--include` is changed and changed back.

mod overlap;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use super::{Checkpoint, Resumption, Standing};
use crate::event::{EventId, Filter, Namespace, Pattern, Position, Timestamp};

/// The oldest ends are forgotten beyond this size, which takes hundreds of ordinary changes of scope.
const MAX_ENDS_BYTES: usize = 128 << 10;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    pub output: OutputName,
    pub filter: Filter,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum OutputName {
    Stdout,
    Kafka { cluster: String, topic: String },
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Scopes {
    current: Scope,
    /// In the order of their times.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    ends: Vec<ScopeEnd>,
}

/// How far the output of an earlier scope has had the events of its collections.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ScopeEnd {
    scope: Scope,
    /// Of the latest event that it may have published.
    time: Timestamp,
    /// By the number of the shard. A unit of a pool knows too few, and leaves none.
    positions: Vec<(u32, Position)>,
    prepared_since: Option<Timestamp>,
    was_copying: bool,
    /// Only `--exclude` changed. What it hid from then on was hidden on purpose, and is never published.
    is_excluded: bool,
}

/// What a daemon must make good, as its scope is not the checkpoint's.
#[derive(Debug, PartialEq, Eq)]
pub struct ScopeChange {
    /// Its output has never had any of its collections from this stream.
    pub is_unrelated: bool,
    /// What snapshots have copied so far went to another output.
    pub misses_snapshots: bool,
    pub returning: Option<Returning>,
}

/// Collections that the output has had before, and whose later events it has missed.
#[derive(Debug, PartialEq, Eq)]
pub struct Returning {
    /// They may match more.
    pub patterns: Vec<Pattern>,
    /// Where to read the oplog from. `None` if the stream is or was divided by shard, and so cannot go back.
    pub since: Option<Timestamp>,
    pub prepared_since: Option<Timestamp>,
    /// A snapshot of them may have been left unfinished.
    pub was_copying: bool,
}

impl Checkpoint {
    /// `None` if it was set by hand, or by a release that kept no scope. It then holds for any.
    pub fn scope(&self) -> Option<&Scope> {
        self.scopes.as_ref().map(|scopes| &scopes.current)
    }

    /// For a checkpoint that was read from this Kafka cluster, and so is good for it. The cluster may have been known
    /// by another address, or be a mirror of the one that the checkpoint names.
    pub fn found_in(mut self, live: &str) -> Self {
        if let Some(Scopes { current, ends }) = &mut self.scopes {
            for scope in ends.iter_mut().map(|end| &mut end.scope).chain([current]) {
                if let OutputName::Kafka { cluster, .. } = &mut scope.output {
                    live.clone_into(cluster);
                }
            }
        }
        self
    }

    /// Makes `scope` the current one. `local` is the checkpoint in the state folder, which this one may have been
    /// preferred to: if that was reached with another scope, it still tells how far that scope has come.
    pub fn enter_scope(&mut self, scope: Scope, local: Option<&Self>) -> Option<ScopeChange> {
        let Some(mut here) = self.scope_end() else {
            self.scopes = Some(Scopes { current: scope, ends: Vec::new() });
            return None;
        };
        let ends = self.scopes.take().map(|scopes| scopes.ends).unwrap_or_default();
        let mut scopes = Scopes { current: scope, ends };
        if let Some(local) = local.filter(|local| local.scope() != Some(&here.scope)) {
            let earlier = local.scopes.iter().flat_map(|scopes| scopes.ends.iter().cloned());
            earlier.chain(local.scope_end()).for_each(|end| scopes.add(end));
        }
        let change = (here.scope != scopes.current).then(|| {
            here.is_excluded = here.scope.output == scopes.current.output
                && here.scope.filter.include == scopes.current.filter.include;
            scopes.add(here.clone());
            scopes.change_from(&here)
        });
        self.scopes = Some(scopes);
        change
    }

    /// For a scope that starts afresh, perhaps before the ends of others. All of its events from there on are new.
    pub fn begin_scope_at(&mut self, standings: &[Standing]) {
        (self.prepared_since, self.floors) = Default::default();
        if let Some((start, scopes)) = self.at(standings).scope_end().zip(self.scopes.as_mut()) {
            scopes.add(start);
        }
    }

    /// Before the stream goes back for `returning`. The ends of the scopes take the place of the floors.
    pub fn prepare_return(&mut self, returning: &Returning) {
        (self.prepared_since, self.floors) = (returning.prepared_since, Default::default());
    }

    /// Forgets the ends that no daemon could go back to.
    pub fn with_scopes_pruned(mut self) -> Self {
        let reached = self.reached();
        self.scopes.iter_mut().for_each(|scopes| scopes.prune(reached));
        self
    }

    /// Whether the stream has gone back over this event for the sake of other collections.
    #[inline]
    pub fn is_repeat(&self, id: EventId, namespace: Namespace<'_>) -> bool {
        self.scopes.as_ref().is_some_and(|scopes| {
            scopes.ends.last().is_some_and(|last| last.time >= id.ts) && scopes.is_repeat(id, namespace)
        })
    }

    /// The current scope, if it ended here.
    fn scope_end(&self) -> Option<ScopeEnd> {
        let Resumption::From(standings) = self.resumption() else { return None };
        let positions = standings.iter().map(|standing| (standing.number, standing.position));
        Some(ScopeEnd {
            scope: self.scope()?.clone(),
            time: standings.iter().map(|standing| standing.position.touched()).max()?,
            positions: positions.filter(|_| self.unit.is_none()).collect(),
            prepared_since: self.prepared_since,
            was_copying: self.snapshots.is_busy(),
            is_excluded: false,
        })
    }
}

impl Scopes {
    /// Of two ends of one scope the later is kept.
    fn add(&mut self, mut new: ScopeEnd) {
        if let Some(index) = self.ends.iter().position(|end| end.scope == new.scope) {
            if self.ends[index].time > new.time {
                return;
            }
            // Within one transaction, the time does not tell which has come further.
            let old = self.ends.remove(index);
            for (shard, position) in &mut new.positions {
                *position = old.position_in(*shard).map_or(*position, |old| old.or_later(*position));
            }
        }
        self.ends.insert(self.ends.partition_point(|end| end.time <= new.time), new);
    }

    fn ends_of<'a>(&'a self, output: &'a OutputName) -> impl DoubleEndedIterator<Item = &'a ScopeEnd> {
        self.ends.iter().filter(move |end| end.scope.output == *output)
    }

    /// `here` is the end of the scope that was current until now.
    fn change_from(&self, here: &ScopeEnd) -> ScopeChange {
        let Scope { output, filter } = &self.current;
        let ends = Vec::from_iter(self.ends_of(output));
        let (mut patterns, mut missed) = (Vec::new(), Vec::new());
        for (index, end) in ends.iter().enumerate().filter(|(_, end)| !end.is_excluded && end.is_behind(here))
        {
            let later = Vec::from_iter(ends[index + 1..].iter().map(|later| &later.scope.filter));
            let left_there = overlap::watched_by_both(filter, &end.scope.filter, &later);
            if !left_there.is_empty() {
                patterns.extend(left_there);
                missed.push(*end);
            }
        }
        let starts = || missed.iter().copied().chain([here]);
        let shares_any =
            |end: &&ScopeEnd| !overlap::watched_by_both(filter, &end.scope.filter, &[]).is_empty();
        let was_copied = |end: &&ScopeEnd| end.scope == self.current && !end.was_copying;
        ScopeChange {
            is_unrelated: !ends.iter().any(shares_any),
            misses_snapshots: here.scope.output != *output && !ends.iter().any(was_copied),
            returning: (!missed.is_empty()).then(|| Returning {
                patterns,
                // An unknown time sorts first, and so makes the whole unknown.
                since: starts().map(ScopeEnd::earliest).min().flatten(),
                prepared_since: starts().filter_map(|end| end.prepared_since).min(),
                was_copying: missed.iter().any(|end| end.was_copying),
            }),
        }
    }

    fn is_repeat(&self, id: EventId, namespace: Namespace<'_>) -> bool {
        let ends = || self.ends_of(&self.current.output);
        let watchers = || ends().filter(|end| end.scope.filter.watches(namespace));
        // A collection that nobody has watched before, or that was excluded, starts where the stream had come to.
        let is_new = || watchers().next_back().is_none_or(|end| end.is_excluded);
        watchers().any(|end| end.has_passed(id)) || (is_new() && ends().any(|end| end.has_passed(id)))
    }

    fn prune(&mut self, reached: Timestamp) {
        // Another Kafka cluster keeps a checkpoint of its own.
        if let OutputName::Kafka { cluster: live, .. } = &self.current.output {
            let is_elsewhere =
                |output: &OutputName| matches!(output, OutputName::Kafka { cluster, .. } if cluster != live);
            self.ends.retain(|end| !is_elsewhere(&end.scope.output));
        }
        // Until the stream has passed them all, each end has a say in what is a repeat.
        if self.ends.iter().all(|end| end.time <= reached) {
            for index in (0..self.ends.len()).rev() {
                let Scope { output, filter } = &self.ends[index].scope;
                let later = self.ends[index + 1..].iter().map(|end| &end.scope).chain([&self.current]);
                let later = Vec::from_iter(later.filter(|it| it.output == *output).map(|it| &it.filter));
                if overlap::watched_by_both(filter, filter, &later).is_empty() {
                    self.ends.remove(index);
                }
            }
        }
        let size = |end: &ScopeEnd| serde_json::to_vec(end).map_or(0, |json| json.len());
        let mut bytes: usize = self.ends.iter().map(size).sum();
        while bytes > MAX_ENDS_BYTES && self.ends[0].time <= reached {
            bytes -= size(&self.ends.remove(0));
        }
    }
}

impl ScopeEnd {
    fn earliest(&self) -> Option<Timestamp> {
        self.positions.iter().map(|(_, position)| position.ts()).min()
    }

    fn is_behind(&self, other: &Self) -> bool {
        self.time < other.time || (self.time == other.time && self.positions != other.positions)
    }

    fn position_in(&self, shard: u32) -> Option<Position> {
        self.positions.iter().find(|(number, _)| *number == shard).map(|&(_, position)| position)
    }

    fn has_passed(&self, id: EventId) -> bool {
        match self.position_in(id.shard) {
            Some(position) => position.first_pending(id.ts).is_none_or(|first| id.index < first),
            // That shard had been read to its end and removed, or had yet to be added.
            None => self.earliest().is_some_and(|earliest| id.ts < earliest),
        }
    }
}
