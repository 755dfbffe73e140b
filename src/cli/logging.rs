//! What goes to stderr, as text or as JSON.

use std::fmt;
use std::io::{IsTerminal, Write};
use std::sync::Arc;

use clap::error::ErrorKind;
use tracing::field::{Field, Visit};
use tracing_subscriber::field::{RecordFields, VisitOutput};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{DefaultVisitor, FormatFields, Writer};
use tracing_subscriber::prelude::*;

use super::json_log::{self, JsonLines};
use crate::code::Code;
use crate::config::LogFormat;
use crate::failure::Failure;
use crate::telemetry::progress_bars::{self, AboveBars};

/// Changes the level.
pub type LogLevelHandle = Box<dyn Fn(tracing::Level)>;

/// Only optail's own messages are logged, at any level: a library's could hold a secret or a document.
pub fn start(level: tracing::Level, format: LogFormat) -> LogLevelHandle {
    let is_json = format == LogFormat::Json;
    if is_json {
        progress_bars::hide_bars();
        json_log::report_panics();
    }
    let colours = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let lines =
        tracing_subscriber::fmt::layer().with_writer(|| AboveBars).with_ansi(colours).with_target(false);
    let own_messages = |level| Targets::new().with_target("optail", level);
    let (filter, handle) = tracing_subscriber::reload::Layer::new(own_messages(level));
    tracing_subscriber::registry()
        .with((!is_json).then(|| lines.fmt_fields(SentenceAndCode).log_internal_errors(false)))
        .with(is_json.then_some(JsonLines))
        .with(filter)
        .init();
    Box::new(move |level| drop(handle.reload(own_messages(level))))
}

/// The text log leaves out an event's other fields, which would repeat its sentence.
struct SentenceAndCode;

impl<'w> FormatFields<'w> for SentenceAndCode {
    fn format_fields<R: RecordFields>(&self, writer: Writer<'w>, fields: R) -> fmt::Result {
        let mut shown = Shown(DefaultVisitor::new(writer, true));
        fields.record(&mut shown);
        shown.0.finish()
    }
}

/// The library's own visitor does the writing, because it disarms terminal escapes in a message.
struct Shown<'w>(DefaultVisitor<'w>);

impl Visit for Shown<'_> {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        // `name` is the field of a span, as in `shard{name=..}`.
        if matches!(field.name(), "message" | "code" | "name") {
            self.0.record_debug(field, value);
        }
    }
}

/// Until the result is dropped, a panic on any thread is reported and ends the process, as one on the main thread does.
///
/// The runtime would otherwise end only that task, and whatever waits for it would hang. The next run resumes from the
/// checkpoint, as after any crash. Drop it before the runtime, whose shutdown makes some waiting threads panic.
pub fn exit_on_panic() -> Arc<()> {
    const EXIT_CODE_OF_A_PANIC: i32 = 101;
    let guard = Arc::new(());
    let (armed, report) = (Arc::downgrade(&guard), std::panic::take_hook());
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        if armed.strong_count() > 0 {
            std::process::exit(EXIT_CODE_OF_A_PANIC);
        }
    }));
    guard
}

/// The format that the flag or the variable asks for, found without parsing the settings, so that errors in the
/// settings use it too.
pub fn early_format() -> LogFormat {
    let words = Vec::from_iter(std::env::args_os().map(|word| word.to_string_lossy().into_owned()));
    let flag =
        words.iter().enumerate().find_map(|(place, word)| match word.strip_prefix("--log-format")? {
            "" => words.get(place + 1).cloned(),
            rest => rest.strip_prefix('=').map(str::to_owned),
        });
    let asked = flag.or_else(|| std::env::var("OPTAIL_LOG_FORMAT").ok());
    if asked.is_some_and(|it| it.eq_ignore_ascii_case("json")) { LogFormat::Json } else { LogFormat::Text }
}

pub fn report(failure: &Failure, format: LogFormat) {
    match format {
        LogFormat::Json => json_log::write_error(failure),
        // If stderr is closed too, the exit code is all that is left.
        LogFormat::Text => drop(writeln!(std::io::stderr(), "error: {failure}\n  code: {}", failure.code)),
    }
}

/// clap also ends this way for `--help` and `--version`, which go to stdout.
pub fn exit_with(error: &clap::Error, format: LogFormat) -> ! {
    let is_text = format == LogFormat::Text;
    let is_help = error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand;
    if !error.use_stderr() || (is_text && is_help) {
        error.exit()
    }
    if is_text {
        drop(error.print());
        drop(writeln!(std::io::stderr(), "  code: {}", Code::ArgumentsInvalid));
        std::process::exit(error.exit_code())
    }
    let text = error.to_string();
    let cause = text.trim_start_matches("error: ").split("\n\n").next().unwrap_or_default();
    json_log::write_error(&Failure::usage(Code::ArgumentsInvalid, cause.trim(), "see --help"));
    std::process::exit(error.exit_code())
}

#[cfg(test)]
mod tests {
    use std::io::{Read, pipe};
    use std::process::Command;

    use super::*;

    #[test]
    fn a_line_of_text_has_its_sentence_and_its_code() {
        let (mut reader, writer) = pipe().unwrap();
        let log = tracing_subscriber::fmt().with_writer(std::sync::Mutex::new(writer)).with_ansi(false);
        let log = log.without_time().with_target(false).fmt_fields(SentenceAndCode).finish();
        tracing::subscriber::with_default(log, || {
            let _span = tracing::error_span!("shard", name = "a").entered();
            tracing::warn!(code = %Code::HistoryLost, ns = "a\nb", total = 1, "lost {}", "\x1b[2J");
        });
        let mut line = String::new();
        reader.read_to_string(&mut line).unwrap();
        assert_eq!(line, " WARN shard{name=\"a\"}: lost \\x1b[2J code=history-lost\n");
    }

    #[tokio::test]
    async fn a_panic_in_a_task_that_nobody_joins_ends_the_process() {
        const IS_CHILD: &str = "PANIC_IN_A_TASK";
        if std::env::var_os(IS_CHILD).is_some() {
            let _guard = super::exit_on_panic();
            return drop(tokio::spawn(async { panic!("on purpose") }).await);
        }
        let mut this_test = Command::new(std::env::current_exe().unwrap());
        let child = this_test.args(["a_panic_in_a_task", "--nocapture"]).env(IS_CHILD, "1").output().unwrap();
        assert_eq!(child.status.code(), Some(101));
        assert!(String::from_utf8_lossy(&child.stderr).contains("on purpose"));
    }
}
