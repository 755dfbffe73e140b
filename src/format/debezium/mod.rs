//! The keys and values of Debezium 3's MongoDB connector, as Kafka Connect's JSON converter writes them.

mod java_json;
mod schema;

use serde_json::json;

use self::java_json::{JavaJson, Style};
use super::Json;
use crate::event::{Change, DocumentKey, Event, Images, Namespace, UpdateDescription};
use crate::raw::{Document, Malformed, Value};

/// Which of key and value are wrapped with their schema.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Schemas {
    Both,
    Key,
    Value,
    None,
}

/// The parts that are the same in all the records of one collection.
pub struct Envelope {
    /// Up to the payload, or empty without a schema.
    key_wrapper: String,
    value_wrapper: String,
    before_time: String,
    between_times: String,
    after_times: String,
}

impl Envelope {
    pub fn new(stream_name: &str, topic: &str, namespace: Namespace<'_>, schemas: Schemas) -> Self {
        let wrapper = |schema, only| match schemas {
            _ if schemas == only || schemas == Schemas::Both => format!(r#"{{"schema":{schema},"payload":"#),
            _ => String::new(),
        };
        let quoted = |name| json!(String::from_utf8_lossy(name));
        let (version, name) = (concat!("optail-", env!("CARGO_PKG_VERSION")), json!(stream_name));
        Self {
            key_wrapper: wrapper(schema::key(topic), Schemas::Key),
            value_wrapper: wrapper(schema::envelope(topic), Schemas::Value),
            before_time: format!(
                r#","source":{{"version":"{version}","connector":"mongodb","name":{name},"ts_ms":"#
            ),
            between_times: format!(r#","db":{},"sequence":null,"ts_us":"#, quoted(namespace.db)),
            after_times: format!(r#","collection":{},"ord":"#, quoted(namespace.coll.unwrap_or_default())),
        }
    }

    /// How many bytes of a key say nothing about its document.
    pub fn key_schema_bytes(&self) -> usize {
        self.key_wrapper.len()
    }

    /// What it adds to each record, beyond the fields of any event.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.key_wrapper.len() + self.value_wrapper.len() + self.before_time.len() + self.after_times.len()
    }

    pub fn write_key(&self, json: &mut Json<'_>, key: DocumentKey<'_>) -> Result<(), Malformed> {
        wrapped(json, &self.key_wrapper, |json| write_bare_key(json, key.id().unwrap_or(Value::NULL)))
    }

    /// For a key that was written without a schema.
    pub fn with_key_schema(&self, bare: &[u8]) -> Vec<u8> {
        [self.key_wrapper.as_bytes(), bare, if self.key_wrapper.is_empty() { b"" } else { b"}" }].concat()
    }

    /// Debezium's MongoDB connector has a record only for a change to a document. For stdout, which cannot be swept, a
    /// drop or a rename takes the `op` that its other connectors give a truncate, and a marker that of a message.
    pub fn write_value(
        &self,
        json: &mut Json<'_>,
        event: &Event<'_>,
        images: Images<'_>,
        now_millis: u64,
    ) -> Result<(), Malformed> {
        wrapped(json, &self.value_wrapper, |json| {
            json.raw(r#"{"before":"#);
            document(json, images.before)?;
            json.raw(r#","after":"#);
            document(json, event.change.document().or(images.after))?;
            json.raw(r#","updateDescription":"#);
            match &event.change {
                Change::Update { description, .. } => update_description(json, description)?,
                _ => json.raw("null"),
            }
            self.source(json, event)?;
            json.raw(match event.change {
                Change::Insert { .. } if event.id.is_of_snapshot() => r#","op":"r","ts_ms":"#,
                Change::Insert { .. } => r#","op":"c","ts_ms":"#,
                Change::Delete { .. } => r#","op":"d","ts_ms":"#,
                Change::Drop | Change::Rename { .. } => r#","op":"t","ts_ms":"#,
                Change::SnapshotBegin => r#","message":{"prefix":"snapshotBegin"},"op":"m","ts_ms":"#,
                Change::SnapshotEnd => r#","message":{"prefix":"snapshotEnd"},"op":"m","ts_ms":"#,
                _ => r#","op":"u","ts_ms":"#,
            });
            json.number(now_millis);
            json.raw(r#","transaction":null}"#);
            Ok(())
        })
    }

    fn source(
        &self,
        json: &mut Json<'_>,
        Event { id, commit, change, .. }: &Event<'_>,
    ) -> Result<(), Malformed> {
        let millis = commit.wall_millis.unwrap_or(i64::from(commit.ts.seconds) * 1000);
        json.raw(&self.before_time);
        json.number(millis);
        let is_snapshot = id.is_of_snapshot() && !matches!(change, Change::Delete { .. } | Change::Drop);
        json.raw(if is_snapshot { r#","snapshot":"true""# } else { r#","snapshot":"false""# });
        json.raw(&self.between_times);
        json.number(millis.saturating_mul(1000));
        json.raw(r#","ts_ns":"#);
        json.number(millis.saturating_mul(1_000_000));
        json.raw(&self.after_times);
        json.number(commit.ts.increment);
        json.raw(r#","lsid":"#);
        document(json, commit.transaction.map(|transaction| transaction.session))?;
        for (name, number) in [
            (r#","txnNumber":"#, commit.transaction.map(|transaction| transaction.number)),
            (r#","wallTime":"#, commit.wall_millis.filter(|_| !id.is_of_snapshot())),
        ] {
            json.raw(name);
            match number {
                Some(number) => json.number(number),
                None => json.raw("null"),
            }
        }
        json.raw("}");
        Ok(())
    }
}

/// A key without its schema.
pub(super) fn write_bare_key(json: &mut Json<'_>, id: Value<'_>) -> Result<(), Malformed> {
    json.raw(r#"{"id":"#);
    in_string(json, Style::Key, |java| java.value(id))?;
    json.raw("}");
    Ok(())
}

fn wrapped(
    json: &mut Json<'_>,
    wrapper: &str,
    payload: impl FnOnce(&mut Json<'_>) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    json.raw(wrapper);
    payload(json)?;
    if !wrapper.is_empty() {
        json.raw("}");
    }
    Ok(())
}

fn in_string(
    json: &mut Json<'_>,
    style: Style,
    write: impl FnOnce(&mut JavaJson<'_>) -> Result<(), Malformed>,
) -> Result<(), Malformed> {
    json.raw("\"");
    let mut java = JavaJson::new(json.out, style);
    write(&mut java)?;
    json.repaired_text |= java.repaired_text;
    json.raw("\"");
    Ok(())
}

fn document(json: &mut Json<'_>, document: Option<Document<'_>>) -> Result<(), Malformed> {
    match document {
        Some(document) => in_string(json, Style::Document, |java| java.fields(document.fields()))?,
        None => json.raw("null"),
    }
    Ok(())
}

/// What is empty is null.
fn update_description(json: &mut Json<'_>, update: &UpdateDescription<'_>) -> Result<(), Malformed> {
    json.raw(r#"{"removedFields":"#);
    match update.removed() {
        paths if paths.len() > 0 => json.list(b"[]", paths, |json, path| {
            json.text(path);
            Ok(())
        })?,
        _ => json.raw("null"),
    }
    json.raw(r#","updatedFields":"#);
    in_string(json, Style::UpdatedFields, |java| java.fields(update.updated().map(Ok)))?;
    json.raw(r#","truncatedArrays":"#);
    match update.truncated().filter(|arrays| arrays.len() > 0) {
        Some(arrays) => json.list(b"[]", arrays, |json, (path, length)| {
            json.raw(r#"{"field":"#);
            json.text(path);
            json.raw(r#","size":"#);
            json.number(length);
            json.raw("}");
            Ok(())
        })?,
        None => json.raw("null"),
    }
    json.raw("}");
    Ok(())
}
