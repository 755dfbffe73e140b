//! `optail status`.

use std::io::{ErrorKind, IsTerminal, Write};
use std::time::Duration;

use clap::parser::ValueSource;
use clap::{Arg, ArgMatches};
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use super::help;
use crate::code::Code;
use crate::config::{DEFAULT_NAME, Settings};
use crate::control;
use crate::failure::{Failure, Result};
use crate::status::{Kind, OfflineStatus, Problem, Status, text};

const WATCH_INTERVAL: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";

/// Here `--json` chooses the output. It still takes the value that it has in `run`, whose flags must all fit.
pub fn adapt_flag(arg: Arg) -> Arg {
    if arg.get_id() != "json" {
        return help::show_only(&[
            "config",
            "name",
            "state_dir",
            "uri",
            "kafka",
            "kafka_option",
            "pool",
            "watch",
        ])(arg);
    }
    arg.num_args(0..=1)
        .default_missing_value("relaxed")
        .help("Print JSON; with --watch, one object a line. MODE has no effect")
        .help_heading(None)
        .hide_default_value(true)
        .hide_possible_values(true)
}

pub async fn show(settings: &Settings, matches: &ArgMatches, watches: bool) -> Result<()> {
    let as_json = matches.value_source("json") == Some(ValueSource::CommandLine);
    let mut offline = OfflineStatus::new(settings);
    if !watches {
        let status = sample(settings, &mut offline, true).await?;
        return print(&if as_json { format!("{:#}\n", status.to_json()) } else { text::render(&status) });
    }
    let watch = async {
        loop {
            let status = sample(settings, &mut offline, false).await?;
            print(&match (as_json, std::io::stdout().is_terminal()) {
                (true, _) => format!("{}\n", status.to_json()),
                (false, true) => format!("{CLEAR_SCREEN}{}", text::render(&status)),
                (false, false) => format!("{}\n", text::render(&status)),
            })?;
            tokio::time::sleep(WATCH_INTERVAL).await;
        }
    };
    tokio::select! {
        biased;
        Some(()) = arrival_of(SignalKind::interrupt()) => Ok(()),
        Some(()) = arrival_of(SignalKind::terminate()) => Ok(()),
        failed = watch => failed,
    }
}

async fn arrival_of(kind: SignalKind) -> Option<()> {
    signal(kind).ok()?.recv().await
}

async fn sample(settings: &Settings, offline: &mut OfflineStatus<'_>, gives_hints: bool) -> Result<Status> {
    let Settings { name, state_dir, .. } = settings;
    match control::ask_for_status(state_dir).await {
        Ok(status) if name == DEFAULT_NAME || *name == status.name => Ok(status),
        Ok(status) => Err(Failure::usage(
            Code::StreamNameMismatch,
            format!("the daemon in {} runs the stream {:?}", state_dir.display(), status.name),
            format!("give the --state-dir of {name:?}, or --name {}", status.name),
        )),
        Err(error) => {
            let mut status = offline.sample().await;
            let Failure { cause, fix, .. } = control::unanswered(state_dir, &error);
            if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) {
                status.warnings.push(Problem::new(Kind::State, cause));
            } else if gives_hints {
                info!(code = %Code::DaemonUnreachable, "{cause}; for its rates and readiness, {fix}");
            }
            Ok(status)
        }
    }
}

fn print(text: &str) -> Result<()> {
    let mut stdout = std::io::stdout();
    stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()).map_err(Failure::of_stdout)
}
