//! How fast a backlog is delivered, and at what cost in memory and to the server.

use std::process::Stdio;

use anyhow::Result;
use xtask::connectors::{Connect, Engine, Jvm, Properties};
use xtask::daemon::Optail;
use xtask::servers::{ReplicaSet, ReplicaSetPlan};

use super::backlog::Backlog;
use super::bare::{self, FULL_BATCHES, LONG_QUEUE, Recording, SHORT_QUEUE, SMALL_BATCHES};
use super::mix::Mix;
use super::other_connectors;
use super::race::race;
use super::report::{LEEWAY, Report};
use super::topics::Topics;

pub const MEGABYTES_TO_STDOUT: f64 = 64.0;
pub const MEGABYTES_TO_KAFKA: f64 = 128.0;

pub fn run(optail: &Optail, changes: i64, report: &mut Report) -> Result<()> {
    let replica_set = ReplicaSetPlan { cache_gigabytes: 4.0, ..ReplicaSetPlan::of(1) }.start()?;
    let backlog = Backlog::load(&replica_set, Mix::ORDERS, changes)?;
    let optail = optail.clone().with(&["--uri", &replica_set.uri()]);
    to_stdout(&optail, &replica_set, backlog, report)?;
    to_kafka(&optail, &replica_set, backlog, report)
}

fn to_stdout(optail: &Optail, replica_set: &ReplicaSet, backlog: Backlog, report: &mut Report) -> Result<()> {
    let engine = Engine::start(Stdio::null())?;
    let in_debeziums_format = ["--format", "debezium", "--schemas", "none", "--full-document", "off"];
    let [raw_small, raw_full, stdout, lookups, format, stream_small, stream_full, debezium] = race(
        backlog.changes,
        &replica_set.members,
        [
            ("Raw oplog read, small batches", &|_| bare::read_oplog(replica_set, backlog, SMALL_BATCHES)),
            ("Raw oplog read, full batches", &|_| bare::read_oplog(replica_set, backlog, FULL_BATCHES)),
            ("optail", &|round| backlog.deliver(optail, round, &[])),
            ("optail, lookups", &|round| backlog.deliver(optail, round, &["--full-document", "lookup"])),
            ("optail, Debezium's format", &|round| backlog.deliver(optail, round, &in_debeziums_format)),
            ("Raw change stream, small batches", &|round| {
                bare::read_change_stream(replica_set, backlog.in_round(round), SMALL_BATCHES)
            }),
            ("Raw change stream, full batches", &|round| {
                bare::read_change_stream(replica_set, backlog.in_round(round), FULL_BATCHES)
            }),
            ("Debezium, embedded", &|round| {
                let Backlog { from, changes, .. } = backlog.in_round(round);
                other_connectors::embedded(
                    &engine,
                    &other_connectors::debezium(replica_set, "bench", from),
                    changes,
                )
            }),
        ],
    )?;
    let (raw, stream) = (raw_small.or_if_faster(raw_full), stream_small.or_if_faster(stream_full));
    report.at_least("stdout against the raw read", stdout.times(&raw), 0.65);
    report.at_least("stdout against Debezium", stdout.times(&debezium), 20.0);
    report.at_least("lookups against plain events", lookups.times(&stdout), 0.25);
    report.at_least("Debezium's format against plain events", format.times(&stdout), 0.5);
    let lighter = stream.server_micros.median / stdout.server_micros.median;
    report.at_least("mongod's CPU for a change stream against that for optail", lighter, 8.0);
    let peak = [&stdout, &lookups, &format].map(|row| row.megabytes.high).into_iter().fold(0.0, f64::max);
    report.at_most("stdout, peak RSS in MB", peak, MEGABYTES_TO_STDOUT);
    report.draw("Catch-up to stdout", [raw, stdout, stream, debezium]);
    Ok(())
}

fn to_kafka(optail: &Optail, replica_set: &ReplicaSet, backlog: Backlog, report: &mut Report) -> Result<()> {
    let topics = Topics::start()?;
    let broker = &topics.broker;
    let recording = topics.fill(backlog.changes, |topic| {
        topics.deliver_to(topic, backlog, optail, &[])?;
        Recording::of(broker, &topic.name)
    })?;
    let debezium = Connect::with_debezium(broker, Jvm::FullSpeed)?;
    let mongodb = Connect::with_mongodb_connectors(broker, Jvm::FullSpeed)?;
    let on_connect = |worker, round, connector: &dyn Fn(&ReplicaSet, &str, _) -> Properties| {
        let Backlog { from, changes, .. } = backlog.in_round(round);
        topics.fill(changes, |topic| {
            other_connectors::on_connect(
                (worker, broker),
                &connector(replica_set, &topic.prefix, from),
                &topic.name,
                changes,
            )
        })
    };
    let with_lookups = |replica_set: &ReplicaSet, prefix: &str, from| {
        other_connectors::debezium(replica_set, prefix, from)
            .with("capture.mode", "change_streams_update_full")
    };
    let produce = |queue| topics.fill(backlog.changes, |topic| recording.produce(broker, &topic.name, queue));
    let [short_queue, long_queue, plain, once, lookups, mongodb, debezium, debezium_lookups] = race(
        backlog.changes,
        &replica_set.members,
        [
            ("Bare producer, short queue", &|_| produce(SHORT_QUEUE)),
            ("Bare producer, long queue", &|_| produce(LONG_QUEUE)),
            ("optail", &|_| topics.deliver(backlog, optail, &[])),
            ("optail, exactly once", &|_| topics.deliver(backlog, optail, &["--delivery", "exactly-once"])),
            ("optail, Debezium's format, lookups", &|_| {
                topics.deliver(
                    backlog,
                    optail,
                    &["--format", "debezium", "--schemas", "none", "--tombstones=false"],
                )
            }),
            ("MongoDB's connector", &|round| {
                on_connect(&mongodb, round, &other_connectors::mongodbs_connector)
            }),
            ("Debezium", &|round| on_connect(&debezium, round, &other_connectors::debezium)),
            ("Debezium, lookups", &|round| on_connect(&debezium, round, &with_lookups)),
        ],
    )?;
    let bare = short_queue.or_if_faster(long_queue);
    report.at_least("Kafka against the bare producer", plain.times(&bare), 0.7);
    report.at_least("Kafka against Debezium", plain.times(&debezium), 8.0);
    report.at_least("and in its format, with lookups in both", lookups.times(&debezium_lookups), 8.0);
    report.at_least("exactly once against at least once", once.times(&plain), 0.85);
    let peak = plain.megabytes.high.max(once.megabytes.high).max(lookups.megabytes.high);
    report.at_most("Kafka, peak RSS in MB", peak, MEGABYTES_TO_KAFKA);
    report.draw("Catch-up to Kafka", [bare, plain, once, lookups, mongodb, debezium, debezium_lookups]);
    Ok(())
}

pub fn at_ten_times_the_size(optail: &Optail, changes: i64, report: &mut Report) -> Result<()> {
    let topics = Topics::start()?;
    let peaks = |changes| {
        let replica_set =
            ReplicaSetPlan { cache_gigabytes: 10.0, oplog_megabytes: 16_384, ..ReplicaSetPlan::of(1) }
                .start()?;
        let backlog = Backlog::load(&replica_set, Mix::ORDERS, changes)?;
        let optail = optail.clone().with(&["--uri", &replica_set.uri()]);
        let rows = race(
            backlog.changes,
            &[],
            [
                ("optail to stdout", &|round| backlog.in_round(round).deliver(&optail, round, &[])),
                ("optail to Kafka", &|round| topics.deliver(backlog.in_round(round), &optail, &[])),
            ],
        );
        rows.map(|rows| rows.map(|row| row.megabytes))
    };
    let limits = [("stdout", MEGABYTES_TO_STDOUT), ("Kafka", MEGABYTES_TO_KAFKA)];
    for ((small, large), (sink, limit)) in peaks(changes)?.into_iter().zip(peaks(10 * changes)?).zip(limits) {
        report.at_most(&format!("{sink}, peak RSS in MB at ten times the backlog"), large.high, limit);
        report.at_most("and against that of the smaller one", large.median / small.median, LEEWAY);
    }
    Ok(())
}

pub fn on_three_members(optail: &Optail, changes: i64, report: &mut Report) -> Result<()> {
    let replica_set = ReplicaSetPlan { cache_gigabytes: 3.0, ..ReplicaSetPlan::of(3) }.start()?;
    let backlog = Backlog::load(&replica_set, Mix::ORDERS, changes)?;
    let [one, three] = race(
        backlog.changes,
        &replica_set.members,
        [
            ("optail, from one member", &|round| {
                backlog.deliver(optail, round, &["--uri", &replica_set.members[0].uri()])
            }),
            ("optail, from three members", &|round| {
                backlog.deliver(optail, round, &["--uri", &replica_set.uri()])
            }),
        ],
    )?;
    report.at_least("three members against one", three.times(&one), 0.8);
    Ok(())
}
