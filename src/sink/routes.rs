//! What is worked out once for each namespace, rather than for each event.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::{Arc, Once, OnceLock};

use super::outbox_route::OutboxRoute;
use super::records::{Destination, TopicUse};
use crate::config::{Encoding, Format, Framing, OnDrop, Settings, Unmatched};
use crate::event::{Change, Event, Namespace};
use crate::failure::Result;
use crate::format::connect::{Schemas, Wrapper};
use crate::format::debezium::{self, AvroEnvelope, JsonEnvelope};
use crate::format::{KeyFormat, ValueFormat};
use crate::route::{Plan, RecordValue, UnconfirmedPattern};

const MAX_KNOWN_NAMESPACES: usize = 10_000;

pub struct Route {
    pub plan: Plan,
    pub destination: Arc<Destination>,
    pub key: KeyFormat,
    pub value: ValueFormat,
    /// The patterns that may have been meant for this collection, when the route was made.
    pub unconfirmed: Vec<UnconfirmedPattern>,
    /// Whether the format has a record for a drop and a rename.
    has_drop_records: bool,
    /// Set for an outbox, whose records have neither this destination nor these formats.
    pub outbox: Option<OutboxRoute>,
    /// Its place among the collections that are counted, once it has had an event.
    pub counts_slot: OnceLock<usize>,
    pub rename_clash_warning: Once,
}

impl Route {
    pub fn new(settings: &Settings, namespace: Namespace<'_>) -> Self {
        let plan = settings.rules.plan(namespace);
        let topic = settings.topics.topic(namespace, plan.topic.as_ref());
        let outbox = plan.outbox.clone().map(|outbox| OutboxRoute::new(settings, outbox));
        let (key, value) = match outbox {
            Some(_) => (KeyFormat::DocumentKey(settings.key), ValueFormat::Document),
            None => formats(settings, namespace, &topic, plan.value),
        };
        let destination = Destination {
            contested: settings.topics.contested(namespace, plan.topic.as_ref()),
            topic,
            stream: settings.name.clone(),
            namespace: namespace.full_name(),
            gets_partial_updates: namespace.coll.is_some()
                && plan.keeps("update")
                && settings.images.leaves_partial_updates(),
            key_schema_bytes: key.schema_bytes(),
            topic_use: TopicUse::Documents,
        };
        let unconfirmed = settings.unmatched.patterns_near(namespace, &settings.rules);
        let has_drop_records = match settings.format {
            Format::ChangeEvent => plan.value == RecordValue::Event,
            Format::Debezium | Format::Row => {
                settings.framing() == Framing::Lines && settings.on_drop == OnDrop::Mirror
            }
        };
        Self {
            plan,
            destination: Arc::new(destination),
            key,
            value,
            unconfirmed,
            has_drop_records,
            outbox,
            counts_slot: OnceLock::new(),
            rename_clash_warning: Once::new(),
        }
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
        matches!(self.value, ValueFormat::ChangeEvent)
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

    /// It is checked for each event, as the account may not have been able to list the collection at start.
    #[inline]
    pub fn check_spelling(&self, unmatched: &Unmatched) -> Result<()> {
        self.unconfirmed.iter().try_for_each(|pattern| unmatched.check_confirmed(pattern, self.namespace()))
    }
}

fn formats(
    settings: &Settings,
    namespace: Namespace<'_>,
    topic: &str,
    value: RecordValue,
) -> (KeyFormat, ValueFormat) {
    let (wraps_key, wraps_value) =
        (settings.schemas.wraps(Schemas::Key), settings.schemas.wraps(Schemas::Value));
    let key = match settings.format {
        Format::ChangeEvent => KeyFormat::DocumentKey(settings.key),
        Format::Debezium => KeyFormat::debezium(topic, wraps_key),
        Format::Row => KeyFormat::row(topic, wraps_key),
    };
    let value = match (settings.format, settings.encoding) {
        (Format::ChangeEvent, _) if value == RecordValue::Event => ValueFormat::ChangeEvent,
        (Format::ChangeEvent, _) => ValueFormat::Document,
        (Format::Debezium, Encoding::Json) => {
            let wrapper = Wrapper::new(wraps_value, || debezium::value_schema(topic));
            ValueFormat::DebeziumJson(JsonEnvelope::new(&settings.name, namespace, wrapper))
        }
        (Format::Debezium, Encoding::Avro) => {
            ValueFormat::DebeziumAvro(AvroEnvelope::new(&settings.name, namespace))
        }
        (Format::Row, _) => ValueFormat::Row { has_deleted_rows: settings.framing() == Framing::Lines },
    };
    (key, value)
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
