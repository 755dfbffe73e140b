//! Any BSON value as Debezium turns it into Kafka Connect's data, and as Connect's converters then write that.
//!
//! The bytes of a key decide its partition, so text is escaped just as the JSON converter escapes it.

use std::collections::HashMap;

use serde_json::{Value as Tree, json};

use super::java_json::{JavaJson, Style};
use crate::event::{Timestamp, hex_pair};
use crate::format::row::write_iso_date;
use crate::format::text::{name_of_non_finite, repaired, write_base64};
use crate::format::{Json, JsonMode, connect};
use crate::raw::{Decoded, MAX_DEPTH, Malformed, Value};

/// Each document of an array is written with the fields of all the others. Beyond this many, it is written as text.
const MAX_MERGED_FIELDS: usize = 256;

#[derive(Clone, PartialEq)]
pub enum ConnectType<'a> {
    Null,
    Boolean,
    Int32,
    Int64,
    Double,
    String,
    Bytes,
    Timestamp,
    Array(Box<Self>),
    Struct(Vec<(&'a [u8], Self)>),
    /// A string of relaxed Extended JSON, for what Connect has no type for, such as an array of mixed types.
    JsonText,
}

impl<'a> ConnectType<'a> {
    pub fn of(value: Value<'a>) -> Result<Self, Malformed> {
        Self::at_depth(value, 0)
    }

    fn at_depth(value: Value<'a>, depth: usize) -> Result<Self, Malformed> {
        let within = |field: Result<(&'a [u8], Value<'a>), Malformed>| {
            field.and_then(|(name, value)| Ok((name, Self::at_depth(value, depth + 1)?)))
        };
        Ok(match value.decode()? {
            _ if depth == MAX_DEPTH => return Err(Malformed::Depth),
            Decoded::Null => Self::Null,
            Decoded::Bool(_) => Self::Boolean,
            Decoded::Int32(_) => Self::Int32,
            Decoded::Int64(_) => Self::Int64,
            Decoded::Double(_) => Self::Double,
            Decoded::String(_) | Decoded::ObjectId(_) | Decoded::Decimal(_) => Self::String,
            Decoded::Binary { .. } => Self::Bytes,
            Decoded::Date { .. } | Decoded::Timestamp(_) => Self::Timestamp,
            Decoded::Document(document) => {
                Self::Struct(document.fields().map(within).collect::<Result<_, _>>()?)
            }
            Decoded::Array(array) => Self::Array(Box::new(
                array
                    .fields()
                    .map(within)
                    .try_fold(Self::Null, |all, next| Ok::<_, Malformed>(all.merged(next?.1)))?,
            )),
            _ => Self::JsonText,
        })
    }

    fn merged(self, other: Self) -> Self {
        match (self, other) {
            (Self::Null, only) | (only, Self::Null) => only,
            (one, other) if one == other => one,
            (Self::Int32 | Self::Int64, Self::Int32 | Self::Int64) => Self::Int64,
            (Self::Int32 | Self::Double, Self::Int32 | Self::Double) => Self::Double,
            (Self::Array(one), Self::Array(other)) => Self::Array(Box::new(one.merged(*other))),
            (Self::Struct(mut fields), Self::Struct(others)) => {
                for (name, other) in others {
                    if fields.len() > MAX_MERGED_FIELDS {
                        return Self::JsonText;
                    }
                    match fields.iter_mut().find(|(known, _)| *known == name) {
                        Some((_, known)) => *known = std::mem::replace(known, Self::Null).merged(other),
                        None => fields.push((name, other)),
                    }
                }
                Self::Struct(fields)
            }
            _ => Self::JsonText,
        }
    }

    /// A struct takes the `name`, and those within it add their fields' names to it.
    pub fn schema(&self, name: &str) -> Tree {
        let plain = |kind| json!({ "type": kind, "optional": true });
        match self {
            Self::Null | Self::String | Self::JsonText => plain("string"),
            Self::Boolean => plain("boolean"),
            Self::Int32 => plain("int32"),
            Self::Int64 => plain("int64"),
            Self::Double => plain("double"),
            Self::Bytes => plain("bytes"),
            Self::Timestamp => {
                json!({ "type": "int64", "optional": true, "name": connect::TIMESTAMP, "version": 1 })
            }
            Self::Array(items) => json!({ "type": "array", "items": items.schema(name), "optional": true }),
            Self::Struct(fields) if fields.is_empty() => {
                json!({ "type": "struct", "fields": [], "optional": true })
            }
            Self::Struct(fields) => {
                let fields = Tree::from_iter(fields.iter().map(|(field, kind)| {
                    let field = repaired(field);
                    let mut schema = kind.schema(&format!("{name}.{field}"));
                    schema["field"] = field.into();
                    schema
                }));
                json!({ "type": "struct", "fields": fields, "optional": true, "name": name })
            }
        }
    }

    /// As the JSON converter writes it. The value must be one that this type was made from.
    pub fn write(&self, out: &mut Vec<u8>, value: Value<'_>) -> Result<(), Malformed> {
        let mut json = Json::new(out, JsonMode::Relaxed);
        match (self, value.decode()?) {
            (_, Decoded::Null) => json.raw("null"),
            (Self::Struct(fields), Decoded::Document(document)) => {
                let values: HashMap<_, _> = document.fields().collect::<Result<_, _>>()?;
                json.list(b"{}", fields.iter(), |json, (name, kind)| {
                    write_string(json.out, name);
                    json.raw(":");
                    let value = values.get(name).copied().unwrap_or(Value::NULL);
                    kind.write(json.out, value)
                })?;
            }
            (Self::Array(items), Decoded::Array(array)) => {
                json.list(b"[]", array.fields(), |json, element| items.write(json.out, element?.1))?;
            }
            (Self::Timestamp, Decoded::Date { millis }) => json.number(millis),
            (Self::Timestamp, Decoded::Timestamp(bits)) => {
                json.number(i64::from(Timestamp::from_bits(bits).seconds) * 1000);
            }
            (Self::JsonText, _) => {
                let mut text = Vec::new();
                Json::new(&mut text, JsonMode::Relaxed).value(value)?;
                write_string(out, &text);
            }
            (_, Decoded::Double(number)) if !number.is_finite() => {
                write_string(out, name_of_non_finite(number))
            }
            (Self::String | Self::Bytes, _) => write_string(out, &text_of(value)?),
            _ => JavaJson::<false>::new(out, Style::Key).value(value)?,
        }
        Ok(())
    }
}

/// As Connect writes a value into a header.
pub fn text_of(value: Value<'_>) -> Result<Vec<u8>, Malformed> {
    let mut text = Vec::new();
    match value.decode()? {
        Decoded::String(string) => text.extend_from_slice(repaired(string).as_bytes()),
        Decoded::ObjectId(id) => text.extend_from_slice(id.map(hex_pair).as_flattened()),
        Decoded::Decimal(bytes) => text = bson::Decimal128::from_bytes(bytes).to_string().into_bytes(),
        Decoded::Binary { bytes, .. } => write_base64(&mut text, bytes),
        Decoded::Date { millis } => write_iso_date(&mut text, millis),
        _ => match ConnectType::of(value)? {
            ConnectType::JsonText => Json::new(&mut text, JsonMode::Relaxed).value(value)?,
            kind => kind.write(&mut text, value)?,
        },
    }
    Ok(text)
}

fn write_string(out: &mut Vec<u8>, text: &[u8]) {
    out.push(b'"');
    for character in repaired(text).chars() {
        match character {
            '"' | '\\' => out.extend([b'\\', character as u8]),
            '\u{8}' => out.extend(br"\b"),
            '\u{c}' => out.extend(br"\f"),
            '\n' => out.extend(br"\n"),
            '\r' => out.extend(br"\r"),
            '\t' => out.extend(br"\t"),
            ' '..='\u{ffff}' => out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
            _ => character
                .encode_utf16(&mut [0; 2])
                .iter()
                .for_each(|unit| out.extend(format!("\\u{unit:04X}").bytes())),
        }
    }
    out.push(b'"');
}
