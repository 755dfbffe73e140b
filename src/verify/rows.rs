//! Rows, for a comparison. A document's row is written just as the stream writes it, and then read like one of the topic.

use std::collections::HashSet;

use serde_json::Value;

use super::content::{Content, JsonStyle, parse};
use crate::event::Event;
use crate::format::row::{self, ColumnType, Layout, RowEncoding, RowSchema, RowWriter};
use crate::format::{JsonMode, avro};
use crate::raw::{Document, Malformed};
use crate::route::Plan;
use crate::schema;

pub struct RowCodec {
    pub schema: RowSchema,
    layout: Layout,
    writer: RowWriter,
    /// Set if the encoding is Avro.
    avro_schema: Option<Value>,
    json_columns: HashSet<String>,
}

impl RowCodec {
    pub fn new(schema: RowSchema, plan: &Plan, encoding: RowEncoding) -> Self {
        let json_columns = schema.columns.iter().filter(|it| it.kind == ColumnType::Json).map(|it| it.name());
        Self {
            layout: Layout::new(&schema, &plan.shape),
            writer: RowWriter::new(&schema, &plan.shape, "", None, encoding),
            avro_schema: matches!(encoding, RowEncoding::Avro(_)).then(|| row::avro_schema(&schema, "")),
            json_columns: json_columns.chain([row::REST.to_owned()]).collect(),
            schema,
        }
    }

    /// Whether the stream would give a field of this document a column that it does not have yet.
    pub fn wants_column(&self, plan: &Plan, document: Document<'_>) -> bool {
        schema::wants_column(plan, &self.schema, &self.layout, document)
    }

    /// The event's document must be redacted.
    pub fn published(&self, insert: &Event<'_>, mode: JsonMode) -> Result<Option<Content>, Malformed> {
        let mut row = Vec::new();
        self.writer.write(&mut row, insert, insert.change.document(), mode)?;
        Ok(match &self.avro_schema {
            Some(schema) => avro::split_header(&row)
                .and_then(|(_, datum)| self.content(avro::read_datum(datum, schema)?, true)),
            None => self.read(&row),
        })
    }

    /// `None` unless it is a row, plain or as Kafka Connect's `payload`.
    pub fn read(&self, record: &[u8]) -> Option<Content> {
        let mut record: Value = parse(record)?;
        match record.get(row::VERSION) {
            Some(_) => self.content(record, false),
            None => self.content(record.get_mut("payload")?.take(), true),
        }
    }

    /// A null column is left out, as a row from before that column has none. JSON in a string is parsed, so that the order
    /// of its fields does not count.
    fn content(&self, row: Value, has_json_in_strings: bool) -> Option<Content> {
        let Value::Object(columns) = row else { return None };
        let column = |(name, value): (String, Value)| match value.as_str() {
            Some(json) if has_json_in_strings && self.json_columns.contains(&name) => {
                Some((name, parse(json.as_bytes())?))
            }
            _ => Some((name, value)),
        };
        let columns = columns.into_iter().filter(|(name, value)| !value.is_null() && name != row::VERSION);
        Content::new(Value::Object(columns.map(column).collect::<Option<_>>()?), JsonStyle::Extended)
    }
}
