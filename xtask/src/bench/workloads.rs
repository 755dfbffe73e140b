//! Catch-up on other shapes of data. It has no targets.

use std::process::Stdio;

use anyhow::Result;
use xtask::daemon::Optail;
use xtask::peers::{Connect, Engine, Jvm};
use xtask::servers::SetPlan;

use super::backlog::Backlog;
use super::bare::{self, FULL_BATCHES, SMALL_BATCHES};
use super::mix::Mix;
use super::race::race;
use super::rivals::{self, BATCH_RECORDS};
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
        let set = SetPlan { cache_gigabytes: 8.0, ..SetPlan::of(1) }.start()?;
        let backlog = Backlog::load(&set, mix, changes)?;
        let optail = optail.clone().with(&["--uri", &set.uri()]);
        let debezium =
            |prefix: &str, from| rivals::in_batches_of(batch, rivals::debezium(&set, prefix, from));
        println!("{name}:");
        race(
            backlog.changes,
            &set.members,
            [
                ("Raw oplog read, small batches", &|_| bare::read_oplog(&set, backlog, SMALL_BATCHES)),
                ("Raw oplog read, full batches", &|_| bare::read_oplog(&set, backlog, FULL_BATCHES)),
                ("optail to stdout", &|round| backlog.deliver(&optail, round, &[])),
                ("optail to Kafka", &|_| topics.deliver(backlog, &optail, &[])),
                ("Debezium, embedded", &|round| {
                    let Backlog { from, changes, .. } = backlog.in_round(round);
                    rivals::embedded(&engine, &debezium("bench", from), changes)
                }),
                ("Debezium to Kafka", &|round| {
                    let Backlog { from, changes, .. } = backlog.in_round(round);
                    topics.fill(changes, |topic| {
                        let connector = debezium(&topic.prefix, from);
                        rivals::on_connect((&worker, &topics.broker), &connector, &topic.name, changes)
                    })
                }),
            ],
        )?;
    }
    Ok(())
}
