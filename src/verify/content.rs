//! A document as a consumer of the topic has it.
//!
//! Both sides are compared as the JSON that is published, so what a format cannot tell apart is no difference. That JSON
//! is held in BSON's tree only so that [`apply_update`] can change it: a wrapper such as `$oid` stays a document.

use bson::{Bson, DateTime, Document, doc};
use serde::de::DeserializeOwned;
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3Default;

use crate::consumer::{UpdateDescription, apply_update};
use crate::raw::MAX_DEPTH;

/// Code with scope takes two levels of JSON for one of BSON, and an event and a wrapper add a few.
pub const MAX_JSON_DEPTH: usize = 2 * MAX_DEPTH + 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JsonStyle {
    Extended,
    /// Debezium spells some values in one way in a document, and in another in an update.
    Java,
}

#[derive(Debug)]
pub struct Content(pub Document);

impl Content {
    /// `None` unless `json` is an object.
    pub fn new(json: Value, style: JsonStyle) -> Option<Self> {
        let Value::Object(fields) = json else { return None };
        Some(Self(fields.into_iter().map(|(name, value)| (name, tree(value, style))).collect()))
    }

    /// `None` if the update cannot have been made to this document.
    pub fn updated(mut self, update: &UpdateDescription) -> Option<Self> {
        apply_update(&mut self.0, update).ok().map(|()| self)
    }

    /// The order of fields does not count, since an update does not say when one moved.
    pub fn digest(&self) -> u128 {
        let mut hasher = Xxh3Default::new();
        hash_fields(&mut hasher, &self.0);
        hasher.digest128()
    }

    /// Whether the document has the values of this record key, which is in relaxed JSON.
    pub fn has_key<'a>(&self, key: &[u8], paths: impl Iterator<Item = &'a [u8]>) -> bool {
        let mut own = Document::new();
        for path in paths.map(String::from_utf8_lossy) {
            let mut names = path.split('.');
            let first = names.next().and_then(|name| self.0.get(name));
            let value = names.fold(first, |value, name| value?.as_document()?.get(name));
            own.extend(value.map(|value| (path.to_string(), value.clone())));
        }
        let relaxed = |json: Value| Bson::try_from(json).ok().map(Bson::into_relaxed_extjson);
        parse(key).and_then(relaxed) == relaxed(Bson::from(own).into_relaxed_extjson())
    }
}

/// `None` unless the text is JSON for a `T`, nested no deeper than optail writes it.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> Option<T> {
    serde_json::from_slice(json).ok().or_else(|| {
        let mut parser = serde_json::Deserializer::from_slice(json);
        parser.disable_recursion_limit();
        let parsed = (depth(json) <= MAX_JSON_DEPTH).then(|| T::deserialize(&mut parser).ok())?;
        parser.end().ok().and(parsed)
    })
}

fn depth(json: &[u8]) -> usize {
    let (mut bytes, mut is_in_text, mut depth, mut deepest) = (json.iter(), false, 0_usize, 0);
    while let Some(byte) = bytes.next() {
        match (byte, is_in_text) {
            (b'"', _) => is_in_text = !is_in_text,
            (b'\\', true) => drop(bytes.next()),
            (b'{' | b'[', false) => depth += 1,
            (b'}' | b']', false) => depth = depth.saturating_sub(1),
            _ => {}
        }
        deepest = deepest.max(depth);
    }
    deepest
}

fn tree(json: Value, style: JsonStyle) -> Bson {
    match json {
        Value::Null => Bson::Null,
        Value::Bool(truth) => truth.into(),
        Value::Number(number) => number.as_i64().map_or_else(|| number.as_f64().into(), Bson::Int64),
        Value::String(text) => text.into(),
        Value::Array(elements) => Bson::Array(elements.into_iter().map(|it| tree(it, style)).collect()),
        Value::Object(fields) => {
            let fields = fields.into_iter().map(|(name, value)| (name, tree(value, style))).collect();
            (style == JsonStyle::Java).then(|| respelt(&fields)).flatten().unwrap_or(Bson::Document(fields))
        }
    }
}

/// One spelling for each value that has two in Debezium's format.
fn respelt(wrapper: &Document) -> Option<Bson> {
    let (tag, value) = wrapper.iter().next().filter(|_| wrapper.len() == 1)?;
    Some(match (tag.as_str(), value) {
        ("$numberLong", Bson::String(digits)) => Bson::Int64(digits.parse().ok()?),
        ("$date", Bson::String(date)) => {
            doc! { "$date": DateTime::parse_rfc3339_str(date).ok()?.timestamp_millis() }.into()
        }
        ("$binary", Bson::Document(parts)) => {
            doc! { "$binary": parts.get("base64")?, "$type": parts.get("subType")? }.into()
        }
        ("$regularExpression", Bson::Document(parts)) => {
            doc! { "$regex": parts.get("pattern")?, "$options": parts.get("options")? }.into()
        }
        _ => return None,
    })
}

fn hash_fields(hasher: &mut Xxh3Default, fields: &Document) {
    let mut fields = Vec::from_iter(fields);
    fields.sort_unstable_by_key(|&(name, _)| name);
    hasher.update(&fields.len().to_le_bytes());
    for (name, value) in fields {
        hash_text(hasher, name);
        hash_value(hasher, value);
    }
}

fn hash_value(hasher: &mut Xxh3Default, value: &Bson) {
    hasher.update(&[value.element_type() as u8]);
    match value {
        Bson::Boolean(truth) => hasher.update(&[u8::from(*truth)]),
        Bson::Int64(number) => hasher.update(&number.to_le_bytes()),
        Bson::Double(number) => hasher.update(&number.to_le_bytes()),
        Bson::String(text) => hash_text(hasher, text),
        Bson::Document(fields) => hash_fields(hasher, fields),
        Bson::Array(elements) => {
            hasher.update(&elements.len().to_le_bytes());
            elements.iter().for_each(|element| hash_value(hasher, element));
        }
        // JSON has only null besides.
        _ => {}
    }
}

fn hash_text(hasher: &mut Xxh3Default, text: &str) {
    hasher.update(&text.len().to_le_bytes());
    hasher.update(text.as_bytes());
}
