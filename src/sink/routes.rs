//! What is worked out once for each namespace, rather than for each event.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use super::records::Destination;
use crate::config::{Format, Framing, OnDrop, Settings, Unmatched};
use crate::event::{Change, Event, Images, Namespace};
use crate::failure::Result;
use crate::format::debezium::Envelope;
use crate::format::key::{self, RecordKey};
use crate::format::{Json, JsonMode, change_event};
use crate::raw::Malformed;
use crate::route::{Plan, RecordValue, UnconfirmedPattern};

const MAX_KNOWN_NAMESPACES: usize = 10_000;

pub struct Route {
    pub plan: Plan,
    pub destination: Arc<Destination>,
    /// For the Debezium format.
    pub envelope: Option<Envelope>,
    /// The patterns that may have been meant for this collection, when the route was made.
    pub unconfirmed: Vec<UnconfirmedPattern>,
    /// Whether the format has a record for a drop and a rename.
    has_drop_records: bool,
}

impl Route {
    pub fn new(settings: &Settings, namespace: Namespace<'_>) -> Self {
        let plan = settings.rules.plan(namespace);
        let topic = settings.topics.topic(namespace, plan.topic.as_ref());
        let envelope = (settings.format == Format::Debezium)
            .then(|| Envelope::new(&settings.name, &topic, namespace, settings.schemas));
        let destination = Destination {
            contested: settings.topics.contested(namespace, plan.topic.as_ref()),
            topic,
            stream: settings.name.clone(),
            namespace: namespace.full_name(),
            gets_partial_updates: namespace.coll.is_some()
                && plan.keeps("update")
                && settings.images.leaves_partial_updates(),
            key_schema_bytes: envelope.as_ref().map_or(0, Envelope::key_schema_bytes),
        };
        let unconfirmed = settings.unmatched.patterns_near(namespace, &settings.rules);
        let has_drop_records = match envelope {
            Some(_) => settings.framing() == Framing::Lines && settings.on_drop == OnDrop::Mirror,
            None => plan.value == RecordValue::Event,
        };
        Self { plan, destination: Arc::new(destination), envelope, unconfirmed, has_drop_records }
    }

    /// Whether the rules keep the event, and the format has a record for it.
    #[inline]
    pub fn takes(&self, event: &Event<'_>) -> bool {
        match event.change {
            Change::Drop | Change::Rename { .. } => self.tells_of(event.change.operation()),
            _ => {
                self.plan.keeps(event.change.operation())
                    && (event.change.key().is_some() || self.has_change_events())
            }
        }
    }

    pub fn namespace(&self) -> Namespace<'_> {
        Namespace::parse(self.destination.namespace.as_bytes())
    }

    /// Whether consumers get a record of this `drop` or `rename`.
    pub fn tells_of(&self, operation: &str) -> bool {
        self.has_drop_records && self.plan.keeps(operation)
    }

    #[inline]
    pub fn has_change_events(&self) -> bool {
        self.envelope.is_none() && self.plan.value == RecordValue::Event
    }

    /// Whether a delete has a record without a value.
    pub fn has_tombstones(&self) -> bool {
        self.plan.tombstones || self.plan.value == RecordValue::Document
    }

    /// An event names its collection, so it deletes no other's document unless compaction goes by its key.
    pub fn can_share_keys(&self, may_be_compacted: bool) -> bool {
        self.plan.value == RecordValue::Event && !may_be_compacted
    }

    /// A rule that leaves out deletes or inserts asks for a topic that does not equal its collection.
    pub fn is_mirror(&self) -> bool {
        self.plan.keeps("delete") && self.plan.keeps("insert")
    }

    /// It writes nothing where the value is the document, and the event has none.
    #[inline]
    pub fn write_value(
        &self,
        json: &mut Json<'_>,
        event: &Event<'_>,
        images: Images<'_>,
        now_millis: u64,
    ) -> Result<(), Malformed> {
        match (&self.envelope, self.plan.value) {
            (Some(envelope), _) => envelope.write_value(json, event, images, now_millis),
            (None, RecordValue::Event) => change_event::write(json, event, images),
            (None, RecordValue::Document) => {
                event.change.document().or(images.after).map_or(Ok(()), |it| json.document(it))
            }
        }
    }

    #[inline]
    pub fn write_key(&self, out: &mut Vec<u8>, event: &Event<'_>, kind: RecordKey) -> Result<(), Malformed> {
        match self.envelope.as_ref().zip(event.change.key()) {
            Some((envelope, key)) => envelope.write_key(&mut Json::new(out, JsonMode::Relaxed), key),
            None => key::write(out, event, kind),
        }
    }

    /// It is checked for each event, as the account may not have been able to list the collection at start.
    #[inline]
    pub fn check_spelling(&self, unmatched: &Unmatched) -> Result<()> {
        self.unconfirmed.iter().try_for_each(|pattern| unmatched.check_confirmed(pattern, self.namespace()))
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
        let route = self
            .known
            .entry(self.name.clone())
            .or_insert_with(|| Rc::new(Route::new(self.settings, namespace)));
        Rc::clone(&self.latest.insert((self.name.clone(), Rc::clone(route))).1)
    }
}
