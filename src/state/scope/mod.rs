//! What a checkpoint's position is good for: the collections that were watched, and where the events of each went.
//!
//! A position says nothing of other collections or other topics. So when a daemon with another scope goes on from a
//! checkpoint, the checkpoint remembers where the earlier scope ended. A daemon that later publishes those collections
//! again goes back there, and leaves out the events that consumers have had meanwhile. Two streams that share a name
//! by mistake then lose nothing, and need not be told from one stream whose `--include` is changed and changed back.

mod ends;
mod overlap;
mod reach;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

use self::ends::ScopeEnd;
pub(super) use self::ends::Scopes;
pub use self::reach::Reach;
use super::Checkpoint;
use crate::event::{EventId, Filter, Namespace, Pattern, Timestamp};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    pub output: OutputName,
    pub filter: Filter,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum OutputName {
    Stdout,
    Kafka {
        cluster: String,
        /// The template of `--topic`.
        topic: String,
        /// The templates that rules set. The last that matches wins.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        rules: Vec<(Pattern, String)>,
    },
}

/// What a daemon must make good, as its scope is not the checkpoint's. The patterns in it may match more than needed.
#[derive(Debug, PartialEq, Eq)]
pub struct ScopeChange {
    /// This stream has never sent any of the daemon's collections to where the daemon sends it.
    pub is_unrelated: bool,
    /// Collections whose snapshots went to another output or topic.
    pub rerouted: Vec<Pattern>,
    /// Collections that were published once, and then excluded by what may have been another stream. Their missed
    /// events may have been hidden on purpose, so only a copy can bring consumers up to date.
    pub readmitted: Vec<Pattern>,
    pub returning: Option<Returning>,
}

/// Collections that were published once, and whose later events consumers have missed.
#[derive(Debug, PartialEq, Eq)]
pub struct Returning {
    pub patterns: Vec<Pattern>,
    /// Where to read the oplog from. `None` if the stream is or was divided by shard, and so cannot go back.
    pub since: Option<Timestamp>,
    pub prepared_since: Option<Timestamp>,
    /// A snapshot of them may have been left unfinished.
    pub was_copying: bool,
}

impl Scope {
    /// Whether both watch this collection, and send its events to the same place.
    fn shares(&self, other: &Self, namespace: Namespace<'_>) -> bool {
        self.filter.watches(namespace)
            && other.filter.watches(namespace)
            && self.output.cluster() == other.output.cluster()
            && self.output.topic_of(namespace) == other.output.topic_of(namespace)
    }

    /// The patterns besides the includes that decide what becomes of a collection.
    fn boundaries(&self) -> [Vec<&Pattern>; 2] {
        let routed = self.output.rules().iter().map(|(pattern, _)| pattern);
        [self.filter.exclude.iter().collect(), routed.collect()]
    }
}

impl OutputName {
    fn cluster(&self) -> Option<&str> {
        if let Self::Kafka { cluster, .. } = self { Some(cluster) } else { None }
    }

    fn rules(&self) -> &[(Pattern, String)] {
        if let Self::Kafka { rules, .. } = self { rules } else { &[] }
    }

    fn topic_of(&self, namespace: Namespace<'_>) -> Option<&str> {
        let Self::Kafka { topic, rules, .. } = self else { return None };
        Some(rules.iter().rfind(|(pattern, _)| pattern.matches(namespace)).map_or(topic, |(_, topic)| topic))
    }
}

impl Checkpoint {
    /// `None` if it is new, or of a release that kept no scope.
    pub fn scope(&self) -> Option<&Scope> {
        self.scopes.as_ref().map(Scopes::current)
    }

    /// For a checkpoint that was read from this Kafka cluster, and so is good for it. The cluster may have been known
    /// by another address, or be a mirror of the one that the checkpoint names.
    pub fn found_in(mut self, live: &str) -> Self {
        for scope in self.scopes.iter_mut().flat_map(Scopes::all_mut) {
            if let OutputName::Kafka { cluster, .. } = &mut scope.output {
                live.clone_into(cluster);
            }
        }
        self
    }

    /// Makes `scope` the current one. `local` is the checkpoint in the state folder, which this one may have been
    /// preferred to: if that was reached with another scope, it still tells how far that scope has come.
    pub fn enter_scope(&mut self, scope: Scope, local: Option<&Self>) -> Option<ScopeChange> {
        let local = local.and_then(|local| Some((local, local.scope_end()?)));
        let Some(here) = self.scope_end() else {
            let was_set_for_another = self.scope().is_some_and(|moved| *moved != scope);
            match local.filter(|(_, end)| was_set_for_another && end.scope == scope) {
                Some((own, _)) => self.clone_from(own),
                None => self.scopes = Some(Scopes::new(scope)),
            }
            return None;
        };
        let scopes = self.scopes.as_mut()?;
        let is_same_folder = local.as_ref().is_some_and(|(_, end)| end.scope == here.scope);
        if let Some((local, end)) = local.filter(|_| !is_same_folder) {
            scopes.learn_from(local.scopes.as_ref()?, end);
        }
        (here.scope != scope).then(|| scopes.change(here, scope, is_same_folder))
    }

    /// Before the stream starts afresh, or goes back for `returning`. The ends of the scopes replace the floors.
    pub fn prepare_jump(&mut self, returning: Option<&Returning>) {
        let reach = Reach::of(self).filter(|_| returning.is_some());
        self.scopes.iter_mut().for_each(|scopes| scopes.go_back_from(reach.clone()));
        self.prepared_since = returning.and_then(|returning| returning.prepared_since);
        self.floors.clear();
    }

    /// Forgets the ends that no daemon could go back to.
    pub fn prune_scopes(&mut self) {
        let reached = self.reached();
        self.scopes.iter_mut().for_each(|scopes| scopes.prune(reached));
    }

    /// Whether the stream has gone back over this event for the sake of other collections.
    #[inline]
    pub fn is_repeat(&self, id: EventId, namespace: Namespace<'_>) -> bool {
        self.scopes.as_ref().is_some_and(|scopes| scopes.is_repeat(id, namespace))
    }

    /// The current scope, if it ended here. A position that was set by hand is no end, as nothing was published there.
    fn scope_end(&self) -> Option<ScopeEnd> {
        Some(ScopeEnd::new(
            self.scope()?.clone(),
            Reach::of(self)?,
            self.prepared_since,
            self.snapshots.is_busy(),
        ))
    }
}
