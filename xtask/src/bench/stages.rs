//! The CPU time that each stage of the pipeline takes for an event. Each stage has threads of its own, with its name.
//!
//! Only encoding runs on more than one thread. So however many cores there are, the busiest of the other stages bounds the
//! rate.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::Result;
use xtask::daemon::Optail;

use super::backlog::Backlog;
use super::mix::Mix;
use super::race::ROUNDS;
use super::spread::Spread;
use super::topics::Topics;

/// What a thread uses between the last look and the exit is not counted.
const LOOK_INTERVAL: Duration = Duration::from_millis(10);

/// The beginning of a thread's name, and its stage.
const STAGES: [(&str, &str); 6] = [
    ("tokio", "receiving"),
    ("optail", "decoding and routing"),
    ("encode", ENCODING),
    ("sink", "sending"),
    ("rdk:broker", "Kafka's requests"),
    ("producer", "delivery reports"),
];
const ENCODING: &str = "encoding";

/// Microseconds for an event, by stage.
type Times = BTreeMap<&'static str, f64>;

pub fn run(optail: &Optail, changes: i64) -> Result<()> {
    let ((replica_set, backlog), topics) = (Backlog::on_one_member(Mix::ORDERS, changes)?, Topics::start()?);
    let optail = optail.clone().with(&["--uri", &replica_set.uri()]);
    let to_kafka = |records, flags: &[&str]| {
        topics.fill(records, |topic| time_stages(&topics.aim(&optail, topic), backlog, flags))
    };
    show("To stdout", || time_stages(&optail, backlog, &[]))?;
    show("To Kafka", || to_kafka(backlog.changes, &[]))?;
    show("With schemas and lookups", || {
        to_kafka(backlog.records_with_tombstones(), &["--format", "debezium"])
    })
}

fn show(name: &str, round: impl Fn() -> Result<Times>) -> Result<()> {
    let rounds = (0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?;
    let median = |stage| Spread::from_iter(rounds.iter().filter_map(|it| it.get(stage).copied())).median;
    let times = Times::from_iter(rounds[0].keys().map(|&stage| (stage, median(stage))));
    let total: f64 = times.values().sum();
    let serial =
        times.iter().filter(|(stage, _)| **stage != ENCODING).map(|(_, &time)| time).fold(0.0, f64::max);
    println!("{name}, µs of CPU for an event: {times:.2?}");
    println!("in all {total:.2}, of which the busiest serial stage has {:.0}%", 100.0 * serial / total);
    Ok(())
}

fn time_stages(optail: &Optail, backlog: Backlog, flags: &[&str]) -> Result<Times> {
    let mut run = backlog.new_stream(optail)?.spawn_into(Stdio::null(), flags)?;
    let mut threads = HashMap::<PathBuf, _>::new();
    while run.process.exit_status()?.is_none() {
        for thread in fs::read_dir(format!("/proc/{}/task", run.process.id()))?.flatten() {
            threads.extend(stage_and_nanos(&thread.path()).map(|usage| (thread.path(), usage)));
        }
        std::thread::sleep(LOOK_INTERVAL);
    }
    run.exits_with(0)?;
    let mut times = Times::new();
    for (stage, nanos) in threads.into_values() {
        *times.entry(stage).or_default() += nanos / 1000.0 / backlog.changes as f64;
    }
    Ok(times)
}

/// `None` if the thread has ended.
fn stage_and_nanos(thread: &Path) -> Option<(&'static str, f64)> {
    let [name, times] = ["comm", "schedstat"].map(|file| fs::read_to_string(thread.join(file)).ok());
    let (name, nanos) = (name?, times?.split(' ').next()?.parse().ok()?);
    Some((STAGES.iter().find(|(prefix, _)| name.starts_with(prefix)).map_or("the rest", |it| it.1), nanos))
}
