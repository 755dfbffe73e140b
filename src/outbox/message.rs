//! One document of an outbox, as the parts of its record.

use serde_json::Value as Tree;

use super::options::{Converter, FieldPlacement, Outbox};
use crate::format::connect::Wrapper;
use crate::format::debezium::{ConnectType, indented_json, text_of};
use crate::raw::{Decoded, Document, DocumentBuf, Malformed, Value};

/// Debezium names a value's schema after the field that holds it, within a schema of this name.
const SCHEMA_NAMESPACE: &str = "io.debezium.data.Json";

pub struct Message {
    /// It need not be a legal name.
    pub topic: String,
    pub key: Option<Vec<u8>>,
    /// `None` for a tombstone.
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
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
        let get = |field: &str| document.at(field.as_bytes()).unwrap_or(Value::NULL);
        let wrong = |field: &str, expected| NotRoutable::WrongValue(field.to_owned(), expected);
        let header = |field: &str| non_null(get(field)).map(text_of).transpose();

        let routed_by = header(&outbox.route_field)?.ok_or_else(|| wrong(&outbox.route_field, "a name"))?;
        let routed_by = String::from_utf8_lossy(&routed_by);
        let topic = outbox.topics.topic(&routed_by);
        let topic =
            topic.ok_or_else(|| wrong(&outbox.route_field, "a name that route.topic.regex matches"))?;
        let timestamp =
            outbox.timestamp_field.as_deref().filter(|field| get(field) != Value::NULL).map(|field| {
                let millis = get(field).as_date().or(get(field).as_integer());
                millis
                    .filter(|&it| it > 0)
                    .ok_or_else(|| wrong(field, "a date after 1970, or its milliseconds"))
            });

        let mut envelope = payload_of(outbox, get(&outbox.payload_field))?;
        let (mut headers, mut partition) = (vec![("id".to_owned(), header(&outbox.id_field)?)], None);
        for additional in &outbox.additional_fields {
            let (field, Some(value)) = (&additional.field, document.at(additional.field.as_bytes())) else {
                continue;
            };
            match additional.placement {
                FieldPlacement::Header => headers.push((additional.alias.clone(), header(field)?)),
                FieldPlacement::Envelope => envelope.push(additional.alias.as_bytes(), value),
                FieldPlacement::Partition if value == Value::NULL => {}
                FieldPlacement::Partition => {
                    let number =
                        value.as_integer().and_then(|it| i32::try_from(it).ok()).filter(|&it| it >= 0);
                    partition = Some(number.ok_or_else(|| wrong(field, "the number of a partition"))?);
                }
            }
        }

        let payload = envelope.view().at(b"payload").unwrap_or(Value::NULL);
        let is_empty =
            payload == Value::NULL || payload.as_text().is_some_and(|it| it.trim_ascii().is_empty());
        let value = if is_empty && outbox.has_tombstones {
            None
        } else if outbox.additional_fields.iter().any(|it| it.placement == FieldPlacement::Envelope) {
            let version = outbox.schema_version_field.as_deref().and_then(|field| get(field).as_integer());
            convert(converters.value, envelope.view().into(), |kind| {
                envelope_schema(kind, &routed_by, version)
            })?
        } else if let (Converter::String, Decoded::Binary { bytes, .. }) =
            (converters.value, payload.decode()?)
        {
            Some(bytes.to_vec())
        } else {
            convert(converters.value, payload, |kind| kind.schema(&schema_name(&outbox.payload_field)))?
        };
        let key =
            convert(converters.key, get(&outbox.key_field), |it| it.schema(&schema_name(&outbox.key_field)))?;
        Ok(Self { topic, key, value, headers, timestamp: timestamp.transpose()?, partition })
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
