//! How fast a backlog is delivered.

use std::process::Stdio;
use std::time::Instant;

use anyhow::{Result, ensure};
use xtask::daemon::Optail;
use xtask::records::end_offsets;
use xtask::servers::{BrokerPlan, SetPlan};

use super::backlog::Backlog;
use super::{Targets, watch_to_end};

const ROUNDS: usize = 3;

struct Sample {
    seconds: f64,
    megabytes: Option<f64>,
}

struct Row {
    per_second: f64,
    megabytes: f64,
}

/// A name, and what it does in a round with this number.
type Contender<'a> = (&'a str, &'a dyn Fn(usize) -> Result<Sample>);

pub fn against_raw_read(optail: &Optail, thousands: i64, targets: &mut Targets) -> Result<()> {
    let set = SetPlan { cache_gigabytes: 4.0, ..SetPlan::of(1) }.start()?;
    let backlog = Backlog::load(&set, thousands)?;
    let optail = optail.clone().with(&["--uri", &set.uri()]);
    let raw_read = |batch_size| {
        let started = Instant::now();
        backlog.read_raw(&set.members[0], batch_size)?;
        Ok(Sample { seconds: started.elapsed().as_secs_f64(), megabytes: None })
    };
    let debezium = |mode| deliver(&optail, &backlog, &["--format", "debezium", "--full-document", mode]);
    let [small_batches, full_batches, stdout, lookup, format, _] = race(
        &backlog,
        [
            ("raw oplog read, 4,096 entries a batch", &|_| raw_read(4096)),
            ("raw oplog read, 16 MB a batch", &|_| raw_read(1 << 30)),
            ("optail to stdout", &|_| deliver(&optail, &backlog, &[])),
            ("optail to stdout, with lookups", &|_| {
                deliver(&optail, &backlog, &["--full-document", "lookup"])
            }),
            ("optail to stdout, Debezium's format", &|_| debezium("off")),
            ("optail to stdout, Debezium's format with lookups", &|_| debezium("lookup")),
        ],
    )?;

    let broker = BrokerPlan { for_benchmark: true, ..BrokerPlan::default() }.start()?;
    let to_kafka = |delivery: &str, round: usize| {
        let name = format!("{delivery}-{round}");
        let flags =
            ["--kafka", &broker.address(), "--name", &name, "--delivery", delivery, "--partitions", "6"];
        let sample = deliver(&optail, &backlog, &flags)?;
        ensure!(
            end_offsets(&broker, &format!("{name}.shop.orders"))? >= backlog.changes,
            "records are missing"
        );
        Ok(sample)
    };
    race(
        &backlog,
        [
            ("optail to Kafka", &|round| to_kafka("at-least-once", round)),
            ("optail to Kafka, exactly once", &|round| to_kafka("exactly-once", round)),
        ],
    )?;

    let raw = small_batches.per_second.max(full_batches.per_second);
    targets.at_least("stdout against the faster raw read", stdout.per_second / raw, 0.5);
    targets.at_most("stdout, peak RSS in MB", stdout.megabytes, 100.0);
    targets.at_least("lookups against plain events", lookup.per_second / stdout.per_second, 0.25);
    targets.at_least("Debezium's format against plain events", format.per_second / stdout.per_second, 0.5);
    Ok(())
}

pub fn on_three_members(optail: &Optail, thousands: i64, targets: &mut Targets) -> Result<()> {
    let set = SetPlan { cache_gigabytes: 3.0, ..SetPlan::of(3) }.start()?;
    let backlog = Backlog::load(&set, thousands)?;
    let [one, three] = race(
        &backlog,
        [
            ("optail to stdout, from one member", &|_| {
                deliver(optail, &backlog, &["--uri", &set.members[0].uri()])
            }),
            ("optail to stdout, from three members", &|_| deliver(optail, &backlog, &["--uri", &set.uri()])),
        ],
    )?;
    targets.at_least("three members against one", three.per_second / one.per_second, 0.8);
    Ok(())
}

/// From the start of the process to its exit.
fn deliver(optail: &Optail, backlog: &Backlog, flags: &[&str]) -> Result<Sample> {
    let reader = backlog.reader(optail)?;
    let started = Instant::now();
    let (ended, megabytes) = watch_to_end(reader.spawn_into(Stdio::null(), flags)?, backlog.changes)?;
    Ok(Sample { seconds: (ended - started).as_secs_f64(), megabytes: Some(megabytes) })
}

/// The contenders take turns, so that a noisy moment hits them alike. The first round only warms the servers.
fn race<const N: usize>(backlog: &Backlog, contenders: [Contender; N]) -> Result<[Row; N]> {
    let mut samples = [const { Vec::new() }; N];
    for round in 0..=ROUNDS {
        for ((_, contend), samples) in contenders.iter().zip(&mut samples) {
            samples.extend(Some(contend(round)?).filter(|_| round > 0));
        }
    }
    Ok(std::array::from_fn(|index| {
        let samples = &mut samples[index];
        samples.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        let [slowest, median, fastest] =
            [0, ROUNDS / 2, ROUNDS - 1].map(|at| backlog.changes as f64 / samples[at].seconds);
        let megabytes = samples.iter().filter_map(|sample| sample.megabytes).reduce(f64::max);
        let memory = megabytes.map(|peak| format!(", {peak:.0} MB")).unwrap_or_default();
        println!("{}: {median:.0} events/s ({slowest:.0} to {fastest:.0}){memory}", contenders[index].0);
        Row { per_second: median, megabytes: megabytes.unwrap_or_default() }
    }))
}
