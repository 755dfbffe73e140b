//! `cargo xtask`: the tests, the demo, the benchmark and the long checks.

mod bench;
mod corpus;
mod demo;
mod manifest;
mod package;
mod simulate;
mod stored_state;
mod test;

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use clap::Parser;
use xtask::chaos;
use xtask::daemon::Optail;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Xtask {
    /// Run the quick tests, as `cargo test` does
    Test {
        /// Also run the other versions of MongoDB, Debezium, Kafka Connect and the long chaos runs
        #[arg(long)]
        full: bool,
        /// Run only the full tier's suite through each source, on each version of MongoDB
        #[arg(long, conflicts_with = "full")]
        matrix: bool,
    },
    /// Show events from throwaway servers, through a kill and a resume
    Demo(demo::Options),
    /// Measure speed, delay and memory in a release build; fails if a target is missed
    Bench(bench::Options),
    /// Inject faults under writes, then check Kafka against the server's change stream
    Chaos(chaos::Plan),
    /// Run the deterministic simulator on many seeds, or replay one
    Simulate(simulate::Options),
    /// Check the JSON of every valid case in MongoDB's BSON corpus
    Corpus {
        /// The corpus's directory of JSON files
        directory: PathBuf,
    },
    /// Fetch the servers of the quick tests now, rather than on first use
    Install {
        /// Also fetch Debezium and MongoDB's connector
        #[arg(long)]
        full: bool,
    },
    /// Install the crate that `cargo package` makes outside the checkout, and stream with it
    Package,
    /// Have a throwaway API server check a Kubernetes manifest; needs etcd, kube-apiserver and kubectl
    Manifest {
        /// Its YAML
        file: PathBuf,
    },
    /// Write this version's stored state, as fixtures that later versions must open
    StoredState {
        /// A new directory, such as tests/fixtures/state-0.1.0
        directory: PathBuf,
    },
}

fn main() -> ExitCode {
    // The benchmark must pay for a real disk, long runs would fill the memory, and a tmpfs may refuse to run programs.
    xtask::process::keep_scratch_on_disk();
    let Err(error) = run(Xtask::parse()) else { return ExitCode::SUCCESS };
    // A backtrace of this program would push the report of a failed test out of the log's last lines.
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(task: Xtask) -> Result<()> {
    match task {
        Xtask::Test { matrix: true, .. } => test::matrix(),
        Xtask::Test { full: true, .. } => test::full(),
        Xtask::Test { .. } => test::quick(),
        Xtask::Demo(options) => demo::run(build_optail()?, options),
        Xtask::Bench(_) if cfg!(debug_assertions) => rerun_in_release(),
        Xtask::Bench(options) => match &options.binary {
            Some(binary) => bench::run(&Optail::new(binary.canonicalize()?)?, &options),
            None => bench::run(&build_optail()?, &options),
        },
        Xtask::Chaos(plan) => chaos::run(&build_optail()?, &plan).map(|report| println!("{report}")),
        Xtask::Simulate(options) => simulate::run(&options),
        Xtask::Corpus { directory } => corpus::run(build_optail()?, &directory),
        Xtask::Install { full } => install(full),
        Xtask::Package => package::check(),
        Xtask::Manifest { file } => manifest::check(&file),
        Xtask::StoredState { directory } => stored_state::write(&build_optail()?, &directory),
    }
}

fn install(full: bool) -> Result<()> {
    xtask::servers::install_all()?;
    xtask::connectors::install_jdbc_sink()?;
    if full { xtask::connectors::install_all() } else { Ok(()) }
}

fn cargo() -> Command {
    let mut cargo = Command::new(env!("CARGO"));
    // `cargo run` sets these for this program, and some build scripts run again when they change.
    for (name, _) in std::env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Builds optail in the profile of this program, and so into the same directory.
fn build_optail() -> Result<Optail> {
    let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
    let binary = std::env::current_exe()?.with_file_name("optail");
    ensure!(cargo().args(["build", "--profile", profile]).status()?.success(), "optail does not build");
    Optail::new(binary)
}

/// The benchmark's own oplog reader must be optimised too.
fn rerun_in_release() -> Result<()> {
    Err(cargo()
        .args(["run", "--release", "--bin", "xtask", "--"])
        .args(std::env::args_os().skip(1))
        .exec()
        .into())
}
