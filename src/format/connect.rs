//! Kafka Connect's schemas, and the wrapper in which its JSON converter sends one with each record.

use serde_json::{Value, json};

use super::Json;
use crate::raw::Malformed;

pub const DECIMAL: &str = "org.apache.kafka.connect.data.Decimal";
pub const SCALE: &str = "scale";
pub const PRECISION: &str = "connect.decimal.precision";
pub const TIMESTAMP: &str = "org.apache.kafka.connect.data.Timestamp";
pub const JSON: &str = "io.debezium.data.Json";
pub const UUID: &str = "io.debezium.data.Uuid";

/// Which of key and value are wrapped with their schema.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Schemas {
    Both,
    Key,
    Value,
    None,
}

impl Schemas {
    pub fn wraps(self, part: Self) -> bool {
        self == part || self == Self::Both
    }
}

/// The text up to the payload, which is empty for a record without a schema.
#[derive(Clone, Default)]
pub struct Wrapper(String);

impl Wrapper {
    pub fn new(is_wanted: bool, schema: impl FnOnce() -> Value) -> Self {
        Self(if is_wanted { format!(r#"{{"schema":{},"payload":"#, schema()) } else { String::new() })
    }

    pub fn bytes(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn write(
        &self,
        json: &mut Json<'_>,
        payload: impl FnOnce(&mut Json<'_>) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        json.raw(&self.0);
        payload(json)?;
        json.raw(self.end());
        Ok(())
    }

    pub fn around(&self, payload: &[u8]) -> Vec<u8> {
        [self.0.as_bytes(), payload, self.end().as_bytes()].concat()
    }

    #[inline]
    fn end(&self) -> &'static str {
        if self.0.is_empty() { "" } else { "}" }
    }
}

pub fn plain_field(field: &str, kind: &str, optional: bool) -> Value {
    json!({ "type": kind, "optional": optional, "field": field })
}

/// An optional field of a logical type.
pub fn logical_field(field: &str, kind: &str, name: &str) -> Value {
    json!({ "type": kind, "optional": true, "name": name, "version": 1, "field": field })
}

pub fn record(name: &str, fields: &[Value]) -> Value {
    json!({ "type": "struct", "fields": fields, "optional": false, "name": name })
}

/// The schema of a key that has one string.
pub fn key(topic: &str, field: &str) -> Value {
    record(&format!("{topic}.Key"), &[plain_field(field, "string", false)])
}
