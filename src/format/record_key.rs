//! One collection's record keys, in both directions.

use std::borrow::Cow;

use serde_json::Value as Tree;

use super::avro::{self, Avro, SchemaId};
use super::connect::{self, Wrapper};
use super::key::{self, RecordKey};
use super::key_reader::read_record_key;
use super::row::{self, IdStyle};
use super::{Json, JsonMode, debezium};
use crate::event::Event;
use crate::raw::{DocumentBuf, Malformed, Value};

/// What the bytes of a key depend on besides the settings. The default gives JSON.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct KeySchema {
    /// Set for Avro.
    pub id: Option<SchemaId>,
    /// For rows.
    pub ids: IdStyle,
}

/// Debezium's keys and those of rows have one string. A *bare* key is such a key in JSON, with no schema.
#[derive(Clone)]
pub enum KeyFormat {
    DocumentKey(RecordKey),
    Debezium(Wrapper),
    Row(Wrapper),
}

impl KeyFormat {
    pub fn debezium(topic: &str, has_schema: bool) -> Self {
        Self::Debezium(Wrapper::new(has_schema, || connect::key(topic, debezium::KEY_FIELD)))
    }

    pub fn row(topic: &str, has_schema: bool) -> Self {
        Self::Row(Wrapper::new(has_schema, || connect::key(topic, row::ID)))
    }

    /// `None` for a format that has no schemas.
    pub fn avro_schema(&self, topic: &str) -> Option<Tree> {
        self.field().map(|(field, _)| avro::from_connect(&connect::key(topic, field)))
    }

    /// How many bytes at the start of a key in JSON say nothing about its document.
    pub fn schema_bytes(&self) -> usize {
        self.field().map_or(0, |(_, wrapper)| wrapper.bytes())
    }

    /// The same format, for bare keys.
    pub fn bare(&self) -> Self {
        match self {
            Self::DocumentKey(_) => self.clone(),
            Self::Debezium(_) => Self::Debezium(Wrapper::default()),
            Self::Row(_) => Self::Row(Wrapper::default()),
        }
    }

    #[inline]
    pub fn write(&self, out: &mut Vec<u8>, event: &Event<'_>, schema: KeySchema) -> Result<(), Malformed> {
        let id = || event.change.key().and_then(|key| key.id()).unwrap_or(Value::NULL);
        match (self, schema.id) {
            (Self::DocumentKey(kind), _) => key::write(out, event, *kind),
            (Self::Debezium(_), Some(schema_id)) => {
                debezium::write_avro_key(&mut Avro::with_header(out, schema_id), id())
            }
            (Self::Debezium(wrapper), None) => wrapper
                .write(&mut Json::new(out, JsonMode::Relaxed), |json| debezium::write_bare_key(json, id())),
            (Self::Row(_), Some(schema_id)) => {
                Avro::with_header(out, schema_id).text_with(|out| row::write_id(out, id(), schema.ids))
            }
            (Self::Row(wrapper), None) => wrapper.write(&mut Json::new(out, JsonMode::Relaxed), |json| {
                json.raw(r#"{"_id":"#);
                json.text_with(|out| row::write_id(out, id(), schema.ids))?;
                json.raw("}");
                Ok(())
            }),
        }
    }

    /// The document key in a key of this format, or of one that the topic has had before.
    pub fn read(&self, key: &[u8], schema: KeySchema) -> Option<DocumentBuf> {
        match self {
            Self::Row(_) if let Some(text) = self.text_in(key) => row::read_id(&text, schema.ids),
            Self::Debezium(_) if avro::split_header(key).is_some() => read_record_key(&self.to_bare(key)),
            _ => read_record_key(key),
        }
    }

    /// A key of another format is left as it is.
    pub fn to_bare<'a>(&self, key: &'a [u8]) -> Cow<'a, [u8]> {
        let Some(((field, _), text)) = self.field().and_then(|it| Some((it, self.text_in(key)?))) else {
            return key.into();
        };
        let mut bare = format!(r#"{{"{field}":"#).into_bytes();
        Json::new(&mut bare, JsonMode::Relaxed).text(text.as_bytes());
        bare.push(b'}');
        bare.into()
    }

    /// The key that the stream writes in place of a bare one.
    pub fn to_full<'a>(&self, bare: &'a [u8], schema: KeySchema) -> Cow<'a, [u8]> {
        match (self.field(), schema.id) {
            (Some((_, wrapper)), None) => wrapper.around(bare).into(),
            (_, Some(schema_id)) if let Some(text) = self.text_in(bare) => {
                let mut full = Vec::new();
                Avro::with_header(&mut full, schema_id).text(text.as_bytes());
                full.into()
            }
            _ => bare.into(),
        }
    }

    /// The one string of a key, in any encoding.
    fn text_in(&self, key: &[u8]) -> Option<String> {
        let (field, _) = self.field()?;
        avro::read_key_text(key).map(str::to_owned).or_else(|| {
            let key: Tree = serde_json::from_slice(key).ok()?;
            let fields = key.get("payload").unwrap_or(&key).as_object().filter(|fields| fields.len() == 1)?;
            fields.get(field)?.as_str().map(str::to_owned)
        })
    }

    fn field(&self) -> Option<(&'static str, &Wrapper)> {
        match self {
            Self::DocumentKey(_) => None,
            Self::Debezium(wrapper) => Some((debezium::KEY_FIELD, wrapper)),
            Self::Row(wrapper) => Some((row::ID, wrapper)),
        }
    }
}
