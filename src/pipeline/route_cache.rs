//! What is worked out once for each namespace, rather than for each event.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use crate::config::{Format, Settings, Unmatched};
use crate::event::{Event, Namespace};
use crate::failure::Result;
use crate::format::debezium::Envelope;
use crate::route::{Plan, RecordValue, UnconfirmedPattern};
use crate::sink::Destination;

const MAX_KNOWN_NAMESPACES: usize = 10_000;

pub struct Route {
    pub plan: Plan,
    pub destination: Arc<Destination>,
    /// For the Debezium format.
    pub envelope: Option<Envelope>,
    /// The patterns that may have been meant for this collection, when the route was made.
    pub unconfirmed: Vec<UnconfirmedPattern>,
}

impl Route {
    /// Whether the rules keep the event, and the format has a record for it.
    #[inline]
    pub fn takes(&self, event: &Event<'_>) -> bool {
        let only_documents = self.envelope.is_some() || self.plan.value == RecordValue::Document;
        self.plan.keeps(event.change.operation()) && (!only_documents || event.change.key().is_some())
    }

    /// It is checked for each event, as the account may not have been able to list the collection at start.
    #[inline]
    pub fn check_spelling(&self, unmatched: &Unmatched) -> Result<()> {
        let namespace = || Namespace::parse(self.destination.namespace.as_bytes());
        self.unconfirmed.iter().try_for_each(|pattern| unmatched.check_confirmed(pattern, namespace()))
    }
}

pub struct Routes<'a> {
    settings: &'a Settings,
    known: HashMap<Vec<u8>, Rc<Route>>,
    name: Vec<u8>,
    /// Most events are for the same namespace as the one before.
    latest: Option<(Vec<u8>, Rc<Route>)>,
}

impl<'a> Routes<'a> {
    pub fn new(settings: &'a Settings) -> Self {
        Self { settings, known: HashMap::new(), name: Vec::new(), latest: None }
    }

    #[inline]
    pub fn get(&mut self, namespace: Namespace<'_>) -> Rc<Route> {
        self.name.clear();
        namespace.write_full_name(&mut self.name);
        match &self.latest {
            Some((name, route)) if *name == self.name => Rc::clone(route),
            _ => self.switch_to(namespace),
        }
    }

    fn switch_to(&mut self, namespace: Namespace<'_>) -> Rc<Route> {
        let is_new = !self.known.contains_key(&self.name);
        // The known routes may list a pattern as unconfirmed that this collection shows to be right.
        if is_new && (self.settings.unmatched.note(namespace) || self.known.len() >= MAX_KNOWN_NAMESPACES) {
            self.known.clear();
        }
        let route =
            self.known.entry(self.name.clone()).or_insert_with(|| Rc::new(route(self.settings, namespace)));
        Rc::clone(&self.latest.insert((self.name.clone(), Rc::clone(route))).1)
    }
}

fn route(settings: &Settings, namespace: Namespace<'_>) -> Route {
    let plan = settings.rules.plan(namespace);
    let topic = settings.topics.topic(namespace, plan.topic.as_ref());
    let envelope = (settings.format == Format::Debezium)
        .then(|| Envelope::new(&settings.name, &topic, namespace, settings.schemas));
    let destination = Destination {
        contested: settings.topics.contested(namespace, plan.topic.as_ref()),
        topic,
        namespace: namespace.full_name(),
        gets_partial_updates: namespace.coll.is_some()
            && plan.keeps("update")
            && settings.images.leaves_partial_updates(),
        key_schema_bytes: envelope.as_ref().map_or(0, Envelope::key_schema_bytes),
    };
    let unconfirmed = settings.unmatched.patterns_near(namespace, &settings.rules);
    Route { plan, destination: Arc::new(destination), envelope, unconfirmed }
}
