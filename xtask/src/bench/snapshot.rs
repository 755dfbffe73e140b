//! How fast a snapshot is taken, and how that grows with its size.

use std::ops::Range;
use std::process::Stdio;

use anyhow::Result;
use bson::doc;
use rand::SeedableRng;
use rand::rngs::StdRng;
use xtask::connectors::Engine;
use xtask::daemon::Optail;
use xtask::records::record_bytes;
use xtask::servers::{ReplicaSet, ReplicaSetPlan};
use xtask::workload::order;

use super::backlog::Backlog;
use super::mix::Mix;
use super::other_connectors;
use super::race::{Sample, race};
use super::raw_reads::{self, FULL_BATCHES, SMALL_BATCHES};
use super::report::{LEEWAY, Report};
use super::topics::{Topic, Topics};

pub const TARGET_MEGABYTES: f64 = 150.0;

/// A daemon that has just claimed its stream in Kafka lets this pass before it takes a snapshot, however small.
const SECONDS_OF_OVERLAP: f64 = 3.0;

pub fn to_stdout(optail: &Optail, documents: i64, report: &mut Report) -> Result<()> {
    let replica_set = on_one_member(documents)?;
    let optail = optail.clone().with(&["--uri", &replica_set.uri()]);
    let snapshot = |round, scan, documents| take(&optail, round, documents, &["--snapshot-scan", scan]);
    let (engine, member) = (Engine::start(Stdio::null())?, &replica_set.members[0].address());
    let snapshotting = other_connectors::debezium(&replica_set, "bench", replica_set.mark()?)
        .with("snapshot.mode", "initial");
    let [small_batches, full_batches, auto, ranges, debezium] = race(
        &replica_set.members,
        [
            ("Raw scan, small batches", &|_| raw_reads::scan(member, documents, SMALL_BATCHES)),
            ("Raw scan, full batches", &|_| raw_reads::scan(member, documents, FULL_BATCHES)),
            ("optail", &|round| snapshot(round, "auto", documents)),
            ("optail, by ranges", &|round| snapshot(round, "ranges", documents)),
            ("Debezium, embedded", &|_| other_connectors::embedded(&engine, &snapshotting, documents)),
        ],
    )?;
    drop(engine);
    let raw = small_batches.or_if_faster(full_batches);
    report.at_least("a snapshot against the raw scan", auto.times(&raw), 0.7);
    report.at_least("a snapshot against Debezium", auto.times(&debezium), 12.0);
    report.at_most("its peak RSS in MB", auto.megabytes.high.max(ranges.megabytes.high), TARGET_MEGABYTES);

    let more = 5 * documents;
    load(&replica_set, documents..more)?;
    let [larger] = race(
        &replica_set.members,
        [("optail, at five times the size", &|round| snapshot(round, "auto", more))],
    )?;
    report.at_most("time a document, against the smaller size", auto.times(&larger), LEEWAY);
    report.at_most("and peak RSS", larger.megabytes.median / auto.megabytes.median, LEEWAY);
    report.draw("Snapshot to stdout", [raw, auto, debezium]);
    Ok(())
}

/// A snapshot's records are larger than the average change's, so the two are compared in bytes.
pub fn to_kafka(optail: &Optail, documents: i64, report: &mut Report) -> Result<()> {
    let ((changed, backlog), topics) = (Backlog::on_one_member(Mix::ORDERS, documents)?, Topics::start()?);
    let scanned = on_one_member(documents)?;
    let catch_up = |topic: &Topic| topics.deliver_to(topic, backlog, optail, &["--uri", &changed.uri()]);
    let snapshot =
        |topic: &Topic| take_to_kafka(&topics.aim(optail, topic), documents, &["--uri", &scanned.uri()]);
    let bytes_each = |deliver: &dyn Fn(&Topic) -> Result<Sample>| {
        let bytes =
            topics.fill(documents, |topic| deliver(topic).and(record_bytes(&topics.broker, &topic.name)));
        bytes.map(|bytes| bytes as f64 / documents as f64)
    };
    let [change_bytes, document_bytes] = [bytes_each(&catch_up)?, bytes_each(&snapshot)?];
    println!("bytes in a record: {change_bytes:.0} for a change, {document_bytes:.0} for a document");
    let [catch_up, snapshot] = race(
        &[],
        [
            ("Catch-up to Kafka", &|_| topics.fill(documents, catch_up)),
            ("Snapshot to Kafka", &|_| topics.fill(documents, snapshot)),
        ],
    )?;
    let in_bytes = snapshot.times(&catch_up) * document_bytes / change_bytes;
    report.at_least("a snapshot to Kafka against catch-up, in bytes", in_bytes, 0.9);
    report.at_most("its peak RSS in MB", snapshot.megabytes.high, TARGET_MEGABYTES);
    Ok(())
}

/// A new stream's initial snapshot, from the start of the process to its exit.
pub fn take(optail: &Optail, round: usize, documents: i64, flags: &[&str]) -> Result<Sample> {
    let optail =
        optail.on_another_host()?.with(&["--include", "shop", "--from", "snapshot", "--until", "now"]);
    Sample::of_run(&optail, round, flags, documents)
}

/// The time leaves out the fixed wait before the first read.
fn take_to_kafka(optail: &Optail, documents: i64, flags: &[&str]) -> Result<Sample> {
    take(optail, 1, documents, flags).map(|it| Sample { seconds: it.seconds - SECONDS_OF_OVERLAP, ..it })
}

/// The member's cache holds all of `shop.orders`.
pub fn on_one_member(documents: i64) -> Result<ReplicaSet> {
    let replica_set = ReplicaSetPlan { cache_gigabytes: 8.0, ..ReplicaSetPlan::of(1) }.start()?;
    load(&replica_set, 0..documents).and(Ok(replica_set))
}

pub fn load(replica_set: &ReplicaSet, ids: Range<i64>) -> Result<()> {
    const BATCH: i64 = 500;
    eprintln!("loading {} documents", ids.end - ids.start);
    let mut rng = StdRng::seed_from_u64(1);
    for first in ids.step_by(BATCH as usize) {
        let orders = Vec::from_iter((first..first + BATCH).map(|id| order(&mut rng, id)));
        replica_set
            .command("shop", doc! { "insert": "orders", "documents": orders, "writeConcern": { "w": 1 } })?;
    }
    replica_set.mark()?;
    replica_set.admin(doc! { "fsync": 1 }).map(drop)
}
