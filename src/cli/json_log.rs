//! `--log-format json`: each line of stderr is one object.

use std::fmt;
use std::io::Write;

use serde_json::{Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::layer::{Context, Layer};
use tracing_subscriber::registry::LookupSpan;

pub struct JsonLines;

/// The value of the field with this name.
struct Text(&'static str, String);

impl Visit for Text {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.record_debug(field, &format_args!("{value}"));
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        if field.name() == self.0 {
            self.1 = format!("{value:?}");
        }
    }
}

/// A span such as `shard{name=..}` becomes a key of the lines within it.
impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for JsonLines {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut name = Text("name", String::new());
        attributes.record(&mut name);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(name);
        }
    }

    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut message = Text("message", String::new());
        event.record(&mut message);
        let mut line = line(*event.metadata().level(), &message.1);
        for span in context.event_scope(event).into_iter().flatten() {
            if let Some(Text(_, name)) = span.extensions().get() {
                line[span.name()] = name.as_str().into();
            }
        }
        write(&line);
    }
}

/// For what ends the process, whether or not logging has started.
pub fn write_error(cause: &str, fix: &str) {
    let mut line = line(Level::ERROR, cause);
    line["fix"] = fix.into();
    write(&line);
}

pub fn report_panics() {
    std::panic::set_hook(Box::new(|panic| write_error(&panic.to_string(), "report this bug")));
}

fn line(level: Level, message: &str) -> Value {
    let time = OffsetDateTime::now_utc().format(&Rfc3339).ok();
    json!({ "time": time, "level": level.as_str().to_lowercase(), "message": message })
}

/// In one call, so that the lines of two threads do not mix. A closed stderr leaves nobody to tell.
fn write(line: &Value) {
    drop(std::io::stderr().write_all(format!("{line}\n").as_bytes()));
}
