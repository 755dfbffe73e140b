//! `--format row`, and Avro for rows and for Debezium's format.

mod debezium;
mod mirror;
mod pool;
mod random;
mod registry;
mod schemas;
mod tables;
mod values;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Context, Result, ensure};
use apache_avro::Schema;
use apache_avro::reader::datum::GenericDatumReader;
use apache_avro::types::Value as Avro;
use bson::{Bson, Document, doc};
use serde_json::{Value, json};
use xtask::Wait;
use xtask::records::read_binary_topic;

use crate::fixtures::*;

fn rows() -> Result<Stream> {
    Ok(Stream::new()?.with(&["--format", "row"]))
}

fn decimal(text: &str) -> Bson {
    Bson::Decimal128(text.parse().expect("it is a decimal"))
}

fn insert(stream: &Stream, documents: impl IntoIterator<Item = Document>) -> Result<()> {
    Ok(stream.items.insert_many(documents).wait().map(drop)?)
}

/// What `optail schema` shows for the stream's items, as `NAME TYPE`.
fn columns(stream: &Stream) -> Result<Vec<String>> {
    let shown: Value =
        serde_json::from_str(&stream.optail.schema(&[&stream.namespace()])?.exits_with(0)?.output()?)?;
    let columns = shown["columns"].as_array().context("there are no columns")?.iter();
    Ok(columns.map(|it| format!("{} {}", it["name"], it["type"]).replace('"', "")).collect())
}

/// A row in JSON, less the fields that every row has but `_id` and `_rest`.
fn values_of(row: &Value) -> Value {
    let is_value = |(name, _): &(String, _)| !["_version", "_deleted", "_ns"].contains(&name.as_str());
    row.as_object().cloned().unwrap_or_default().into_iter().filter(is_value).collect()
}

/// Decodes with the Apache project's own library, by the schemas in the shared registry.
#[derive(Default)]
pub struct Decoder(HashMap<u32, (Schema, Value)>);

impl Decoder {
    fn decode(&mut self, record: &[u8]) -> Result<Avro> {
        let ([0, id @ ..], mut datum) = record.split_first_chunk::<5>().context("it is too short")? else {
            anyhow::bail!("it has no magic byte")
        };
        let id = u32::from_be_bytes(*id);
        let (schema, _) = match self.0.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(unknown) => {
                let text = REGISTRY.schema(id)?;
                unknown.insert((Schema::parse_str(&text)?, serde_json::from_str(&text)?))
            }
        };
        let value = GenericDatumReader::builder(schema).build()?.read_value(&mut datum)?;
        ensure!(datum.is_empty(), "bytes are left after {value:?}");
        Ok(value)
    }

    pub fn json(&mut self, record: &[u8]) -> Result<Value> {
        Ok(self.decode(record)?.try_into()?)
    }
}

/// The values in a topic of Avro records, with null for a tombstone.
pub fn avro_values(topic: &str) -> Result<Vec<Value>> {
    let mut decoder = Decoder::default();
    let records = read_binary_topic(&BROKER, topic)?;
    records.iter().map(|it| it.value.as_ref().map_or(Ok(Value::Null), |value| decoder.json(value))).collect()
}
