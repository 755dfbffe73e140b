//! A rule's `outbox`. Its options have the names and the defaults of Debezium's `MongoEventRouter`.

use std::collections::BTreeMap;

use clap::ValueEnum;
use toml::{Table, Value};

use super::keys::{InvalidValue, dotted_entries, suggestion};
use crate::outbox::{AdditionalField, Converter, FieldPlacement, OnUpdate, Outbox, TopicRouter};

/// Each option with its default. An empty one has none.
const OPTIONS: [(&str, &str); 17] = [
    ("collection.field.event.id", "_id"),
    ("collection.field.event.key", "aggregateid"),
    ("collection.field.event.payload", "payload"),
    ("collection.field.event.timestamp", ""),
    ("collection.field.event.schema.version", ""),
    // Debezium takes it, and makes no use of it.
    ("collection.field.event.type", ""),
    ("collection.fields.additional.placement", ""),
    ("collection.field.additional.missing", "error"),
    ("collection.expand.json.payload", "false"),
    ("collection.op.invalid.behavior", "warn"),
    ("route.by.field", "aggregatetype"),
    ("route.topic.regex", "(?<routedByValue>.*)"),
    ("route.topic.replacement", "outbox.event.${routedByValue}"),
    ("route.tombstone.on.empty.payload", "false"),
    ("route.topic.limit", "100"),
    ("key.converter", ""),
    ("value.converter", ""),
];

type Parsed<T> = Result<T, InvalidValue>;

/// `None` for `outbox = false`.
pub fn outbox(written: &Value) -> Parsed<Option<Outbox>> {
    match written {
        Value::Boolean(false) => Ok(None),
        Value::Boolean(true) => Options::new(&Table::new())?.outbox().map(Some),
        Value::Table(table) => Options::new(table)?.outbox().map(Some),
        _ => Err(InvalidValue::wrong_shape("write true, or a table of options")),
    }
}

struct Options(BTreeMap<&'static str, String>);

impl Options {
    fn new(table: &Table) -> Parsed<Self> {
        let (mut given, names) = (BTreeMap::new(), OPTIONS.map(|(name, _)| name));
        for (key, value) in dotted_entries(table) {
            let Some(name) = names.into_iter().find(|name| name.eq_ignore_ascii_case(&key)) else {
                let fix = suggestion(&key, names.into_iter());
                return Err(InvalidValue::new(
                    format!("has no option {key:?}"),
                    fix.unwrap_or(format!("choose from {}", names.join(", "))),
                ));
            };
            let text =
                |value: &Value| value.as_str().map_or_else(|| value.to_string(), |it| it.trim().to_owned());
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            if given.insert(name, Vec::from_iter(items.iter().map(text)).join(",")).is_some() {
                return Err(InvalidValue::new(format!("has {name} twice"), "remove one"));
            }
        }
        for (name, default) in OPTIONS.into_iter().filter(|(_, default)| !default.is_empty()) {
            given.entry(name).or_insert_with(|| default.to_owned());
        }
        Ok(Self(given))
    }

    fn outbox(&self) -> Parsed<Outbox> {
        let field = |name| self.required(name, "name a field", |it| Some(it.to_owned()));
        let switch = |name| self.required(name, "write true or false", |it| it.to_lowercase().parse().ok());
        let converter = |name| self.optional(name, "write string, json or json-with-schema", converter);
        let placements = self.optional(
            "collection.fields.additional.placement",
            "write FIELD:PLACEMENT or FIELD:PLACEMENT:ALIAS, separated by commas. A placement is header, envelope or \
             partition, and optail has the names payload in the envelope, and id and optail.* in the headers",
            additional_fields,
        )?;
        let topics = TopicRouter::new(&self.0["route.topic.regex"], &self.0["route.topic.replacement"]);
        Ok(Outbox {
            written: serde_json::json!(self.0).to_string(),
            id_field: field("collection.field.event.id")?,
            key_field: field("collection.field.event.key")?,
            payload_field: field("collection.field.event.payload")?,
            route_field: field("route.by.field")?,
            timestamp_field: field("collection.field.event.timestamp").ok(),
            schema_version_field: field("collection.field.event.schema.version").ok(),
            additional_fields: placements.unwrap_or_default(),
            requires_additional_fields: self.required(
                "collection.field.additional.missing",
                "write error or ignore",
                |it| match &*it.to_lowercase() {
                    "error" => Some(true),
                    "ignore" => Some(false),
                    _ => None,
                },
            )?,
            expands_payload: switch("collection.expand.json.payload")?,
            has_tombstones: switch("route.tombstone.on.empty.payload")?,
            on_update: self.required(
                "collection.op.invalid.behavior",
                "write warn, error or fatal",
                |it| OnUpdate::from_str(it, true).ok(),
            )?,
            topics: topics.map_err(|problem| {
                InvalidValue::new("cannot name topics", format!("correct it: {problem}"))
            })?,
            topic_limit: self
                .required("route.topic.limit", "write a number of topics", |it| it.parse().ok())?,
            key_converter: converter("key.converter")?,
            value_converter: converter("value.converter")?,
        })
    }

    fn optional<T>(&self, name: &str, fix: &str, parse: impl Fn(&str) -> Option<T>) -> Parsed<Option<T>> {
        let parsed = |text: &String| {
            parse(text).ok_or_else(|| InvalidValue::new(format!("cannot have {text:?} as {name}"), fix))
        };
        self.0.get(name).filter(|text| !text.is_empty()).map(parsed).transpose()
    }

    fn required<T>(&self, name: &str, fix: &str, parse: impl Fn(&str) -> Option<T>) -> Parsed<T> {
        self.optional(name, fix, parse)?.ok_or_else(|| InvalidValue::new(format!("has an empty {name}"), fix))
    }
}

fn converter(name: &str) -> Option<Converter> {
    match &*name.to_lowercase() {
        "string" => Some(Converter::String),
        "json" => Some(Converter::Json),
        "json-with-schema" => Some(Converter::JsonWithSchema),
        _ => None,
    }
}

fn additional_fields(list: &str) -> Option<Vec<AdditionalField>> {
    let mut all = Vec::<AdditionalField>::new();
    for item in list.split(',') {
        let (field, placement, alias) = match Vec::from_iter(item.split(':').map(str::trim))[..] {
            [field, placement] => (field, placement, field),
            [field, placement, alias] => (field, placement, alias),
            _ => return None,
        };
        let placement = FieldPlacement::from_str(placement, true).ok()?;
        let is_taken = match placement {
            FieldPlacement::Header => alias == "id" || alias.starts_with("optail."),
            FieldPlacement::Envelope => alias == "payload",
            FieldPlacement::Partition => false,
        };
        let is_repeated = all.iter().any(|it| it.placement == placement && it.alias == alias);
        if is_taken || is_repeated || field.is_empty() || alias.is_empty() || alias.contains('\0') {
            return None;
        }
        all.push(AdditionalField { field: field.to_owned(), placement, alias: alias.to_owned() });
    }
    Some(all)
}
