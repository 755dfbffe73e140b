//! A document as its row has it.
//!
//! Which values have columns depends on when a row was written. So both a row and a document are brought to one form that
//! no schema has a part in: the document's own shape, with plain values, every number as its digits, and no nulls.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bson::DateTime;
use serde_json::{Map, Value, json};

use super::content::{Content, JsonStyle, parse};
use crate::format::row::{self, ColumnType, Decimal, RowSchema};

/// The document is in Extended JSON.
pub fn of_document(mut document: Value) -> Option<Content> {
    // The record's key stands for it.
    document.as_object_mut()?.remove(row::ID);
    Content::new(comparable(document), JsonStyle::Extended)
}

/// `None` unless it is a row of this schema, plain or as Kafka Connect's `payload`.
pub fn of_row(mut record: Value, schema: &RowSchema) -> Option<Content> {
    let is_for_connect = record.get(row::VERSION).is_none();
    let Value::Object(mut row) = (if is_for_connect { record.get_mut("payload")?.take() } else { record })
    else {
        return None;
    };
    let mut take = |name: &str, kind| match row.remove(name).unwrap_or_default() {
        value if is_for_connect && !value.is_null() => of_connect(value, kind),
        value => Some(value),
    };
    let mut document =
        Some(take(row::REST, ColumnType::Json)?).filter(|rest| !rest.is_null()).unwrap_or(json!({}));
    for column in &schema.columns {
        let value = take(&column.name(), column.kind)?;
        if !value.is_null() {
            *column.path.split('.').try_fold(&mut document, field_of)? = value;
        }
    }
    let is_own = |name: &String| [row::ID, row::VERSION, row::DELETED].contains(&name.as_str());
    let is_live_row = row.get(row::DELETED) == Some(&Value::Bool(false)) && row.keys().all(is_own);
    is_live_row.then(|| of_document(document)).flatten()
}

fn field_of<'a>(document: &'a mut Value, name: &str) -> Option<&'a mut Value> {
    Some(document.as_object_mut()?.entry(name).or_insert(json!({})))
}

/// The plain value for one as Kafka Connect writes it.
fn of_connect(value: Value, kind: ColumnType) -> Option<Value> {
    Some(match kind {
        ColumnType::Json => parse(value.as_str()?.as_bytes())?,
        ColumnType::Timestamp => row::iso_date(value.as_i64()?).into(),
        ColumnType::Decimal { scale, .. } => {
            let bytes = BASE64_STANDARD.decode(value.as_str()?).ok()?;
            let (&first, rest) = bytes.split_first()?;
            let digits = rest
                .iter()
                .fold(i128::from(first.cast_signed()), |digits, &byte| digits << 8 | i128::from(byte));
            number(Decimal { digits, exponent: -i32::from(scale) })
        }
        _ => value,
    })
}

fn comparable(value: Value) -> Value {
    match value {
        Value::Number(digits) => of_text(&digits.to_string()),
        // A row has a decimal as text.
        Value::String(text) => of_text(&text),
        Value::Array(elements) => elements.into_iter().map(comparable).collect(),
        Value::Object(fields) => match unwrapped(&fields) {
            Some(text) => of_text(&text),
            None => {
                let fields = fields.into_iter().map(|(name, value)| (name, comparable(value)));
                let is_absent =
                    |value: &Value| value.is_null() || value.as_object().is_some_and(Map::is_empty);
                Map::from_iter(fields.filter(|(_, value)| !is_absent(value))).into()
            }
        },
        Value::Null | Value::Bool(_) => value,
    }
}

fn of_text(text: &str) -> Value {
    Decimal::parse(text).map_or_else(|| text.into(), number)
}

fn number(number: Decimal) -> Value {
    let Decimal { digits, exponent } = number.normalized();
    format!("{digits}e{exponent}").into()
}

/// The plain text of a value in one of Extended JSON's wrappers.
fn unwrapped(wrapper: &Map<String, Value>) -> Option<String> {
    let (tag, value) = wrapper.iter().next().filter(|_| wrapper.len() == 1)?;
    match (tag.as_str(), value) {
        ("$oid" | "$numberInt" | "$numberLong" | "$numberDouble" | "$numberDecimal", Value::String(text)) => {
            Some(text.clone())
        }
        ("$date", Value::String(date)) => {
            Some(row::iso_date(DateTime::parse_rfc3339_str(date).ok()?.timestamp_millis()))
        }
        ("$date", millis) => Some(row::iso_date(millis["$numberLong"].as_str()?.parse().ok()?)),
        ("$binary", binary) if binary["subType"] == "00" => binary["base64"].as_str().map(str::to_owned),
        ("$binary", binary) if binary["subType"] == "04" => {
            let uuid = BASE64_STANDARD.decode(binary["base64"].as_str()?).ok()?.try_into().ok()?;
            String::from_utf8(row::uuid_text(&uuid).to_vec()).ok()
        }
        _ => None,
    }
}
