//! `--log-format json`: each line of stderr is one object.

use std::fmt;
use std::io::Write;

use serde_json::{Map, Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

use crate::code::Code;
use crate::failure::{Failure, Subject};

pub struct JsonLines;

/// The fields of an event or a span. Numbers and booleans keep their types, and all else becomes a string.
#[derive(Default)]
struct Fields(Map<String, Value>);

impl Fields {
    fn set(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.insert(field.name().to_owned(), value.into());
    }
}

impl Visit for Fields {
    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field, value);
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field, value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field, format!("{value:?}"));
    }
}

/// A span such as `shard{name=..}` becomes a key of the lines within it.
impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for JsonLines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut fields = Fields::default();
        attributes.record(&mut fields);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(fields);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut fields = Fields::default();
        event.record(&mut fields);
        let mut line = line(*event.metadata().level(), "");
        for (key, value) in fields.0 {
            line[key] = value;
        }
        for span in context.event_scope(event).into_iter().flatten() {
            if let Some(name) = span.extensions().get().and_then(|Fields(fields)| fields.get("name")) {
                line[span.name()] = name.clone();
            }
        }
        write(&line);
    }
}

/// For what ends the process, whether or not logging has started.
pub fn write_error(failure: &Failure) {
    let mut line = line(Level::ERROR, &failure.cause);
    line["fix"] = failure.fix.as_str().into();
    line["code"] = failure.code.as_str().into();
    let Subject { ns, topic, member, pattern, event } = failure.subject();
    for (key, value) in
        [("ns", ns), ("topic", topic), ("member", member), ("pattern", pattern), ("event", event)]
    {
        if let Some(value) = value {
            line[key] = value.into();
        }
    }
    write(&line);
}

pub fn report_panics() {
    std::panic::set_hook(Box::new(|panic| {
        write_error(&Failure::fatal(Code::Panic, panic.to_string(), "report this bug"))
    }));
}

fn line(level: Level, message: &str) -> Value {
    let time = OffsetDateTime::now_utc().format(&Rfc3339).ok();
    json!({ "time": time, "level": level.as_str().to_lowercase(), "message": message })
}

/// In one call, so that the lines of two threads do not mix. A closed stderr leaves nobody to tell.
fn write(line: &Value) {
    drop(std::io::stderr().write_all(escaped(line).as_bytes()));
}

/// JSON lets a string hold some characters that a terminal acts on, or that end a line. A field such as `ns` holds a
/// user's text as it is, so all that is not printable is escaped here.
fn escaped(line: &Value) -> String {
    let mut text = String::new();
    for character in line.to_string().chars() {
        if matches!(character, ' '..='~') || character.escape_debug().len() == 1 {
            text.push(character);
        } else {
            text.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    text + "\n"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_value_but_cannot_steer_a_terminal() {
        let line = json!({ "ns": "é\n\u{9b}\u{2028}\u{e0001}" });
        let text = escaped(&line);
        assert_eq!(text.trim_end(), r#"{"ns":"é\n\u009b\u2028\udb40\udc01"}"#);
        assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), line);
    }
}
