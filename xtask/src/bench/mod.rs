//! The benchmark. docs/performance.md has its method and its latest figures.

mod backlog;
mod catch_up;
mod delay;
mod freeze;
mod memory;
mod merge;
mod pool;
mod race;
mod shards;
mod snapshot;

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use xtask::daemon::{Optail, Run};

const MEGABYTE: f64 = 1e6;

#[derive(clap::Args)]
pub struct Options {
    /// By default, all
    sections: Vec<Section>,
    /// Thousands of changes in the backlog; a snapshot has half as many documents, and then ten times that
    #[arg(long, default_value_t = 1000, value_parser = clap::value_parser!(i64).range(1..))]
    thousands: i64,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Section {
    /// The raw oplog read, and optail to stdout and to Kafka
    CatchUp,
    /// Catch-up on three members against one
    Members,
    /// The delay of an event while a member is frozen
    Freeze,
    /// Memory while the sink is blocked
    Memory,
    /// A raw scan and a snapshot, at two sizes
    Snapshot,
    /// Two shards beside mongos's change stream, the delay with one idle, and the memory on several
    Shards,
    /// The merge alone, on simulated shards
    Merge,
    /// A pool's spread, its pauses on a drain and on a kill, and its costs
    Pool,
}

pub fn run(optail: &Optail, options: &Options) -> Result<()> {
    let mut targets = Targets::default();
    let chosen = |section| options.sections.is_empty() || options.sections.contains(&section);
    if chosen(Section::CatchUp) {
        catch_up::against_raw_read(optail, options.thousands, &mut targets)?;
    }
    if chosen(Section::Members) {
        catch_up::on_three_members(optail, options.thousands, &mut targets)?;
    }
    if chosen(Section::Freeze) {
        freeze::run(optail, &mut targets)?;
    }
    if chosen(Section::Memory) {
        memory::run(optail, &mut targets)?;
    }
    if chosen(Section::Snapshot) {
        snapshot::run(optail, options.thousands, &mut targets)?;
    }
    if chosen(Section::Shards) {
        shards::run(optail, options.thousands, &mut targets)?;
    }
    if chosen(Section::Merge) {
        merge::run(&mut targets)?;
    }
    if chosen(Section::Pool) {
        pool::run(optail, options.thousands, &mut targets)?;
    }
    ensure!(targets.missed.is_empty(), "missed: {}", targets.missed.join("; "));
    Ok(())
}

#[derive(Default)]
struct Targets {
    missed: Vec<String>,
}

impl Targets {
    fn at_least(&mut self, what: &str, measured: f64, target: f64) {
        self.report(format!("{what}: {measured:.2} (target: at least {target})"), measured >= target);
    }

    fn at_most(&mut self, what: &str, measured: f64, target: f64) {
        self.report(format!("{what}: {measured:.2} (target: at most {target})"), measured <= target);
    }

    fn report(&mut self, line: String, met: bool) {
        println!("{line}{}", if met { "" } else { " MISSED" });
        if !met {
            self.missed.push(line);
        }
    }
}

/// Follows a run to its end, which must come with this many events. Returns that moment, and its peak RSS in MB.
fn watch_to_end(mut run: Run, events: i64) -> Result<(Instant, f64)> {
    let deadline = Instant::now() + Duration::from_secs(600);
    let mut peak = 0;
    while run.process.exit_status()?.is_none() {
        ensure!(Instant::now() < deadline, "optail does not finish:\n{}", run.log()?);
        peak = run.process.peak_rss().unwrap_or(peak);
        std::thread::sleep(Duration::from_millis(4));
    }
    let ended = Instant::now();
    ensure!(peak > 0, "cannot read the memory of a process; the benchmark needs Linux");
    run.exits_with(0)?.says(&[&format!("stopped; events: {events};")])?;
    Ok((ended, peak as f64 / MEGABYTE))
}
