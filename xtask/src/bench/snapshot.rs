//! How fast a snapshot is taken, and how that grows with its size.

use std::ops::Range;
use std::process::Stdio;

use anyhow::Result;
use bson::doc;
use rand::SeedableRng;
use rand::rngs::StdRng;
use xtask::connectors::Engine;
use xtask::daemon::Optail;
use xtask::servers::{ReplicaSet, ReplicaSetPlan};
use xtask::workload::order;

use super::bare::{self, FULL_BATCHES, SMALL_BATCHES};
use super::other_connectors;
use super::race::{Sample, race};
use super::report::{LEEWAY, Report};

pub const TARGET_MEGABYTES: f64 = 150.0;

pub fn run(optail: &Optail, documents: i64, report: &mut Report) -> Result<()> {
    let replica_set = ReplicaSetPlan { cache_gigabytes: 8.0, ..ReplicaSetPlan::of(1) }.start()?;
    let optail = optail.clone().with(&["--uri", &replica_set.uri(), "--from", "snapshot", "--until", "now"]);
    let snapshot = |round, scan, documents| {
        Sample::of_run(&optail.on_another_host()?, round, &["--snapshot-scan", scan], documents)
    };

    load(&replica_set, 0..documents)?;
    let engine = Engine::start(Stdio::null())?;
    let snapshotting = other_connectors::debezium(&replica_set, "bench", replica_set.mark()?)
        .with("snapshot.mode", "initial");
    let [small_batches, full_batches, auto, ranges, debezium] = race(
        documents,
        &replica_set.members,
        [
            ("Raw scan, small batches", &|_| bare::scan(&replica_set, documents, SMALL_BATCHES)),
            ("Raw scan, full batches", &|_| bare::scan(&replica_set, documents, FULL_BATCHES)),
            ("optail", &|round| snapshot(round, "auto", documents)),
            ("optail, by ranges", &|round| snapshot(round, "ranges", documents)),
            ("Debezium, embedded", &|_| other_connectors::embedded(&engine, &snapshotting, documents)),
        ],
    )?;
    drop(engine);
    let raw = small_batches.or_if_faster(full_batches);
    report.at_least("a snapshot against the raw scan", auto.times(&raw), 0.65);
    report.at_least("a snapshot against Debezium", auto.times(&debezium), 12.0);
    report.at_most("its peak RSS in MB", auto.megabytes.high.max(ranges.megabytes.high), TARGET_MEGABYTES);

    let more = 10 * documents;
    load(&replica_set, documents..more)?;
    let [larger] = race(
        more,
        &replica_set.members,
        [("optail, at ten times the size", &|round| snapshot(round, "auto", more))],
    )?;
    report.at_most("time a document, against the smaller size", auto.times(&larger), LEEWAY);
    report.at_most("and peak RSS", larger.megabytes.median / auto.megabytes.median, LEEWAY);
    report.draw("Snapshot to stdout", [raw, auto, debezium]);
    Ok(())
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
