//! Stops the stream before the first change that a filter would judge otherwise than the server does, by a collation.
//!
//! The checks at start see only the collections that exist then. This one is for those that are created later.

use std::collections::HashSet;
use std::sync::Arc;

use super::enriched::{FailedAt, RoutedEvent};
use crate::config::Settings;
use crate::failure::Result;
use crate::sink::Route;
use crate::snapshot::Collections;
use crate::state::CollectionSelector;

#[derive(Default)]
pub struct CollationCheck {
    /// `None` if no rule filters, and in a replay, which has no server to ask.
    collections: Option<Arc<dyn Collections>>,
    passed: HashSet<String>,
}

impl CollationCheck {
    pub fn new(settings: &Settings, collections: &Arc<dyn Collections>) -> Self {
        let is_needed = settings.rules.list.iter().any(|rule| rule.filter.is_some());
        Self { collections: is_needed.then(|| Arc::clone(collections)), passed: HashSet::new() }
    }

    /// Takes off the first event that fails, and all after it.
    pub async fn check(&mut self, events: &mut Vec<RoutedEvent<'_>>) -> Option<FailedAt> {
        let collections = self.collections.as_deref()?;
        for (index, RoutedEvent { event, route, .. }) in events.iter().enumerate() {
            let name = &route.destination.namespace;
            if route.plan.depends_on_collation()
                && event.change.key().is_some()
                && !self.passed.contains(name)
            {
                if let Err(failure) = check_collection(collections, route).await {
                    let failed = FailedAt { event: event.id, failure };
                    events.truncate(index);
                    return Some(failed);
                }
                self.passed.insert(name.clone());
            }
        }
        None
    }

    /// After a drop or a rename, a name may be another collection's.
    pub fn forget(&mut self) {
        self.passed.clear();
    }
}

async fn check_collection(collections: &dyn Collections, route: &Route) -> Result<()> {
    let selector = CollectionSelector::Named(route.destination.namespace.clone());
    collections
        .list_uncommitted(&selector)
        .await?
        .iter()
        .try_for_each(|it| route.plan.check_collation(it, false))
}
