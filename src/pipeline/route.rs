//! The first stage: decides which events are published, and by which route.

use std::rc::Rc;
use std::sync::Arc;

use tracing::{error, warn};

use super::enriched::{FailedAt, RoutedEvent};
use crate::code::Code;
use crate::config::{Format, Framing, OnDrop, Settings};
use crate::event::{Change, Event, Filter, Namespace, SourceEvent};
use crate::failure::{Failure, Result};
use crate::format::key;
use crate::outbox::OnUpdate;
use crate::runtime::LogThrottle;
use crate::sink::{Destination, Route, Routes};
use crate::state::Checkpoint;

pub struct EventRouter<'a> {
    filter: &'a Filter,
    routes: Routes<'a>,
    /// Whether a sweep deletes the documents of a dropped collection.
    mirrors_drops: bool,
    /// Whether a record of a rename names only one collection, and is printed for each that is watched.
    prints_each_end: bool,
    outbox_throttle: LogThrottle,
}

impl<'s> EventRouter<'s> {
    pub fn new(settings: &'s Settings, can_sweep: bool) -> Self {
        Self {
            filter: &settings.decoder.filter,
            routes: Routes::new(settings),
            mirrors_drops: can_sweep && settings.on_drop == OnDrop::Mirror,
            prints_each_end: settings.format != Format::ChangeEvent && settings.framing() == Framing::Lines,
            outbox_throttle: LogThrottle::default(),
        }
    }

    /// Leaves out what the rules or the format have no record for, and what the output has had under an earlier scope
    /// of the `checkpoint`. It ends early at an event that is to stop the stream.
    pub fn route_changes<'a>(
        &mut self,
        events: &'a [SourceEvent<'a>],
        checkpoint: &Checkpoint,
    ) -> (Vec<RoutedEvent<'a>>, Option<FailedAt>) {
        let mut routed = Vec::with_capacity(events.len());
        for SourceEvent { event, pre_image } in events {
            let is_repeat = checkpoint.is_repeat(event.id, event.namespace);
            let (route, second_destination) = match event.change {
                Change::Rename { to, .. } => match self.route_rename(event, to, checkpoint) {
                    [Some(source), Some(target)] if self.prints_each_end => {
                        routed.push(RoutedEvent {
                            event,
                            pre_image,
                            route: source,
                            second_destination: None,
                        });
                        (Some(target), None)
                    }
                    ends => with_second_destination(event, ends),
                },
                _ if is_repeat => continue,
                _ => (Some(self.routes.get(event.namespace)).filter(|route| route.takes(event)), None),
            };
            match route {
                Some(route) => routed.push(RoutedEvent { event, pre_image, route, second_destination }),
                None if !is_repeat && matches!(event.change, Change::Drop | Change::Rename { .. }) => {
                    self.warn_if_not_representable(event)
                }
                None if !is_repeat
                    && matches!(event.change, Change::Update { .. } | Change::Replace { .. }) =>
                {
                    if let Err(failure) = self.report_if_outbox(event) {
                        return (routed, Some(FailedAt { event: event.id, failure }));
                    }
                }
                None => {}
            }
        }
        (routed, None)
    }

    /// The events are of one collection, which gets a snapshot only if its inserts are published.
    pub fn route_snapshot<'a>(&mut self, events: &'a [SourceEvent<'a>]) -> Vec<RoutedEvent<'a>> {
        let Some(route) = events.first().map(|first| self.routes.get(first.event.namespace)) else {
            return Vec::new();
        };
        let matching =
            events.iter().filter(|it| it.event.change.document().is_none_or(|it| route.plan.matches(it)));
        let routed = matching.map(|SourceEvent { event, pre_image }| RoutedEvent {
            event,
            pre_image,
            route: Rc::clone(&route),
            second_destination: None,
        });
        routed.collect()
    }

    /// A rename empties one collection and replaces another, so the topic of each that is watched gets it.
    #[cold]
    fn route_rename(
        &mut self,
        rename: &Event<'_>,
        to: Namespace<'_>,
        checkpoint: &Checkpoint,
    ) -> [Option<Rc<Route>>; 2] {
        [rename.namespace, to].map(|end| {
            let is_due = self.filter.watches(end) && !checkpoint.is_repeat(rename.id, end);
            Some(self.routes.get(end)).filter(|route| is_due && route.takes(rename))
        })
    }

    /// An outbox is meant to be only appended to, so a change to one of its documents is a message that nobody gets.
    fn report_if_outbox(&mut self, event: &Event<'_>) -> Result<()> {
        let Some(on_update) = self.routes.get(event.namespace).plan.outbox.as_ref().map(|it| it.on_update)
        else {
            return Ok(());
        };
        if on_update != OnUpdate::Fatal && !self.outbox_throttle.is_due() {
            return Ok(());
        }
        let (id, ns, operation) = (event.id, event.namespace.full_name(), event.change.operation());
        let cause = format!(
            "the {operation} of {} in the outbox {} (event {id}) is not published, as only inserts are",
            key::shown(event),
            event.namespace
        );
        match on_update {
            OnUpdate::Warn => warn!(code = %Code::OutboxDocumentChanged, ns, event = %id, "{cause}"),
            OnUpdate::Error => error!(code = %Code::OutboxDocumentChanged, ns, event = %id, "{cause}"),
            OnUpdate::Fatal => {
                let fix = "to go on without it, set the outbox's collection.op.invalid.behavior to warn";
                return Err(Failure::fatal(Code::OutboxDocumentChanged, cause, fix)
                    .with_ns(ns)
                    .with_event(id.to_string()));
            }
        }
        Ok(())
    }

    #[cold]
    fn warn_if_not_representable(&mut self, Event { id, namespace, change, .. }: &Event<'_>) {
        let route = self.routes.get(*namespace);
        if route.plan.keeps(change.operation()) && !(self.mirrors_drops && route.is_mirror()) {
            let target =
                if let Change::Rename { to, .. } = change { format!(" to {to}") } else { String::new() };
            warn!(
                code = %Code::EventNotRepresentable,
                ns = namespace.full_name(),
                event = %id,
                "the {} of {namespace}{target} (event {id}) has no record in this format, so consumers will not learn \
                 of it",
                change.operation()
            );
        }
    }
}

/// The route of a rename, and the topic of its target if that is another one.
fn with_second_destination(
    rename: &Event<'_>,
    [source, target]: [Option<Rc<Route>>; 2],
) -> (Option<Rc<Route>>, Option<Arc<Destination>>) {
    let second = source.as_ref().zip(target.as_ref()).and_then(|(source, target)| {
        (target.destination.unique_name() != source.destination.unique_name()).then(|| {
            Arc::new(Destination {
                namespace: rename.namespace.full_name(),
                ..Destination::clone(&target.destination)
            })
        })
    });
    (source.or(target), second)
}
