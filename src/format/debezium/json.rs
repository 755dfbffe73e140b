//! Debezium's records as Kafka Connect's JSON converter writes them.

use serde_json::json;

use super::java_json::{JavaJson, Style};
use super::source::{SourceFields, VERSION, marker_of, op_of};
use super::transaction::write_place;
use crate::event::{Change, Event, Images, Namespace, TransactionPlace, UpdateDescription};
use crate::format::Json;
use crate::format::connect::Wrapper;
use crate::raw::{Document, Malformed, Value};

/// The parts that are the same in all the values of one collection.
pub struct JsonEnvelope {
    wrapper: Wrapper,
    before_time: String,
    between_times: String,
    after_times: String,
}

impl JsonEnvelope {
    pub fn new(stream_name: &str, namespace: Namespace<'_>, wrapper: Wrapper) -> Self {
        let (quoted, name) = (|name| json!(String::from_utf8_lossy(name)), json!(stream_name));
        Self {
            wrapper,
            before_time: format!(
                r#","source":{{"version":"{VERSION}","connector":"mongodb","name":{name},"ts_ms":"#
            ),
            between_times: format!(r#","db":{},"sequence":null,"ts_us":"#, quoted(namespace.db)),
            after_times: format!(r#","collection":{},"ord":"#, quoted(namespace.coll.unwrap_or_default())),
        }
    }

    /// What it adds to each value, beyond the fields of any event.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.wrapper.bytes() + self.before_time.len() + self.after_times.len()
    }

    pub fn write(
        &self,
        json: &mut Json<'_>,
        event: &Event<'_>,
        images: Images<'_>,
        place: Option<&TransactionPlace>,
        now_millis: u64,
    ) -> Result<(), Malformed> {
        self.wrapper.write(json, |json| {
            json.raw(r#"{"before":"#);
            document(json, images.before)?;
            json.raw(r#","after":"#);
            document(json, event.change.document().or(images.after))?;
            json.raw(r#","updateDescription":"#);
            match &event.change {
                Change::Update { description, .. } => update_description(json, description)?,
                _ => json.raw("null"),
            }
            self.source(json, SourceFields::of(event))?;
            if let Some(marker) = marker_of(event) {
                json.raw(format!(r#","message":{{"prefix":"{marker}"}}"#));
            }
            json.raw(r#","op":""#);
            json.raw([op_of(event)]);
            json.raw(r#"","ts_ms":"#);
            json.number(now_millis);
            json.raw(r#","transaction":"#);
            match place {
                Some(place) => write_place(json, place),
                None => json.raw("null"),
            }
            json.raw("}");
            Ok(())
        })
    }

    fn source(&self, json: &mut Json<'_>, source: SourceFields<'_>) -> Result<(), Malformed> {
        let [millis, micros, nanos] = source.times;
        json.raw(&self.before_time);
        json.number(millis);
        json.raw(if source.is_snapshot { r#","snapshot":"true""# } else { r#","snapshot":"false""# });
        json.raw(&self.between_times);
        json.number(micros);
        json.raw(r#","ts_ns":"#);
        json.number(nanos);
        json.raw(&self.after_times);
        json.number(source.ord);
        json.raw(r#","lsid":"#);
        document(json, source.session)?;
        for (name, number) in
            [(r#","txnNumber":"#, source.transaction_number), (r#","wallTime":"#, source.wall_millis)]
        {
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
pub fn write_bare_key(json: &mut Json<'_>, id: Value<'_>) -> Result<(), Malformed> {
    json.raw(r#"{"id":"#);
    in_string(json, Style::Key, |java| java.value(id))?;
    json.raw("}");
    Ok(())
}

fn in_string(
    json: &mut Json<'_>,
    style: Style,
    write: impl FnOnce(&mut JavaJson<'_, true>) -> Result<(), Malformed>,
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
