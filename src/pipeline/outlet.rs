//! Where decoded events leave the reader: each is placed, redacted, formatted and queued.

use std::rc::Rc;
use std::sync::Arc;

use tracing::warn;

use super::encode::{Encoded, Encoder, Publication};
use super::queue::Sender;
use super::routes::{Route, Routes};
use super::stop::not_understood;
use crate::admin::Progress;
use crate::checkpoint::{Checkpoint, Standing, Unit};
use crate::config::Settings;
use crate::event::{Change, Cut, DocumentKey, Event, Images, Namespace, Timestamp};
use crate::failure::{Failure, Result};
use crate::oplog::DecodeError;
use crate::route::{RecordValue, Redacted, Redaction, place};
use crate::sink::Destination;
use crate::snapshot::Snapshots;

pub struct Outlet<'a> {
    settings: &'a Settings,
    routes: Routes<'a>,
    encoder: Encoder<'a>,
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
            encoder: Encoder::new(settings, progress),
            queue,
            standings,
            prepared_since: queued.prepared_since,
            snapshots: queued.snapshots.clone(),
            unit: queued.unit.clone(),
            queued,
        }
    }

    /// `None` if the rules or the format leave this event out.
    #[inline]
    pub fn route(&mut self, event: &Event<'_>) -> Option<Rc<Route>> {
        let route = match event.change {
            Change::Rename { to, .. } => {
                self.route_at(event, event.namespace).or_else(|| self.route_at(event, to))
            }
            _ => Some(self.routes.get(event.namespace)).filter(|route| takes(route, event)),
        };
        if route.is_none() && matches!(event.change, Change::Drop | Change::Rename { .. }) {
            self.warn_if_formless(event);
        }
        route
    }

    pub fn route_of(&mut self, namespace: Namespace<'_>) -> Rc<Route> {
        self.routes.get(namespace)
    }

    #[cold]
    fn warn_if_formless(&mut self, event: &Event<'_>) {
        let Event { id, namespace, change, .. } = event;
        if self.routes.get(*namespace).plan.keeps(change.operation()) {
            let target =
                if let Change::Rename { to, .. } = change { format!(" to {to}") } else { String::new() };
            warn!(
                "the {} of {namespace}{target} (event {id}) has no record in this format, so consumers will not learn of it",
                change.operation()
            );
        }
    }

    /// A rename empties one collection and replaces another, so the topic of each that is watched gets it.
    fn route_at(&mut self, rename: &Event<'_>, end: Namespace<'_>) -> Option<Rc<Route>> {
        Some(self.routes.get(end))
            .filter(|route| self.settings.decoder.filter.watches(end) && takes(route, rename))
    }

    /// `exact` are the images that pre-images give, whether or not they are among the published `images`.
    #[inline]
    pub async fn publish(
        &mut self,
        event: &Event<'_>,
        images: Images<'_>,
        exact: Images<'_>,
        route: &Route,
    ) -> Result<()> {
        let unreadable = |error: DecodeError| not_understood(event.id, event.namespace, &error);
        let (placement, left) =
            place(event, exact, &route.plan.spread).map_err(|error| unreadable(error.into()))?;
        if route.plan.value == RecordValue::Document
            && matches!(event.change, Change::Update { .. })
            && images.after.is_none()
            && left.is_none()
        {
            // The document is gone, and the event that says so is still to come, but not to a partition that it left.
            return Ok(());
        }
        let also_to = self.other_end(event, route);
        let mut publication = Publication { event, images, route, placement, left, also_to };

        let (redacted, redacted_event);
        if let Some(redaction) = &route.plan.redaction {
            check_key(redaction, event)?;
            redacted = Redacted::new(redaction, event, images).map_err(|error| unreadable(error.into()))?;
            redacted_event = redacted.event(event).map_err(unreadable)?;
            publication.event = redacted_event.as_ref().unwrap_or(event);
            publication.images = redacted.images();
        }
        while self.encoder.encode(&publication).map_err(|error| unreadable(error.into()))?
            == Encoded::NeedsNewBatch
        {
            self.enqueue(self.checkpoint().rewound_to(event.id.before())).await;
        }
        Ok(())
    }

    fn other_end(&mut self, event: &Event<'_>, route: &Route) -> Option<Arc<Destination>> {
        let Change::Rename { to, .. } = event.change else { return None };
        let target =
            self.route_at(event, to).filter(|target| target.destination.topic != route.destination.topic)?;
        Some(Arc::new(Destination {
            namespace: event.namespace.full_name(),
            ..Destination::clone(&target.destination)
        }))
    }

    pub fn reserve(&mut self, bytes: usize) {
        self.encoder.move_into(self.queue.buffer(bytes));
    }

    pub fn unflushed_bytes(&self) -> usize {
        self.encoder.bytes()
    }

    /// Queues what has been published. All before the standings must have been. Returns whether anything was new.
    pub async fn flush(&mut self) -> bool {
        self.enqueue(self.checkpoint()).await
    }

    /// Like [`flush`](Self::flush), for a checkpoint that others wait for.
    pub async fn commit(&mut self) {
        self.queued = self.checkpoint();
        self.queue.send(self.encoder.take(), self.queued.clone(), true).await;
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
            self.queue.send(self.encoder.take(), checkpoint, false).await;
        }
        is_new
    }
}

#[inline]
fn takes(route: &Route, event: &Event<'_>) -> bool {
    let only_documents = route.envelope.is_some() || route.plan.value == RecordValue::Document;
    route.plan.keeps(event.change.operation()) && (!only_documents || event.change.key().is_some())
}

/// Rules on `_id` are refused at start. A shard key is known only from the entries.
fn check_key(redaction: &Redaction, event: &Event<'_>) -> Result<()> {
    match event.change.key() {
        Some(DocumentKey::Fields(key)) if redaction.touches(key).unwrap_or(true) => Err(Failure::lasting(
            format!(
                "a rule for {} would change its document key, which has a shard key in it",
                event.namespace
            ),
            "keep the shard key's fields, and neither drop nor hash them; nothing is lost",
        )),
        _ => Ok(()),
    }
}
