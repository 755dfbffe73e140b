//! How a checkpoint records a change of [`Scope`].

use super::checkpoint::Checkpoint;
use super::scope::{OutputName, PublishedPositions, Returning, Scope, ScopeChange, ScopeEnd, Scopes};
use crate::event::{EventId, Namespace};

impl Checkpoint {
    /// `None` if the checkpoint is new, or was written by a release that stored no scope.
    pub fn scope(&self) -> Option<&Scope> {
        self.scopes.as_ref().map(Scopes::current)
    }

    /// Records that the checkpoint was read from the Kafka cluster `live`, and is therefore valid for it. The
    /// checkpoint may name that cluster by another address, or may name the cluster that `live` mirrors.
    pub fn found_in(mut self, live: &str) -> Self {
        for scope in self.scopes.iter_mut().flat_map(Scopes::all_mut) {
            if let OutputName::Kafka { cluster, .. } = &mut scope.output {
                live.clone_into(cluster);
            }
        }
        self
    }

    /// Makes `scope` the current one. `local` is the checkpoint in the state directory, over which this checkpoint may
    /// have been chosen. If `local` has another scope, it still records how far that scope was published.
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
        let is_same_directory = local.as_ref().is_some_and(|(_, end)| end.scope == here.scope);
        if let Some((local, end)) = local.filter(|_| !is_same_directory) {
            scopes.learn_from(local.scopes.as_ref()?, end);
        }
        (here.scope != scope).then(|| scopes.change(here, scope, is_same_directory))
    }

    /// Call it before the stream starts afresh, or goes back for `returning`. The merge positions are dropped, because
    /// the ends of the scopes now say which events are repeats.
    pub fn prepare_jump(&mut self, returning: Option<&Returning>) {
        let published = self.published().filter(|_| returning.is_some());
        self.scopes.iter_mut().for_each(|scopes| scopes.go_back_from(published.clone()));
        self.prepared_since = returning.and_then(|returning| returning.prepared_since);
        self.merge_positions.clear();
    }

    /// Forgets the ends of earlier scopes that no daemon could go back to.
    pub fn prune_scopes(&mut self) {
        let reached = self.reached();
        self.scopes.iter_mut().for_each(|scopes| scopes.prune(reached));
    }

    /// Whether this event is to be left out, because the stream has gone back over it only for the sake of other
    /// collections.
    #[inline]
    pub fn is_repeat(&self, id: EventId, namespace: Namespace<'_>) -> bool {
        self.scopes.as_ref().is_some_and(|scopes| scopes.is_repeat(id, namespace))
    }

    /// `None` until a session has connected to the deployment.
    fn published(&self) -> Option<PublishedPositions> {
        PublishedPositions::new(&self.positions(), self.task.is_some())
    }

    /// The end that the current scope would have at this checkpoint. A position that was set by hand gives none,
    /// because nothing was published there.
    fn scope_end(&self) -> Option<ScopeEnd> {
        Some(ScopeEnd::new(
            self.scope()?.clone(),
            self.published()?,
            self.prepared_since,
            self.snapshots.is_busy(),
        ))
    }
}
