//! What a consumer of stdout is told after a gap. Stdout cannot be swept, so each collection's snapshot has markers, and
//! a collection that the snapshot no longer finds gets a `drop`.

use std::rc::Rc;

use tracing::warn;

use super::enriched::RoutedEvent;
use crate::code::Code;
use crate::config::{Framing, Settings};
use crate::event::{Change, EventBatch, Namespace, SourceEvent, Timestamp};
use crate::runtime::LogThrottle;
use crate::sink::Route;
use crate::snapshot::drop_batch;
use crate::state::{AfterGap, Checkpoint, CollectionSelector, MAX_PRINTED_COLLECTIONS, PrintedCollections};

pub struct PrintedTracker<'a> {
    settings: &'a Settings,
    /// It is false for topics, and in a replay.
    is_needed: bool,
    throttle: LogThrottle,
}

impl<'a> PrintedTracker<'a> {
    pub fn new(settings: &'a Settings, takes_snapshots: bool) -> Self {
        let is_needed = takes_snapshots && settings.framing() == Framing::Lines;
        Self { settings, is_needed, throttle: LogThrottle::default() }
    }

    /// Call it before any snapshot begins.
    pub fn note_new_gap(&self, checkpoint: &mut Checkpoint) {
        if std::mem::take(&mut checkpoint.snapshots.follows_new_gap) && self.is_needed {
            checkpoint.printed.note_gap();
        }
    }

    pub fn note_changes(&mut self, events: &[RoutedEvent<'_>], printed: &mut PrintedCollections) {
        if !self.is_needed {
            return;
        }
        let mut latest: Option<&Rc<Route>> = None;
        for RoutedEvent { event, route, .. } in events {
            let name = &route.destination.namespace;
            if matches!(event.change, Change::Drop | Change::Rename { .. }) {
                printed.note_drop(name);
                latest = None;
            } else if event.change.key().is_some()
                && latest.replace(route).is_none_or(|latest| !Rc::ptr_eq(latest, route))
                && !printed.note_event(name)
                && self.throttle.is_due()
            {
                warn_of_full_list(name);
            }
        }
    }

    /// For a page or a marker.
    pub fn note_snapshot(&mut self, batch: &EventBatch, printed: &mut PrintedCollections) {
        let Some(SourceEvent { event, .. }) = batch.events().first().filter(|_| self.is_needed) else {
            return;
        };
        let name = event.namespace.full_name();
        if matches!(event.change, Change::SnapshotBegin) {
            printed.note_snapshot(&name);
        } else if event.change.key().is_some() && !printed.note_event(&name) && self.throttle.is_due() {
            warn_of_full_list(&name);
        }
    }

    /// Once the snapshot after a gap has ended, the drops of the collections that it has not met.
    pub fn drops_after_gap(&self, checkpoint: &mut Checkpoint, time: Timestamp) -> Vec<EventBatch> {
        if !checkpoint.printed.follows_gap() || checkpoint.snapshots.is_busy() {
            return Vec::new();
        }
        let AfterGap { mut dropped, made_again } = checkpoint.printed.end_gap();
        made_again.into_iter().for_each(|name| _ = checkpoint.snapshots.add(CollectionSelector::Named(name)));
        dropped.retain(|name| {
            let namespace = Namespace::parse(name.as_bytes());
            self.settings.publishes_inserts(namespace)
                && Route::new(self.settings, namespace).tells_of("drop")
        });
        (1..).zip(dropped).map(|(sequence, name)| drop_batch(name, time, sequence)).collect()
    }
}

#[cold]
fn warn_of_full_list(name: &str) {
    warn!(
        code = %Code::TooManyCollections,
        ns = name,
        "more than {MAX_PRINTED_COLLECTIONS} collections have been printed, so {} would get no drop if it were dropped \
         during a gap",
        Namespace::parse(name.as_bytes())
    );
}
