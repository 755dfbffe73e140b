//! Where decoded events leave the reader: each is routed, encoded and queued with its checkpoint.

use std::rc::Rc;
use std::sync::Arc;

use tracing::warn;

use super::encode::{Encoded, Encoder, Publication};
use super::queue::Sender;
use super::routes::{Route, Routes};
use super::stop::Stopped;
use super::waves::{self, RUN_BYTES};
use crate::admin::Progress;
use crate::checkpoint::{Checkpoint, Standing, Unit};
use crate::code::Code;
use crate::config::Settings;
use crate::event::{Change, Cut, Event, Namespace, Timestamp};
use crate::format::key;
use crate::route::RecordValue;
use crate::sink::{Destination, Records};
use crate::snapshot::Snapshots;

pub struct Outlet<'a> {
    settings: &'a Settings,
    routes: Routes<'a>,
    progress: &'a Progress,
    encoder: Encoder,
    /// The next batch. Only a chunk of a snapshot, which has one checkpoint, gives it several parts.
    unqueued: Vec<Records>,
    queue: Sender,
    queued: Checkpoint,
    /// These four are the checkpoint that holds once all that has been published is durable.
    pub standings: Vec<Standing>,
    pub prepared_since: Option<Timestamp>,
    pub snapshots: Snapshots,
    pub unit: Option<Unit>,
}

impl<'a> Outlet<'a> {
    pub fn new(
        settings: &'a Settings,
        progress: &'a Progress,
        queue: Sender,
        standings: Vec<Standing>,
        queued: Checkpoint,
    ) -> Self {
        Self {
            settings,
            routes: Routes::new(settings),
            progress,
            encoder: Encoder::new(settings),
            unqueued: Vec::new(),
            queue,
            standings,
            prepared_since: queued.prepared_since,
            snapshots: queued.snapshots.clone(),
            unit: queued.unit.clone(),
            queued,
        }
    }

    /// `None` if the rules or the format leave this event out, or the output has had it.
    #[inline]
    pub fn route(&mut self, event: &Event<'_>) -> Option<Rc<Route>> {
        let is_repeat = self.queued.is_repeat(event.id, event.namespace);
        let route = match event.change {
            Change::Rename { to, .. } => {
                self.route_at(event, event.namespace).or_else(|| self.route_at(event, to))
            }
            _ if is_repeat => None,
            _ => Some(self.routes.get(event.namespace)).filter(|route| takes(route, event)),
        };
        if route.is_none() && !is_repeat && matches!(event.change, Change::Drop | Change::Rename { .. }) {
            self.warn_if_formless(event);
        }
        route
    }

    pub fn route_of(&mut self, namespace: Namespace<'_>) -> Rc<Route> {
        self.routes.get(namespace)
    }

    /// Otherwise no copy of it is owed, and the account need not be able to read it.
    pub fn publishes_inserts(&mut self, namespace: Namespace<'_>) -> bool {
        self.settings.decoder.filter.watches(namespace) && self.routes.get(namespace).plan.keeps("insert")
    }

    #[cold]
    fn warn_if_formless(&mut self, event: &Event<'_>) {
        let Event { id, namespace, change, .. } = event;
        if self.routes.get(*namespace).plan.keeps(change.operation()) {
            let target =
                if let Change::Rename { to, .. } = change { format!(" to {to}") } else { String::new() };
            warn!(
                code = %Code::EventNotRepresentable,
                ns = namespace.full_name(),
                event = %id,
                "the {} of {namespace}{target} (event {id}) has no record in this format, so consumers will not learn of it",
                change.operation()
            );
        }
    }

    /// A rename empties one collection and replaces another, so the topic of each that is watched gets it.
    fn route_at(&mut self, rename: &Event<'_>, end: Namespace<'_>) -> Option<Rc<Route>> {
        let is_owed = self.settings.decoder.filter.watches(end) && !self.queued.is_repeat(rename.id, end);
        Some(self.routes.get(end)).filter(|route| is_owed && takes(route, rename))
    }

    /// The standings may already be beyond these events.
    pub async fn publish(&mut self, mut events: Vec<Publication<'_>>) -> Result<(), Stopped> {
        events.iter_mut().for_each(|it| it.also_to = self.other_end(it.event, it.route));
        let mut rest = events.as_slice();
        while !rest.is_empty() {
            let open = self.unqueued.pop_if(|last| last.bytes.len() < RUN_BYTES / 2).unwrap_or_default();
            for Encoded { parts, repaired, stopped } in waves::encode_next(&self.encoder, &mut rest, open) {
                repaired.into_iter().for_each(|event| self.report_repair(event));
                for part in parts {
                    self.add(part).await;
                }
                stopped.map_or(Ok(()), Err)?;
            }
        }
        Ok(())
    }

    async fn add(&mut self, part: Records) {
        let Some(first) = part.first else { return };
        if !first.is_of_snapshot() && !self.unqueued.is_empty() {
            self.enqueue(self.checkpoint().rewound_to(first.before())).await;
        }
        self.unqueued.push(part);
    }

    #[cold]
    fn report_repair(&self, event: &Event<'_>) {
        let total = self.progress.totals.repaired_events.add(1);
        warn!(
            code = %Code::InvalidUtf8,
            ns = event.namespace.full_name(),
            event = %event.id,
            total,
            "invalid UTF-8 in {} of {} was replaced with U+FFFD (event {}; such events so far: {total})",
            key::shown(event),
            event.namespace,
            event.id
        );
    }

    #[inline]
    fn other_end(&mut self, event: &Event<'_>, route: &Route) -> Option<Arc<Destination>> {
        let Change::Rename { to, .. } = event.change else { return None };
        let target = self
            .route_at(event, to)
            .filter(|target| target.destination.unique_name() != route.destination.unique_name())?;
        Some(Arc::new(Destination {
            namespace: event.namespace.full_name(),
            ..Destination::clone(&target.destination)
        }))
    }

    pub fn unflushed_bytes(&self) -> usize {
        self.unqueued.iter().map(|part| part.bytes.len()).sum()
    }

    /// Queues what has been published. All before the standings must have been. Returns whether anything was new.
    pub async fn flush(&mut self) -> bool {
        self.enqueue(self.checkpoint()).await
    }

    /// Like [`flush`](Self::flush), for a checkpoint that others wait for.
    pub async fn commit(&mut self) {
        self.queued = self.checkpoint();
        self.queue.send(std::mem::take(&mut self.unqueued), self.queued.clone(), true).await;
    }

    /// For events that will not be published after all.
    pub fn rewind_to(&mut self, cut: Cut) {
        self.queued.rewind(&mut self.standings, cut);
    }

    pub fn divided_through(&self) -> Option<Timestamp> {
        self.queued.divided_through()
    }

    fn checkpoint(&self) -> Checkpoint {
        let mut checkpoint = self.queued.at(&self.standings).owing(self.snapshots.clone());
        checkpoint.unit.clone_from(&self.unit);
        checkpoint.with_prepared_since(self.prepared_since)
    }

    async fn enqueue(&mut self, checkpoint: Checkpoint) -> bool {
        let is_new = checkpoint != self.queued;
        if is_new {
            self.queued = checkpoint.clone();
            self.queue.send(std::mem::take(&mut self.unqueued), checkpoint, false).await;
        }
        is_new
    }
}

#[inline]
fn takes(route: &Route, event: &Event<'_>) -> bool {
    let only_documents = route.envelope.is_some() || route.plan.value == RecordValue::Document;
    route.plan.keeps(event.change.operation()) && (!only_documents || event.change.key().is_some())
}
