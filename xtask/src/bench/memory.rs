//! Peak memory over a run in which the sink is first blocked and then takes everything.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use bson::{Document, doc};
use xtask::Wait;
use xtask::daemon::{Optail, time_flag};
use xtask::servers::{Broker, ReplicaSet, ReplicaSetPlan};
use xtask::workload::Transaction;

use super::race::watch_to_end;
use super::report::Report;

/// Several times what it would take to read the whole backlog into memory.
const BLOCKED_FOR: Duration = Duration::from_secs(10);
const TARGET_MEGABYTES: f64 = 256.0;

/// Writes a backlog, and returns its number of events.
type Load = fn(&ReplicaSet) -> Result<i64>;

pub fn run(optail: &Optail, report: &mut Report) -> Result<()> {
    let options = ["transactionTooLargeForCacheThreshold=1", "transactionLifetimeLimitSeconds=600"];
    let options = options.map(|parameter| format!("--setParameter={parameter}")).to_vec();
    // An open transaction must fit in a small part of the cache. Little of it is ever used.
    let replica_set = ReplicaSetPlan { cache_gigabytes: 12.0, options, ..ReplicaSetPlan::of(3) }.start()?;
    let mut broker = Broker::start()?;

    let loads: [(&str, Load); 2] =
        [("100 documents of 8 MB", large_documents), ("a 500 MB transaction", large_transaction)];
    for (number, (backlog, load)) in loads.into_iter().enumerate() {
        let from = time_flag(replica_set.mark()?);
        let events = load(&replica_set)?;
        let optail = optail.clone().with(&[
            "--uri",
            &replica_set.uri(),
            "--from",
            &from,
            "--until",
            &time_flag(replica_set.mark_on_all()?),
        ]);

        let mut run = optail.on_another_host()?.spawn_into(Stdio::piped(), &[])?;
        let mut output = run.process.take_stdout().context("stdout is piped")?;
        std::thread::sleep(BLOCKED_FOR);
        std::thread::spawn(move || std::io::copy(&mut output, &mut std::io::sink()));
        report.at_most(
            &format!("peak RSS in MB, {backlog}, stdout"),
            watch_to_end(run, events)?.1.peak_megabytes,
            TARGET_MEGABYTES,
        );

        let name = format!("memory{number}");
        let flags =
            ["--kafka", &broker.address(), "--name", &name, "--topic-option", "max.message.bytes=20000000"];
        let mut run = optail.on_another_host()?.spawn(&flags)?;
        run.wait_for("topic-created", &["shop."])?;
        broker.freeze()?;
        std::thread::sleep(BLOCKED_FOR);
        broker.thaw()?;
        report.at_most(
            &format!("peak RSS in MB, {backlog}, Kafka"),
            watch_to_end(run, events)?.1.peak_megabytes,
            TARGET_MEGABYTES,
        );
    }
    Ok(())
}

fn padded(bytes: usize) -> Document {
    doc! { "padding": "x".repeat(bytes) }
}

fn large_documents(replica_set: &ReplicaSet) -> Result<i64> {
    for _ in 0..100 {
        replica_set.collection("shop", "large").insert_one(padded(8_000_000)).wait()?;
    }
    Ok(100)
}

fn large_transaction(replica_set: &ReplicaSet) -> Result<i64> {
    let mut transaction = Transaction::start(&replica_set.client)?;
    transaction.insert(&replica_set.collection("shop", "many"), (0..50_000).map(|_| padded(10_000)))?;
    transaction.commit()?;
    Ok(50_000)
}
