//! Turns the inserts of an outbox into records, or into dead letters if they cannot be routed.

use std::sync::{Arc, Mutex};

use tracing::warn;

use super::outbox_names::ReservedNames;
use super::records::{Destination, Extras, Record, Records, TopicUse};
use crate::code::Code;
use crate::config::{Format, Settings};
use crate::event::Event;
use crate::failure::{Failure, Result};
use crate::format::connect::Schemas;
use crate::format::{Json, JsonMode, key};
use crate::outbox::{Converter, Converters, Message, NotRoutable, Outbox};
use crate::raw::Document;
use crate::route::{Placement, with_suffix};
use crate::runtime::{LogThrottle, locked};
use crate::telemetry::Totals;

pub struct OutboxRoute {
    outbox: Arc<Outbox>,
    converters: Converters,
    stream_name: String,
    reserved: ReservedNames,
    changed_name_warning: Mutex<LogThrottle>,
    dead_letter_topic: Option<String>,
}

impl OutboxRoute {
    pub fn new(settings: &Settings, outbox: Arc<Outbox>) -> Self {
        let usual = |part| match settings.format {
            _ if settings.format != Format::ChangeEvent && settings.schemas.wraps(part) => {
                Converter::JsonWithSchema
            }
            Format::Debezium => Converter::Json,
            Format::ChangeEvent | Format::Row => Converter::String,
        };
        Self {
            converters: Converters {
                key: outbox.key_converter.unwrap_or(usual(Schemas::Key)),
                value: outbox.value_converter.unwrap_or(usual(Schemas::Value)),
            },
            stream_name: settings.name.clone(),
            reserved: ReservedNames::new(settings, &outbox),
            changed_name_warning: Mutex::default(),
            dead_letter_topic: settings.kafka.as_ref().and_then(|kafka| kafka.dead_letter_topic.clone()),
            outbox,
        }
    }

    /// The event is an insert, after the rules. `extras` are what its transaction adds.
    pub fn append(
        &self,
        records: &mut Records,
        event: &Event<'_>,
        mut extras: Extras,
        totals: &Totals,
    ) -> Result<()> {
        let document = event.change.document().unwrap_or(Document::EMPTY);
        let (message, topic_use) = match Message::new(&self.outbox, self.converters, document) {
            Ok(message) => {
                let topic = self.allowed_topic(message.topic, event);
                (Message { topic, ..message }, TopicUse::Outbox { limit: self.outbox.topic_limit })
            }
            Err(reason) => (self.dead_letter(event, document, &reason, totals)?, TopicUse::Other),
        };
        let Message { topic, key, value, headers, timestamp, partition } = message;
        extras.headers.extend(headers);
        let (namespace, has_empty_value) =
            (event.namespace.full_name(), value.as_ref().is_some_and(Vec::is_empty));
        let record = Record {
            id: event.id,
            operation: "insert",
            destination: Arc::new(Destination {
                namespace,
                topic_use,
                ..Destination::other(&self.stream_name, topic)
            }),
            // Records without a key share one partition, which keeps their order.
            placement: partition
                .or(key.is_none().then_some(0))
                .map_or(Placement::ByKey, Placement::Partition),
            is_moved: false,
            extras: Some(Arc::new(Extras {
                timestamp,
                has_no_key: key.is_none(),
                has_empty_value,
                ..extras
            })),
            value: records.append(&value.unwrap_or_default()),
            key: records.append(&key.unwrap_or_default()),
        };
        records.index.push(record);
        Ok(())
    }

    fn allowed_topic(&self, wanted: String, event: &Event<'_>) -> String {
        if self.reserved.allows(&wanted) {
            return wanted;
        }
        let topic = with_suffix(&wanted);
        if locked(&self.changed_name_warning).is_due() {
            warn!(
                code = %Code::OutboxTopicChanged,
                ns = event.namespace.full_name(),
                topic,
                "the document {} of the outbox {} names a topic that is reserved or not legal, and so goes to {topic}",
                key::shown(event),
                event.namespace
            );
        }
        topic
    }

    /// It holds the whole document, which its application has most likely deleted by now.
    #[cold]
    fn dead_letter(
        &self,
        event: &Event<'_>,
        document: Document<'_>,
        reason: &NotRoutable,
        totals: &Totals,
    ) -> Result<Message> {
        let (id, ns, shown) = (event.id.to_string(), event.namespace.full_name(), key::shown(event));
        let cause = format!(
            "the document {shown} of the outbox {} (event {id}) cannot be routed: {reason}",
            event.namespace
        );
        let mut text = Vec::new();
        let is_readable = Json::new(&mut text, JsonMode::Canonical).document(document).is_ok();
        let Some(topic) = self.dead_letter_topic.clone().filter(|_| is_readable) else {
            let fix = "correct the outbox's options; or set --dead-letter-topic, which takes such documents whole; or leave \
                       them out with the rule's where. Nothing is lost";
            return Err(Failure::fatal(Code::OutboxDocumentInvalid, cause, fix).with_ns(ns).with_event(id));
        };
        let total = totals.dead_letters.add(1);
        warn!(code = %Code::RecordDeadLettered, ns, event = id, total, "{cause}; noted in {topic} (dead letters so far: {total})");
        let letter = serde_json::json!({
            "position": id,
            "operationType": "insert",
            "namespace": ns,
            "key": shown,
            "reason": reason.to_string(),
            "document": String::from_utf8_lossy(&text),
        });
        let (key, value) = (Some(id.into_bytes()), Some(letter.to_string().into_bytes()));
        Ok(Message { topic, key, value, headers: Vec::new(), timestamp: None, partition: None })
    }
}
