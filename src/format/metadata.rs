//! The records that are about the stream and not about a document: the ends of transactions, and heartbeats.
//!
//! They have Debezium's fields in every format. In the `change-event` format they also begin as any event does, so that one
//! program can read all the lines of stdout.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::avro::{Avro, SchemaId};
use super::connect::{Wrapper, plain_field as field};
use super::{Json, JsonMode};
use crate::event::{EventId, Timestamp};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum MetadataKind {
    Transaction,
    Heartbeat,
}

pub struct Metadata {
    /// In place of an event's `_id`. That of a transaction's end or beginning sorts where it stands in the stream.
    pub id: String,
    pub operation: &'static str,
    time: Timestamp,
    key: Value,
    value: Value,
}

pub enum MetadataFormat {
    ChangeEvent(JsonMode),
    Json([Wrapper; 2]),
    Avro([(SchemaId, Value); 2]),
}

impl MetadataKind {
    pub const ALL: [Self; 2] = [Self::Transaction, Self::Heartbeat];

    /// Kafka Connect's schemas of the key and of the value.
    pub fn schemas(self) -> [Value; 2] {
        let named = |name: &str, fields: &[Value], optional: bool| json!({ "type": "struct", "fields": fields, "optional": optional, "name": name, "version": 1 });
        let record = |name, fields| named(&format!("io.debezium.connector.common.{name}"), fields, false);
        let (id, time) = (field("id", "string", false), field("ts_ms", "int64", false));
        match self {
            Self::Transaction => {
                let count = [field("data_collection", "string", false), field("event_count", "int64", false)];
                let counts = json!({
                    "type": "array",
                    "items": named("event.collection", &count, true),
                    "optional": true,
                    "field": "data_collections",
                });
                let (status, total) = (field("status", "string", false), field("event_count", "int64", true));
                [
                    record("TransactionMetadataKey", std::slice::from_ref(&id)),
                    record("TransactionMetadataValue", &[status, id.clone(), total, counts, time]),
                ]
            }
            // The last two are optional, so that a registry takes them as an addition to Debezium's schema.
            Self::Heartbeat => [
                record("ServerNameKey", &[field("serverName", "string", false)]),
                record("Heartbeat", &[time, field("sec", "int64", true), field("ord", "int64", true)]),
            ],
        }
    }
}

impl Metadata {
    pub const END_OPERATION: &str = "transactionEnd";

    pub fn begin(transaction: &str, first: EventId, wall_millis: i64) -> Self {
        let previous = first.index.checked_sub(1).map(|index| format!("{index:08x}")).unwrap_or_default();
        Self {
            id: format!("{}-{previous}-begin", first.commit_text()),
            operation: "transactionBegin",
            time: first.ts,
            key: json!({ "id": transaction }),
            value: json!({
                "status": "BEGIN",
                "id": transaction,
                "event_count": null,
                "data_collections": null,
                "ts_ms": wall_millis,
            }),
        }
    }

    pub fn end(transaction: &str, first: EventId, wall_millis: i64, counts: &BTreeMap<String, u64>) -> Self {
        let mut end = Self {
            id: format!("{}-ffffffff-end-{:08x}", first.commit_text(), first.index),
            operation: Self::END_OPERATION,
            ..Self::begin(transaction, first, wall_millis)
        };
        end.value["status"] = "END".into();
        end.value["event_count"] = counts.values().sum::<u64>().into();
        end.value["data_collections"] = counts
            .iter()
            .map(|(name, count)| json!({ "data_collection": name, "event_count": count }))
            .collect();
        end
    }

    pub fn heartbeat(stream_name: &str, delivered: Timestamp, now_millis: u64) -> Self {
        Self {
            id: EventId::of_snapshot(delivered, 0, 0).commit_text(),
            operation: "heartbeat",
            time: delivered,
            key: json!({ "serverName": stream_name }),
            value: json!({ "ts_ms": now_millis, "sec": delivered.seconds, "ord": delivered.increment }),
        }
    }
}

impl MetadataFormat {
    pub fn write_key(&self, out: &mut Vec<u8>, metadata: &Metadata) {
        self.write_part(out, 0, &metadata.key);
    }

    pub fn write_value(&self, out: &mut Vec<u8>, Metadata { id, operation, time, value, .. }: &Metadata) {
        let Self::ChangeEvent(mode) = self else { return self.write_part(out, 1, value) };
        let mut json = Json::new(out, *mode);
        json.raw(format!(r#"{{"_id":"{id}","operationType":"{operation}","clusterTime":"#));
        json.timestamp(*time);
        json.raw(value.to_string().replacen('{', ",", 1));
    }

    fn write_part(&self, out: &mut Vec<u8>, part: usize, payload: &Value) {
        match self {
            Self::ChangeEvent(_) => out.extend(payload.to_string().bytes()),
            Self::Json(wrappers) => out.extend(wrappers[part].around(payload.to_string().as_bytes())),
            Self::Avro(schemas) => {
                Avro::with_header(out, schemas[part].0).connect_value(&schemas[part].1, payload)
            }
        }
    }
}
