//! How fast a backlog is delivered, and at what cost in memory and to the server.

use std::process::Stdio;

use anyhow::Result;
use xtask::connectors::{Connect, Engine, Jvm, Properties};
use xtask::daemon::Optail;
use xtask::servers::{ReplicaSet, ReplicaSetPlan};

use super::backlog::Backlog;
use super::bare_producer::{LONG_QUEUE, Recording, SHORT_QUEUE};
use super::mix::Mix;
use super::other_connectors;
use super::race::race;
use super::raw_reads::{self, FULL_BATCHES, SMALL_BATCHES};
use super::report::{LEEWAY, Report};
use super::topics::Topics;

pub const MEGABYTES_TO_STDOUT: f64 = 64.0;
pub const MEGABYTES_TO_KAFKA: f64 = 128.0;

pub fn to_stdout(optail: &Optail, changes: i64, report: &mut Report) -> Result<()> {
    let (ref replica_set, backlog) = Backlog::on_one_member(Mix::ORDERS, changes)?;
    let optail = &optail.clone().with(&["--uri", &replica_set.uri()]);
    let (engine, member) = (Engine::start(Stdio::null())?, &replica_set.members[0].address());
    let in_debeziums_format = ["--format", "debezium", "--schemas", "none", "--full-document", "off"];
    let quarter @ Backlog { from, changes, .. } = backlog.last_quarter();
    let debezium = other_connectors::debezium(replica_set, "bench", from);
    let [raw_small, raw_full, driver, stdout, lookups, format, stream_small, stream_full, debezium] = race(
        &replica_set.members,
        [
            ("Raw oplog read, small batches", &|_| raw_reads::oplog(member, backlog, SMALL_BATCHES)),
            ("Raw oplog read, full batches", &|_| raw_reads::oplog(member, backlog, FULL_BATCHES)),
            ("Raw oplog read, through the driver", &|_| {
                raw_reads::oplog_through_driver(replica_set, backlog)
            }),
            ("optail", &|round| backlog.deliver(optail, round, &[])),
            ("optail, lookups", &|round| backlog.deliver(optail, round, &["--full-document", "lookup"])),
            ("optail, Debezium's format", &|round| backlog.deliver(optail, round, &in_debeziums_format)),
            ("Raw change stream, small batches", &|_| {
                raw_reads::change_stream(member, quarter, SMALL_BATCHES)
            }),
            ("Raw change stream, full batches", &|_| raw_reads::change_stream(member, quarter, FULL_BATCHES)),
            ("Debezium, embedded", &|_| other_connectors::embedded(&engine, &debezium, changes)),
        ],
    )?;
    let raw = raw_small.or_if_faster(raw_full).or_if_faster(driver);
    let stream = stream_small.or_if_faster(stream_full);
    report.at_least("stdout against the raw read", stdout.times(&raw), 0.7);
    report.at_least("stdout against Debezium", stdout.times(&debezium), 25.0);
    report.at_least("lookups against plain events", lookups.times(&stdout), 0.25);
    report.at_least("Debezium's format against plain events", format.times(&stdout), 0.5);
    let lighter = stream.server_micros.median / stdout.server_micros.median;
    report.at_least("mongod's CPU for a change stream against that for optail", lighter, 8.0);
    let peak = [&stdout, &lookups, &format].map(|row| row.megabytes.high).into_iter().fold(0.0, f64::max);
    report.at_most("stdout, peak RSS in MB", peak, MEGABYTES_TO_STDOUT);
    report.draw("Catch-up to stdout", [raw, stdout, stream, debezium]);
    Ok(())
}

pub fn to_kafka(optail: &Optail, changes: i64, report: &mut Report) -> Result<()> {
    let (ref replica_set, backlog) = Backlog::on_one_member(Mix::ORDERS, changes)?;
    let optail = &optail.clone().with(&["--uri", &replica_set.uri()]);
    let topics = Topics::start()?;
    let broker = &topics.broker;
    let recording = topics.fill(backlog.changes, |topic| {
        topics.deliver_to(topic, backlog, optail, &[])?;
        Recording::of(broker, &topic.name)
    })?;
    let debezium = Connect::with_debezium(broker, Jvm::FullSpeed)?;
    let mongodb = Connect::with_mongodb_connectors(broker, Jvm::FullSpeed)?;
    let quarter @ Backlog { from, changes, .. } = backlog.last_quarter();
    let on_connect = |worker, records, connector: fn(&ReplicaSet, &str, _) -> Properties| {
        other_connectors::on_connect((worker, &topics), (changes, records), |prefix| {
            connector(replica_set, prefix, from)
        })
    };
    let produce = |queue| topics.fill(backlog.changes, |topic| recording.produce(broker, &topic.name, queue));
    let [short_queue, long_queue, plain, once, schemas, mongodb, debezium, debezium_schemas] = race(
        &replica_set.members,
        [
            ("Bare producer, short queue", &|_| produce(SHORT_QUEUE)),
            ("Bare producer, long queue", &|_| produce(LONG_QUEUE)),
            ("optail", &|_| topics.deliver(backlog, optail, &[])),
            ("optail, exactly once", &|_| topics.deliver(backlog, optail, &["--delivery", "exactly-once"])),
            ("optail, schemas and lookups", &|round| {
                let backlog = backlog.in_round(round);
                topics.fill(backlog.records_with_tombstones(), |topic| {
                    topics.deliver_to(topic, backlog, optail, &["--format", "debezium"])
                })
            }),
            ("MongoDB's connector", &|_| on_connect(&mongodb, changes, other_connectors::mongodbs_connector)),
            ("Debezium", &|_| on_connect(&debezium, changes, other_connectors::debezium)),
            ("Debezium, schemas and lookups", &|_| {
                let records = quarter.records_with_tombstones();
                on_connect(&debezium, records, other_connectors::debezium_with_schemas)
            }),
        ],
    )?;
    let bare = short_queue.or_if_faster(long_queue);
    report.at_least("Kafka against the bare producer", plain.times(&bare), 0.8);
    report.at_least("Kafka against Debezium", plain.times(&debezium), 12.0);
    report.at_least("and with schemas and lookups in both", schemas.times(&debezium_schemas), 10.0);
    report.at_least("exactly once against at least once", once.times(&plain), 0.85);
    let peak = plain.megabytes.high.max(once.megabytes.high).max(schemas.megabytes.high);
    report.at_most("Kafka, peak RSS in MB", peak, MEGABYTES_TO_KAFKA);
    report.draw("Catch-up to Kafka", [bare, plain, once, mongodb, debezium, schemas, debezium_schemas]);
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
