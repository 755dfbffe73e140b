//! How fast a backlog is delivered.

use anyhow::{Result, ensure};
use xtask::daemon::Optail;
use xtask::records::end_offsets;
use xtask::servers::{BrokerPlan, SetPlan};

use super::Targets;
use super::backlog::Backlog;
use super::race::{Sample, race};

pub fn against_raw_read(optail: &Optail, thousands: i64, targets: &mut Targets) -> Result<()> {
    let set = SetPlan { cache_gigabytes: 4.0, ..SetPlan::of(1) }.start()?;
    let backlog = Backlog::load(&set, thousands)?;
    let optail = optail.clone().with(&["--uri", &set.uri()]);
    let raw_read = |batch_size| Sample::of(|| backlog.read_raw(&set.members[0], batch_size));
    let debezium = |mode| deliver(&optail, &backlog, &["--format", "debezium", "--full-document", mode]);
    let [small_batches, full_batches, stdout, lookup, format, _] = race(
        backlog.changes,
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
        backlog.changes,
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
        backlog.changes,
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

fn deliver(optail: &Optail, backlog: &Backlog, flags: &[&str]) -> Result<Sample> {
    Sample::of_run(&backlog.reader(optail)?, flags, backlog.changes)
}
