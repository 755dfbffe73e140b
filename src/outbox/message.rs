//! One document of an outbox, as the parts of its record.

use serde_json::Value as Tree;

use super::options::{AdditionalField, Converter, FieldPlacement, Outbox};
use crate::format::connect::Wrapper;
use crate::format::debezium::{ConnectType, indented_json, text_of};
use crate::raw::{Decoded, Document, DocumentBuf, Malformed, Value};

/// Debezium names a value's schema after the field that holds it, within a schema of this name.
const SCHEMA_NAMESPACE: &str = "io.debezium.data.Json";

type Header = (String, Option<Vec<u8>>);

pub struct Message {
    /// It need not be a legal name.
    pub topic: String,
    pub key: Option<Vec<u8>>,
    /// `None` for a tombstone.
    pub value: Option<Vec<u8>>,
    pub headers: Vec<Header>,
    pub timestamp: Option<i64>,
    pub partition: Option<i32>,
}

#[derive(Clone, Copy)]
pub struct Converters {
    pub key: Converter,
    pub value: Converter,
}

/// No message quotes a value of the document.
#[derive(Debug, thiserror::Error)]
pub enum NotRoutable {
    #[error("it has no field {0:?}")]
    Missing(String),
    #[error("its field {0:?} is not {1}")]
    WrongValue(String, &'static str),
    #[error("{0}")]
    Malformed(#[from] Malformed),
}

impl Message {
    pub fn new(outbox: &Outbox, converters: Converters, document: Document<'_>) -> Result<Self, NotRoutable> {
        if let Some(missing) = outbox.required_fields().find(|it| document.at(it.as_bytes()).is_none()) {
            return Err(NotRoutable::Missing(missing.to_owned()));
        }
        let fields = OutboxDocument { outbox, document };
        let wrong_route = |expected| NotRoutable::WrongValue(outbox.route_field.clone(), expected);
        let routed_by = fields.text(&outbox.route_field)?.ok_or_else(|| wrong_route("a name"))?;
        let routed_by = String::from_utf8_lossy(&routed_by);
        let topic = outbox.topics.topic(&routed_by);
        let key_schema = |kind: &ConnectType<'_>| kind.schema(&schema_name(&outbox.key_field));
        Ok(Self {
            topic: topic.ok_or_else(|| wrong_route("a name that route.topic.regex matches"))?,
            key: convert(converters.key, fields.get(&outbox.key_field), key_schema)?,
            value: fields.value(converters.value, &routed_by)?,
            headers: fields.headers()?,
            timestamp: fields.timestamp()?,
            partition: fields.partition()?,
        })
    }
}

struct OutboxDocument<'a> {
    outbox: &'a Outbox,
    document: Document<'a>,
}

impl<'a> OutboxDocument<'a> {
    fn get(&self, field: &str) -> Value<'a> {
        self.document.at(field.as_bytes()).unwrap_or(Value::NULL)
    }

    fn text(&self, field: &str) -> Result<Option<Vec<u8>>, Malformed> {
        non_null(self.get(field)).map(text_of).transpose()
    }

    /// The additional fields with this placement that the document has.
    fn placed(&self, placement: FieldPlacement) -> impl Iterator<Item = (&'a AdditionalField, Value<'a>)> {
        let wanted = self.outbox.additional_fields.iter().filter(move |it| it.placement == placement);
        wanted.filter_map(|it| Some((it, self.document.at(it.field.as_bytes())?)))
    }

    fn headers(&self) -> Result<Vec<Header>, Malformed> {
        let additional = self.placed(FieldPlacement::Header).map(|(it, _)| (&*it.alias, &it.field));
        let all = [("id", &self.outbox.id_field)].into_iter().chain(additional);
        all.map(|(name, field)| Ok((name.to_owned(), self.text(field)?))).collect()
    }

    fn timestamp(&self) -> Result<Option<i64>, NotRoutable> {
        let millis = |field: &String| {
            let millis = self.get(field).as_date().or(self.get(field).as_integer()).filter(|&it| it > 0);
            millis.ok_or_else(|| {
                NotRoutable::WrongValue(field.clone(), "a date after 1970, or its milliseconds")
            })
        };
        self.outbox
            .timestamp_field
            .as_ref()
            .filter(|field| self.get(field) != Value::NULL)
            .map(millis)
            .transpose()
    }

    fn partition(&self) -> Result<Option<i32>, NotRoutable> {
        let number = |(AdditionalField { field, .. }, value): (&AdditionalField, Value<'_>)| {
            let number = value.as_integer().and_then(|it| i32::try_from(it).ok()).filter(|&it| it >= 0);
            number.ok_or_else(|| NotRoutable::WrongValue(field.clone(), "the number of a partition"))
        };
        self.placed(FieldPlacement::Partition)
            .filter(|(_, it)| *it != Value::NULL)
            .last()
            .map(number)
            .transpose()
    }

    fn value(&self, converter: Converter, routed_by: &str) -> Result<Option<Vec<u8>>, Malformed> {
        let outbox = self.outbox;
        let mut envelope = payload_of(outbox, self.get(&outbox.payload_field))?;
        self.placed(FieldPlacement::Envelope)
            .for_each(|(it, value)| envelope.push(it.alias.as_bytes(), value));
        let payload = envelope.view().at(b"payload").unwrap_or(Value::NULL);
        let is_empty =
            payload == Value::NULL || payload.as_text().is_some_and(|it| it.trim_ascii().is_empty());
        if is_empty && outbox.has_tombstones {
            Ok(None)
        } else if outbox.additional_fields.iter().any(|it| it.placement == FieldPlacement::Envelope) {
            let version = outbox.schema_version_field.as_deref().and_then(|it| self.get(it).as_integer());
            convert(converter, envelope.view().into(), |kind| envelope_schema(kind, routed_by, version))
        } else if let (Converter::String, Decoded::Binary { bytes, .. }) = (converter, payload.decode()?) {
            Ok(Some(bytes.to_vec()))
        } else {
            convert(converter, payload, |kind| kind.schema(&schema_name(&outbox.payload_field)))
        }
    }
}

/// A document whose one field is the `payload`.
fn payload_of(outbox: &Outbox, payload: Value<'_>) -> Result<DocumentBuf, Malformed> {
    let mut holder = DocumentBuf::default();
    match payload.as_document().filter(|_| !outbox.expands_payload) {
        Some(document) => holder.push_text(b"payload", &indented_json(document)?),
        None => holder.push(b"payload", payload),
    }
    Ok(holder)
}

fn convert(
    converter: Converter,
    value: Value<'_>,
    schema: impl FnOnce(&ConnectType<'_>) -> Tree,
) -> Result<Option<Vec<u8>>, Malformed> {
    match converter {
        Converter::String => non_null(value).map(text_of).transpose(),
        Converter::Json | Converter::JsonWithSchema => {
            let (kind, mut json) = (ConnectType::of(value)?, Vec::new());
            kind.write(&mut json, value)?;
            Ok(Some(Wrapper::new(converter == Converter::JsonWithSchema, || schema(&kind)).around(&json)))
        }
    }
}

fn envelope_schema(kind: &ConnectType<'_>, routed_by: &str, version: Option<i64>) -> Tree {
    let mut schema = kind.schema(SCHEMA_NAMESPACE);
    schema["optional"] = false.into();
    schema["name"] = format!("io.debezium.data.{routed_by}.Json").into();
    if let Some(version) = version {
        schema["version"] = version.into();
    }
    schema
}

fn schema_name(field: &str) -> String {
    format!("{SCHEMA_NAMESPACE}.{field}")
}

fn non_null(value: Value<'_>) -> Option<Value<'_>> {
    Some(value).filter(|&it| it != Value::NULL)
}
