//! One collection's record values, in whichever format the stream has.

use super::avro::{Avro, SchemaId};
use super::debezium::{AvroEnvelope, JsonEnvelope};
use super::record_key::KeySchema;
use super::row::RowWriter;
use super::{Json, JsonMode, Written, change_event};
use crate::event::{Event, Images, TransactionPlace};
use crate::raw::Malformed;

pub enum ValueFormat {
    ChangeEvent,
    Document,
    DebeziumJson(JsonEnvelope),
    DebeziumAvro(AvroEnvelope),
    /// On stdout a delete has a row too, where Kafka has a tombstone.
    Row {
        has_deleted_rows: bool,
    },
}

/// What a collection's records are written with besides the settings: all that a store or a registry has to be asked for.
#[derive(Default)]
pub struct RecordSchemas {
    pub key: KeySchema,
    pub value: ValueSchema,
}

#[derive(Default)]
pub enum ValueSchema {
    #[default]
    None,
    Envelope(SchemaId),
    Row(Box<RowWriter>),
}

impl RecordSchemas {
    /// For a format that needs none.
    pub fn none() -> &'static Self {
        const NO_KEY_SCHEMA: KeySchema = KeySchema { id: None, ids: super::row::IdStyle::Typed };
        &Self { key: NO_KEY_SCHEMA, value: ValueSchema::None }
    }
}

impl ValueFormat {
    pub fn needs_schemas(&self) -> bool {
        matches!(self, Self::DebeziumAvro(_) | Self::Row { .. })
    }

    /// Roughly what it adds to each value, beyond the fields of any event.
    #[inline]
    pub fn bytes(&self, schema: &ValueSchema) -> usize {
        match (self, schema) {
            (Self::DebeziumJson(envelope), _) => envelope.bytes(),
            (_, ValueSchema::Row(writer)) => writer.bytes(),
            _ => 0,
        }
    }

    /// It writes nothing where the value is the document, and the event has none.
    #[inline]
    pub fn write(
        &self,
        out: &mut Vec<u8>,
        (event, images, place): (&Event<'_>, Images<'_>, Option<&TransactionPlace>),
        schema: &ValueSchema,
        mode: JsonMode,
        now_millis: u64,
    ) -> Result<Written, Malformed> {
        let (mut json, document) = (Json::new(out, mode), || event.change.document().or(images.after));
        match (self, schema) {
            (Self::ChangeEvent, _) => change_event::write(&mut json, event, images, place)?,
            (Self::Document, _) => document().map_or(Ok(()), |document| json.document(document))?,
            (Self::DebeziumJson(envelope), _) => {
                envelope.write(&mut json, event, images, place, now_millis)?
            }
            (Self::DebeziumAvro(envelope), &ValueSchema::Envelope(schema_id)) => {
                let mut avro = Avro::with_header(out, schema_id);
                envelope.write(&mut avro, event, images, place, now_millis)?;
                return Ok(Written { repaired_text: avro.repaired_text, rest_values: 0 });
            }
            (Self::Row { has_deleted_rows: false }, _) if document().is_none() => {}
            (Self::Row { .. }, ValueSchema::Row(writer)) => {
                return writer.write(out, event, document(), mode);
            }
            (Self::DebeziumAvro(_) | Self::Row { .. }, _) => {
                unreachable!("schemas are resolved before events are encoded")
            }
        }
        Ok(Written { repaired_text: json.repaired_text(), rest_values: 0 })
    }
}
