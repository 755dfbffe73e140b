//! A document's `_id` as text, which is a row's key.
//!
//! Invariant: two ids have the same text exactly if MongoDB holds them equal. Most are written plainly, such as `7` or an
//! ObjectId's hex digits. An id whose plain text would read back as another id is written as `{"_id":VALUE}` instead, in
//! relaxed Extended JSON.

use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime};
use serde::{Deserialize, Serialize};

use super::cell::{SQL_DATES, UUID_SUBTYPE, whole};
use super::plain::{iso_date, uuid_text, write_iso_date};
use crate::event::hex_pair;
use crate::format::key::write_as_id;
use crate::format::key_reader::read_record_key;
use crate::format::{Json, JsonMode};
use crate::raw::{Decimal, Decoded, Document, DocumentBuf, Kind, MAX_DEPTH, Malformed, Value};

const WRAPPED: &str = r#"{"_id":"#;
/// For an id that JSON cannot hold, as it has invalid UTF-8. The hex digits of its BSON follow.
const RAW: &str = r#"{"_id":{"$bson":""#;

/// Who keeps a plain text that two ids could have, such as `7` and `"7"`. It is settled with a topic's first row.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum IdStyle {
    /// The number, ObjectId, UUID, date or document.
    #[default]
    Typed,
    /// The string.
    Strings,
}

impl IdStyle {
    pub fn of_most<'a>(ids: impl IntoIterator<Item = Value<'a>>) -> Self {
        let lead_of_strings: i64 =
            ids.into_iter().map(|id| if id.kind() == Kind::String { 1 } else { -1 }).sum();
        if lead_of_strings > 0 { Self::Strings } else { Self::Typed }
    }
}

/// The text is valid UTF-8, and has no zero byte.
#[inline]
pub fn write_id(out: &mut Vec<u8>, id: Value<'_>, style: IdStyle) -> Result<(), Malformed> {
    match (style, id.decode()?) {
        (_, Decoded::String(text) | Decoded::Symbol(text)) if is_plain_string(text, style) => {
            out.extend(text)
        }
        (IdStyle::Typed, Decoded::ObjectId(id)) => out.extend(id.map(hex_pair).as_flattened()),
        (IdStyle::Typed, Decoded::Binary { subtype: UUID_SUBTYPE, bytes })
            if let Ok(uuid) = bytes.try_into() =>
        {
            out.extend(uuid_text(uuid));
        }
        (IdStyle::Typed, Decoded::Date { millis }) if SQL_DATES.contains(&millis) => {
            write_iso_date(out, millis)
        }
        (IdStyle::Typed, number) if let Some(number) = whole(number) => {
            out.extend(itoa::Buffer::new().format(number).as_bytes());
        }
        _ => write_as_json(out, id, style)?,
    }
    Ok(())
}

/// The document key that has this text. `None` if no document can have it.
pub fn read_id(text: &str, style: IdStyle) -> Option<DocumentBuf> {
    let owned = |bytes: &[u8]| Document::new(bytes).ok().map(DocumentBuf::from);
    let of = |id: Bson| owned(&bson::Document::from_iter([("_id".to_owned(), id)]).to_vec().ok()?);
    match text.strip_prefix(RAW) {
        Some(digits) => owned(&hex::decode(digits.strip_suffix(r#""}}"#)?).ok()?),
        None if text.starts_with(WRAPPED) => read_record_key(text.as_bytes()),
        None if style == IdStyle::Strings => of(text.into()),
        None if text.starts_with('{') => read_record_key(format!("{WRAPPED}{text}}}").as_bytes()),
        None => of(typed_reading(text).unwrap_or_else(|| text.into())),
    }
}

#[inline]
fn is_plain_string(text: &[u8], style: IdStyle) -> bool {
    let is_free = |text: &str| match style {
        IdStyle::Strings => !text.starts_with(WRAPPED),
        IdStyle::Typed => !text.starts_with('{') && typed_reading(text).is_none(),
    };
    !text.contains(&0) && simdutf8::basic::from_utf8(text).is_ok_and(is_free)
}

/// The value other than a string whose plain text is exactly this.
fn typed_reading(text: &str) -> Option<Bson> {
    let number = || text.parse().ok().filter(|it: &i64| it.to_string() == text).map(Bson::Int64);
    let object_id = || {
        let id: [u8; 12] = hex::decode(text).ok()?.try_into().ok()?;
        (hex::encode(id) == text).then(|| Bson::ObjectId(id.into()))
    };
    let uuid = || {
        let bytes = hex::decode(text.replace('-', "")).ok()?;
        (uuid_text(bytes[..].try_into().ok()?) == text.as_bytes())
            .then_some(Bson::Binary(Binary { subtype: BinarySubtype::Uuid, bytes }))
    };
    let date = || {
        let date = DateTime::parse_rfc3339_str(text).ok()?;
        (SQL_DATES.contains(&date.timestamp_millis()) && iso_date(date.timestamp_millis()) == text)
            .then_some(Bson::DateTime(date))
    };
    number().or_else(object_id).or_else(uuid).or_else(date)
}

fn write_as_json(out: &mut Vec<u8>, id: Value<'_>, style: IdStyle) -> Result<(), Malformed> {
    let (mut key, start) = (DocumentBuf::default(), out.len());
    push_normalized(&mut key, b"_id", id, 0)?;
    let id = key.view().at(b"_id").unwrap_or(Value::NULL);
    let mut json = Json::new(out, JsonMode::Relaxed);
    json.value(id)?;
    if json.repaired_text() {
        out.truncate(start);
        out.extend([RAW, &hex::encode(key.view().bytes()), r#""}}"#].concat().bytes());
    } else if style == IdStyle::Strings
        || id.kind() != Kind::Document
        || out[start..].starts_with(WRAPPED.as_bytes())
    {
        out.truncate(start);
        write_as_id(out, id)?;
    }
    Ok(())
}

/// MongoDB compares numbers by value, and lets an `_id` become an equal one of another type. So each gets one form.
fn push_normalized(
    out: &mut DocumentBuf,
    name: &[u8],
    value: Value<'_>,
    depth: usize,
) -> Result<(), Malformed> {
    let within = |document: Document<'_>| {
        let mut normalized = DocumentBuf::default();
        for field in document.fields() {
            let (name, value) = field?;
            push_normalized(&mut normalized, name, value, depth + 1)?;
        }
        Ok(normalized)
    };
    match value.decode()? {
        _ if depth == MAX_DEPTH => return Err(Malformed::Depth),
        number if let Some(number) = whole(number) => out.push_int64(name, number),
        Decoded::Decimal(bytes) => push_normalized_decimal(out, name, bytes),
        Decoded::Symbol(text) => out.push_text(name, text),
        Decoded::Document(document) => out.push(name, within(document)?.view().into()),
        Decoded::Array(array) => out.push(name, Value::array(within(array)?.view())),
        _ => out.push(name, value),
    }
    Ok(())
}

fn push_normalized_decimal(out: &mut DocumentBuf, name: &[u8], bytes: [u8; 16]) {
    let nearest: f64 = bson::Decimal128::from_bytes(bytes).to_string().parse().unwrap_or(f64::NAN);
    let Some(number) = Decimal::of_decimal128(bytes).map(Decimal::normalized) else {
        return out.push_double(name, nearest);
    };
    // The server compares the two at a decimal's 34 digits.
    if Decimal::parse(&format!("{nearest:.33e}")).map(Decimal::normalized) == Some(number) {
        return out.push_double(name, nearest);
    }
    let shortest = format!("{}E{}", number.digits, number.exponent).parse::<bson::Decimal128>();
    out.push_decimal(name, shortest.map_or(bytes, |it| it.bytes()));
}
