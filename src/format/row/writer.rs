//! Writes rows under one schema, straight from raw BSON.

use std::ops::RangeInclusive;

use super::cell::{Cell, SQL_DATES};
use super::column::ColumnType;
use super::connect_schema::connect_schema;
use super::decimal::{plain_text, with_twos_complement};
use super::id::{IdStyle, write_id};
use super::layout::{Layout, Placed};
use super::plain::{quoted, uuid_text, write_iso_date, write_plain};
use super::schema::RowSchema;
use super::shape::Shape;
use crate::event::{DocumentKey, Event, EventId, hex_pair};
use crate::format::avro::{Avro, SchemaId};
use crate::format::connect::Wrapper;
use crate::format::text::write_base64;
use crate::format::{Json, JsonMode, Written};
use crate::raw::{Document, Malformed, Value};

/// The digits of the largest 128-bit number.
const VERSION_DIGITS: usize = 39;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RowEncoding {
    PlainJson,
    /// Kafka Connect's wrapper, with values as its JSON converter writes them.
    ConnectJson {
        is_for_stdout: bool,
    },
    Avro(SchemaId),
}

pub struct RowWriter {
    layout: Layout,
    ids: IdStyle,
    /// Each column's `,"NAME":`, and its type.
    columns: Vec<(String, ColumnType)>,
    encoding: RowEncoding,
    wrapper: Wrapper,
    /// `,"_ns":"NAME"`, or empty.
    namespace: String,
    dates: RangeInclusive<i64>,
}

/// A row before it is encoded.
struct Row<'a> {
    /// `None` for the row that deletes all earlier ones.
    id: Option<Value<'a>>,
    values: Placed<'a>,
    version: [u8; VERSION_DIGITS],
    is_deleted: bool,
}

impl RowWriter {
    /// With a `namespace`, each row names it.
    pub fn new(
        schema: &RowSchema,
        shape: &Shape,
        topic: &str,
        namespace: Option<&str>,
        encoding: RowEncoding,
    ) -> Self {
        let wrapper = match encoding {
            RowEncoding::ConnectJson { is_for_stdout } => {
                Wrapper::new(true, || connect_schema(schema, topic, is_for_stdout, namespace.is_some()))
            }
            _ => Wrapper::default(),
        };
        Self {
            layout: Layout::new(schema, shape),
            ids: schema.ids,
            columns: schema.columns.iter().map(|it| (format!(r#","{}":"#, it.name()), it.kind)).collect(),
            encoding,
            wrapper,
            namespace: namespace.map(|it| format!(r#","_ns":{}"#, serde_json::json!(it))).unwrap_or_default(),
            dates: if encoding == RowEncoding::PlainJson { i64::MIN..=i64::MAX } else { SQL_DATES },
        }
    }

    /// Roughly what a row takes besides its document's values.
    pub fn bytes(&self) -> usize {
        let for_each_column = if matches!(self.encoding, RowEncoding::Avro(_)) { 1 } else { 24 };
        self.wrapper.bytes() + for_each_column * self.columns.len()
    }

    /// Without a `document`, the row says that it is deleted. `mode` is that of `_rest`.
    #[inline]
    pub fn write(
        &self,
        out: &mut Vec<u8>,
        event: &Event<'_>,
        document: Option<Document<'_>>,
        mode: JsonMode,
    ) -> Result<Written, Malformed> {
        let row = Row {
            id: event.change.key().map(|key| DocumentKey::id(key).unwrap_or(Value::NULL)),
            values: self.layout.place(document.unwrap_or(Document::EMPTY), &self.dates)?,
            version: version_of(event.id),
            is_deleted: document.is_none(),
        };
        let repaired_text = match self.encoding {
            RowEncoding::Avro(schema_id) => self.write_avro(Avro::with_header(out, schema_id), &row, mode)?,
            _ => {
                let mut json = Json::new(out, JsonMode::Relaxed);
                self.wrapper.write(&mut json, |json| self.write_json(json, &row, mode))?;
                json.repaired_text()
            }
        };
        Ok(Written { repaired_text, rest_values: row.values.rest.map_or(0, |rest| rest.values) })
    }

    /// Returns whether any text was repaired.
    fn write_avro(&self, mut avro: Avro<'_>, row: &Row<'_>, mode: JsonMode) -> Result<bool, Malformed> {
        avro.text_with(|out| write_id(out, row.id.unwrap_or(Value::NULL), self.ids))?;
        for (&(_, kind), cell) in self.columns.iter().zip(&row.values.cells) {
            avro.presence(cell.is_some());
            match *cell {
                None => {}
                Some(Cell::Text(text)) => avro.text(text),
                Some(Cell::ObjectId(id)) => avro.bytes(id.map(hex_pair).as_flattened()),
                Some(Cell::Uuid(uuid)) => avro.bytes(&uuid_text(uuid)),
                Some(Cell::Boolean(truth)) => avro.boolean(truth),
                Some(Cell::Integer(number)) if kind == ColumnType::Double => avro.double(number as f64),
                Some(Cell::Integer(number) | Cell::Date { millis: number }) => avro.long(number),
                Some(Cell::Double(number)) => avro.double(number),
                Some(Cell::Decimal { unscaled, .. }) => {
                    with_twos_complement(unscaled, |bytes| avro.bytes(bytes))
                }
                Some(Cell::Bytes(bytes)) => avro.bytes(bytes),
                Some(Cell::Json(value)) => {
                    avro.repaired_text |=
                        avro.text_with(|out| json_into(out, JsonMode::Relaxed, |it| write_plain(it, value)))?;
                }
            }
        }
        avro.presence(row.values.rest.is_some());
        if let Some(rest) = &row.values.rest {
            avro.repaired_text |=
                avro.text_with(|out| json_into(out, mode, |it| it.document(rest.document.view())))?;
        }
        avro.bytes(&row.version);
        avro.boolean(row.is_deleted);
        Ok(avro.repaired_text)
    }

    fn write_json(&self, json: &mut Json<'_>, row: &Row<'_>, mode: JsonMode) -> Result<(), Malformed> {
        json.raw(r#"{"_id":"#);
        match row.id {
            Some(id) => json.text_with(|out| write_id(out, id, self.ids))?,
            None => json.raw("null"),
        }
        for ((name, _), cell) in self.columns.iter().zip(&row.values.cells) {
            json.raw(name);
            match *cell {
                Some(cell) => self.write_json_cell(json, cell)?,
                None => json.raw("null"),
            }
        }
        json.raw(r#","_rest":"#);
        match &row.values.rest {
            Some(rest) => self.write_json_column(json, mode, |json| json.document(rest.document.view()))?,
            None => json.raw("null"),
        }
        json.raw(r#","_version":""#);
        json.raw(row.version);
        json.raw(if row.is_deleted { r#"","_deleted":true"# } else { r#"","_deleted":false"# });
        json.raw(&self.namespace);
        json.raw("}");
        Ok(())
    }

    #[inline]
    fn write_json_cell(&self, json: &mut Json<'_>, cell: Cell<'_>) -> Result<(), Malformed> {
        let is_plain = self.encoding == RowEncoding::PlainJson;
        match cell {
            Cell::Text(text) => json.text(text),
            Cell::ObjectId(id) => json.text(id.map(hex_pair).as_flattened()),
            Cell::Uuid(uuid) => json.text(&uuid_text(uuid)),
            Cell::Boolean(truth) => json.raw(if truth { "true" } else { "false" }),
            Cell::Integer(number) => json.number(number),
            Cell::Double(number) => json.raw(zmij::Buffer::new().format_finite(number)),
            // It is text, because most parsers of JSON round a number to a double.
            Cell::Decimal { unscaled, scale, shown } if is_plain => {
                json.text(plain_text(unscaled, scale, shown).as_bytes())
            }
            Cell::Decimal { unscaled, .. } => {
                quoted(json, |out| with_twos_complement(unscaled, |bytes| write_base64(out, bytes)));
            }
            Cell::Date { millis } if is_plain => quoted(json, |out| write_iso_date(out, millis)),
            Cell::Date { millis } => json.number(millis),
            Cell::Bytes(bytes) => quoted(json, |out| write_base64(out, bytes)),
            Cell::Json(value) => {
                self.write_json_column(json, JsonMode::Relaxed, |json| write_plain(json, value))?
            }
        }
        Ok(())
    }

    /// Kafka Connect has no type for JSON, and takes it as a string.
    fn write_json_column(
        &self,
        json: &mut Json<'_>,
        mode: JsonMode,
        write: impl FnOnce(&mut Json<'_>) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        json.repaired_text |= match self.encoding {
            RowEncoding::PlainJson => json_into(json.out, mode, write)?,
            _ => json.text_with(|out| json_into(out, mode, write))?,
        };
        Ok(())
    }
}

/// Returns whether any text was repaired.
#[inline]
fn json_into(
    out: &mut Vec<u8>,
    mode: JsonMode,
    write: impl FnOnce(&mut Json<'_>) -> Result<(), Malformed>,
) -> Result<bool, Malformed> {
    let mut json = Json::new(out, mode);
    write(&mut json).map(|()| json.repaired_text())
}

/// The event's id as one number. A transaction can change a document many times at one cluster time, so 64 bits are too
/// few. The fixed width makes the text sort as the number does.
#[inline]
fn version_of(id: EventId) -> [u8; VERSION_DIGITS] {
    let number = u128::from(id.ts.to_bits()) << 64 | u128::from(id.shard.0) << 32 | u128::from(id.index);
    let (mut buffer, mut version) = (itoa::Buffer::new(), [b'0'; VERSION_DIGITS]);
    let digits = buffer.format(number);
    version[VERSION_DIGITS - digits.len()..].copy_from_slice(digits.as_bytes());
    version
}
