//! Catch-up on other shapes of data. It has no targets.

use std::process::Stdio;

use anyhow::Result;
use xtask::connectors::{Connect, Engine, Jvm};
use xtask::daemon::Optail;
use xtask::servers::ReplicaSetPlan;

use super::backlog::Backlog;
use super::bare::{self, FULL_BATCHES, SMALL_BATCHES};
use super::mix::Mix;
use super::other_connectors::{self, BATCH_RECORDS};
use super::race::race;
use super::topics::Topics;

pub fn run(optail: &Optail, changes: i64) -> Result<()> {
    let (engine, topics) = (Engine::start(Stdio::null())?, Topics::start()?);
    let worker = Connect::with_debezium(&topics.broker, Jvm::FullSpeed)?;
    for (name, mix, changes, batch) in [
        ("100-byte documents", Mix::SMALL, changes * 3 / 10, BATCH_RECORDS),
        ("100 KB documents", Mix::LARGE, changes / 200, 128),
        ("Transactions of 10 changes", Mix::transactions_of(10), changes / 5, BATCH_RECORDS),
        ("Transactions of 100,000 changes", Mix::transactions_of(100_000), changes / 5, BATCH_RECORDS),
    ] {
        let replica_set = ReplicaSetPlan { cache_gigabytes: 8.0, ..ReplicaSetPlan::of(1) }.start()?;
        let backlog = Backlog::load(&replica_set, mix, changes)?;
        let optail = optail.clone().with(&["--uri", &replica_set.uri()]);
        let debezium = |prefix: &str, from| {
            other_connectors::in_batches_of(batch, other_connectors::debezium(&replica_set, prefix, from))
        };
        println!("{name}:");
        race(
            backlog.changes,
            &replica_set.members,
            [
                ("Raw oplog read, small batches", &|_| {
                    bare::read_oplog(&replica_set, backlog, SMALL_BATCHES)
                }),
                ("Raw oplog read, full batches", &|_| bare::read_oplog(&replica_set, backlog, FULL_BATCHES)),
                ("optail to stdout", &|round| backlog.deliver(&optail, round, &[])),
                ("optail to Kafka", &|_| topics.deliver(backlog, &optail, &[])),
                ("Debezium, embedded", &|round| {
                    let Backlog { from, changes, .. } = backlog.in_round(round);
                    other_connectors::embedded(&engine, &debezium("bench", from), changes)
                }),
                ("Debezium to Kafka", &|round| {
                    let Backlog { from, changes, .. } = backlog.in_round(round);
                    topics.fill(changes, |topic| {
                        let connector = debezium(&topic.prefix, from);
                        other_connectors::on_connect(
                            (&worker, &topics.broker),
                            &connector,
                            &topic.name,
                            changes,
                        )
                    })
                }),
            ],
        )?;
    }
    Ok(())
}
