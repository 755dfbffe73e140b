//! One collection's format, in both directions: what a document would be published as, and what a record says.

use std::borrow::Cow;
use std::rc::Rc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::content::{Content, JsonStyle, parse};
use super::rows::RowCodec;
use crate::config::{Format, Settings};
use crate::consumer::{TruncatedArray, UpdateDescription};
use crate::event::{Change, Commit, DocumentKey, Event, EventId, Images, NO_SHARD, Namespace, Timestamp};
use crate::format::connect::Wrapper;
use crate::format::debezium::JsonEnvelope;
use crate::format::row::IdStyle;
use crate::format::{Json, JsonMode, KeyFormat, KeySchema};
use crate::raw::{Document, Malformed};
use crate::route::{KeyHash, Placement, RecordValue, place};
use crate::sink::Route;

/// What a record does to its document.
#[derive(Debug)]
pub enum Effect {
    Put(Content),
    Update(UpdateDescription),
    Delete,
    /// The value is not in this format.
    Unreadable,
}

pub struct Codec {
    route: Rc<Route>,
    format: Format,
    mode: JsonMode,
    /// These two leave out the schemas, which say nothing about a document.
    bare_format: KeyFormat,
    envelope: JsonEnvelope,
    pub key_schema: KeySchema,
    /// For rows. `None` while the topic has had none.
    pub rows: Option<RowCodec>,
}

impl Codec {
    pub fn new(settings: &Settings, namespace: Namespace<'_>, route: Rc<Route>) -> Self {
        Self {
            format: settings.format,
            mode: settings.json,
            bare_format: route.key.bare(),
            envelope: JsonEnvelope::new(&settings.name, namespace, Wrapper::default()),
            key_schema: KeySchema::default(),
            rows: None,
            route,
        }
    }

    /// The record key in JSON, less any schema.
    pub fn key(&self, key: DocumentKey<'_>) -> Result<Vec<u8>, Malformed> {
        // Without a schema, this is what the stream is likely to choose.
        let like_this = || IdStyle::of_most(key.id());
        let (ids, mut bytes) =
            (self.rows.as_ref().map_or_else(like_this, |rows| rows.schema.ids), Vec::new());
        self.bare_format.write(&mut bytes, &insert(key, Document::EMPTY), KeySchema { id: None, ids })?;
        Ok(bytes)
    }

    /// A key from the topic, as [`key`](Self::key) would give it.
    pub fn bare_key<'a>(&self, key: &'a [u8]) -> Cow<'a, [u8]> {
        self.route.key.to_bare(key)
    }

    /// The key that the stream writes for a [`bare_key`](Self::bare_key).
    pub fn full_key<'a>(&self, bare: &'a [u8]) -> Cow<'a, [u8]> {
        self.route.key.to_full(bare, self.key_schema)
    }

    /// A record's [`bare_key`](Self::bare_key), and its [`other_key`](super::spill::TopicRecord::other_key).
    pub fn split_key<'a>(&self, key: &'a [u8]) -> (Cow<'a, [u8]>, Vec<u8>) {
        let bare = self.bare_key(key);
        let other = if *self.full_key(&bare) == *key { Vec::new() } else { key.to_vec() };
        (bare, other)
    }

    /// What picks the document's partition. `None` for a broadcast.
    pub fn placed_by(
        &self,
        key: DocumentKey<'_>,
        document: Document<'_>,
    ) -> Result<Option<KeyHash>, Malformed> {
        Ok(match place(&insert(key, document), Images::default(), &self.route.plan.partitioning)?.0 {
            Placement::ByKey => Some(KeyHash::of(&self.full_key(&self.key(key)?))),
            Placement::ByHash(hash) => Some(hash),
            _ => None,
        })
    }

    /// Whether the row of this document, as it was before redaction, depends on a column that the stream has yet to choose.
    pub fn awaits_column(&self, document: Document<'_>) -> bool {
        self.format == Format::Row
            && self.rows.as_ref().is_none_or(|rows| rows.wants_column(&self.route.plan, document))
    }

    /// What a consumer would have of this document, which must be [shaped](crate::route::Plan::shaped).
    pub fn published(&self, key: DocumentKey<'_>, document: Document<'_>) -> Result<Content, Malformed> {
        let mut bytes = Vec::new();
        let mut json = Json::new(&mut bytes, self.mode);
        let effect = match (self.format, &self.rows) {
            (Format::Debezium, _) => {
                self.envelope.write(&mut json, &insert(key, document), Images::default(), None, 0)?;
                of_envelope(&bytes)
            }
            (Format::Row, Some(rows)) => rows.published(&insert(key, document), self.mode)?.map(Effect::Put),
            // A topic of rows without a schema has no row that this could be compared with.
            (Format::ChangeEvent, _) | (Format::Row, None) => {
                json.document(document)?;
                of_document(&bytes)
            }
        };
        if let Some(Effect::Put(content)) = effect { Ok(content) } else { Err(Malformed::Depth) }
    }

    /// The value must be JSON.
    pub fn effect(&self, value: &[u8]) -> Effect {
        let effect = match (self.format, self.route.plan.value) {
            _ if value.is_empty() => Some(Effect::Delete),
            (Format::Debezium, _) => of_envelope(value),
            (Format::Row, _) => self.rows.as_ref().and_then(|rows| rows.read(value)).map(Effect::Put),
            (Format::ChangeEvent, RecordValue::Event) => of_event(value),
            (Format::ChangeEvent, RecordValue::Document) => of_document(value),
        };
        effect.unwrap_or(Effect::Unreadable)
    }
}

/// An insert event to format a key or a document with. Its other fields are placeholders.
fn insert<'a>(key: DocumentKey<'a>, document: Document<'a>) -> Event<'a> {
    Event {
        id: EventId::of_change(Timestamp::ZERO, NO_SHARD, 0),
        commit: Commit { ts: Timestamp::ZERO, wall_millis: None, transaction: None },
        namespace: Namespace::parse(b""),
        change: Change::Insert { key, document },
    }
}

fn of_document(value: &[u8]) -> Option<Effect> {
    Content::new(parse(value)?, JsonStyle::Extended).map(Effect::Put)
}

/// The public `ChangeEvent` cannot be used: it takes users' fields such as `$date` for wrappers, and may fail on them.
fn of_event(value: &[u8]) -> Option<Effect> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Fields {
        operation_type: String,
        full_document: Option<Value>,
        update_description: Option<Value>,
    }
    let Fields { operation_type, full_document, update_description } = parse(value)?;
    match (operation_type.as_str(), full_document) {
        ("delete", _) => Some(Effect::Delete),
        ("insert" | "replace" | "update", Some(document)) => {
            Content::new(document, JsonStyle::Extended).map(Effect::Put)
        }
        ("update", None) => {
            let mut description = update_description?;
            let updated = std::mem::replace(description.get_mut("updatedFields")?, json!({}));
            let updated_fields = Content::new(updated, JsonStyle::Extended)?.0;
            Some(Effect::Update(UpdateDescription {
                updated_fields,
                ..serde_json::from_value(description).ok()?
            }))
        }
        _ => None,
    }
}

fn of_envelope(value: &[u8]) -> Option<Effect> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Fields {
        /// With a schema, the other fields are in here.
        payload: Option<Box<Fields>>,
        op: Option<String>,
        after: Option<String>,
        update_description: Option<Description>,
    }
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Description {
        updated_fields: String,
        removed_fields: Option<Vec<String>>,
        truncated_arrays: Option<Vec<Truncation>>,
    }
    #[derive(Deserialize)]
    struct Truncation {
        field: String,
        size: usize,
    }
    let content = |json: String| Content::new(parse(json.as_bytes())?, JsonStyle::Java);
    let mut outer: Fields = parse(value)?;
    let Fields { op, after, update_description, .. } = outer.payload.take().map_or(outer, |payload| *payload);
    match (op?.as_str(), after) {
        ("d", _) => Some(Effect::Delete),
        ("c" | "r" | "u", Some(document)) => content(document).map(Effect::Put),
        ("u", None) => {
            let Description { updated_fields, removed_fields, truncated_arrays } = update_description?;
            let truncations = truncated_arrays.into_iter().flatten();
            Some(Effect::Update(UpdateDescription {
                updated_fields: content(updated_fields)?.0,
                removed_fields: removed_fields.unwrap_or_default(),
                truncated_arrays: truncations
                    .map(|it| TruncatedArray { field: it.field, new_size: it.size })
                    .collect(),
                ..UpdateDescription::default()
            }))
        }
        _ => None,
    }
}
