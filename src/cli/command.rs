//! Parses the command line, and runs the command that it names.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::error::{ContextKind, ErrorKind};
use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use super::{check, checkpoint, completions, help, logging, run, schema, snapshot, status, verify};
use crate::code::Code;
use crate::config::{self, Flags, LogFormat, PatternList, Settings, Start};
use crate::daemon;
use crate::failure::{Failure, Result, Severity};

/// Change data capture for MongoDB: follows the oplog and publishes change events to Kafka or stdout
#[derive(Parser)]
#[command(name = "optail", version, max_term_width = 110, after_help = help::FIRST_EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Stream changes, resuming from the checkpoint
    #[command(after_help = help::COMMON_FLAGS, after_long_help = help::EXAMPLES, mut_args = help::only_in_long_help)]
    Run(Flags),
    /// Say whether `run` would work with these flags, and what to fix; changes nothing
    #[command(after_help = help::CHECK_EXAMPLES)]
    Check(Flags),
    /// Publish the changes in a dumped oplog; needs no server, and keeps no checkpoint
    #[command(mut_args = help::hide_server_flags, after_help = help::REPLAY_EXAMPLES)]
    Replay {
        /// BSON from mongodump or Extended JSON from mongoexport, plain or gzipped; - for standard input
        #[arg(default_value = "-")]
        file: PathBuf,
        #[command(flatten)]
        _flags: Flags,
    },
    /// Show position, lag, oplog headroom, rates, members, shards and snapshots, with or without a daemon
    #[command(after_help = help::STATUS_EXAMPLES, mut_args = status::adapt_flag)]
    Status {
        /// Show it anew every two seconds
        #[arg(long)]
        watch: bool,
        #[command(flatten)]
        _flags: Flags,
    },
    /// Have the running daemon snapshot these collections again, while its stream goes on
    #[command(after_help = help::SNAPSHOT_EXAMPLES, mut_args = help::show_only(&["config", "state_dir", "collections", "filter"]))]
    Snapshot {
        /// db or db.coll; * is a wildcard
        #[arg(value_name = "NS", required = true)]
        collections: Vec<PatternList>,
        /// Only the documents that match this MongoDB filter, such as '{"tenant": "a"}'. Nothing is then swept
        #[arg(long = "where", value_name = "JSON")]
        filter: Option<String>,
        #[command(flatten)]
        _flags: Flags,
    },
    /// Have the running daemon hand its work to the rest of its pool and exit, and wait for that
    #[command(after_help = help::DRAIN_EXAMPLES, mut_args = help::show_only(&["config", "state_dir"]))]
    Drain {
        #[command(flatten)]
        _flags: Flags,
    },
    /// Compare what is in Kafka with what is in MongoDB, while the stream goes on
    Verify(verify::Arguments),
    /// Print the columns of a collection's rows, also before a stream has run
    Schema(schema::Arguments),
    /// Inspect or move the checkpoint
    #[command(subcommand, after_help = help::CHECKPOINT_EXAMPLES)]
    Checkpoint(CheckpointCommand),
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = help::COMPLETIONS_EXAMPLES)]
    Completions { shell: clap_complete::Shell },
}

#[derive(Subcommand)]
enum CheckpointCommand {
    /// Print where the stream would resume, as JSON
    Show(StreamFlags),
    /// Resume from here at the next run
    Set {
        /// now, snapshot, earliest, an RFC 3339 time, SECONDS:INCREMENT, a resume token or offset, or after an event's _id
        position: Start,
        #[command(flatten)]
        flags: StreamFlags,
    },
    /// Forget the position, so that --from applies at the next run
    Reset(StreamFlags),
}

#[derive(Args)]
#[command(about = None, long_about = None, after_help = help::CHECKPOINT_EXAMPLES, mut_args = help::show_only(&["config", "name", "state_dir", "uri", "kafka", "kafka_option", "position"]))]
struct StreamFlags {
    #[command(flatten)]
    _flags: Flags,
}

/// The whole of the `optail` binary.
pub fn main() -> ExitCode {
    // Started by librdkafka, OpenSSL would free its state at exit, under threads that are still ending.
    openssl::init();
    let mut log_format = logging::early_format();
    let matches = Cli::command()
        .try_get_matches()
        .unwrap_or_else(|error| logging::exit_with(&without_stray_text(error), log_format));
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| logging::exit_with(&error, log_format));
    let Err(failure) = execute(cli.command, innermost(&matches), &mut log_format) else {
        return ExitCode::SUCCESS;
    };
    if failure.severity != Severity::OutputClosed {
        logging::report(&failure, log_format);
    }
    ExitCode::from(failure.exit_code())
}

/// clap repeats an argument that it did not expect, which may be a URI or the rest of a password.
fn without_stray_text(error: clap::Error) -> clap::Error {
    let stray =
        error.get(ContextKind::InvalidArg).is_some_and(|argument| !argument.to_string().starts_with("--"));
    if error.kind() != ErrorKind::UnknownArgument || !stray {
        return error;
    }
    let message = "an argument belongs to no flag; it is not shown, in case it is a secret\n  \
                   fix: put --uri before a URI, and quotes around a value with spaces\n";
    clap::Error::raw(ErrorKind::UnknownArgument, message)
}

fn execute(command: Command, matches: &ArgMatches, log_format: &mut LogFormat) -> Result<()> {
    if let Command::Completions { shell } = command {
        return completions::print(shell, Cli::command());
    }
    let flags = config::gather(matches, |key| std::env::var_os(key))?;
    *log_format = flags.log_format;
    let level = flags.log_level.into();
    let given = flags.given.clone();
    let log_level = logging::start(
        if matches!(command, Command::Check(_)) { check::log_level(level) } else { level },
        flags.log_format,
    );
    let settings = match &command {
        Command::Replay { .. } => Settings::for_replay(flags)?,
        Command::Schema(arguments) => arguments.settings(flags)?,
        _ => Settings::new(flags)?,
    };
    // The workers only move bytes off the network. Decoding runs on this thread, and the sink on its own.
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(2).thread_stack_size(crate::raw::STACK_BYTES).enable_all().build();
    let runtime = runtime.map_err(|error| {
        Failure::fatal(
            Code::StartupFailed,
            format!("cannot start: {error}"),
            "check the limits on threads and files",
        )
    })?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Run(_) => run::run(settings, given, matches.clone(), log_level).await,
            Command::Status { watch, .. } => status::show(&settings, matches, watch).await,
            Command::Drain { .. } => run::drain(&settings).await,
            Command::Check(_) => check::print_findings(settings).await,
            Command::Replay { file, .. } => daemon::replay(settings, &file).await,
            Command::Snapshot { collections, filter, .. } => {
                snapshot::request(&settings, &collections, filter.as_deref()).await
            }
            Command::Verify(arguments) => verify::run(settings, arguments).await,
            Command::Schema(arguments) => schema::print(settings, arguments).await,
            Command::Checkpoint(CheckpointCommand::Show(_)) => checkpoint::show(&settings).await,
            Command::Checkpoint(CheckpointCommand::Set { position, .. }) => {
                checkpoint::move_to(&settings, Some(position)).await
            }
            Command::Checkpoint(CheckpointCommand::Reset(_)) => checkpoint::move_to(&settings, None).await,
            Command::Completions { .. } => unreachable!("it takes no settings, and has returned"),
        }
    });
    // A thread that still waits for a blocked output must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

fn innermost(matches: &ArgMatches) -> &ArgMatches {
    matches.subcommand().map_or(matches, |(_, inner)| innermost(inner))
}
