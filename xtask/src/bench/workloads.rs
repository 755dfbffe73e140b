//! Catch-up on other ways of writing, and on other sizes of document.

use std::process::Stdio;

use anyhow::Result;
use xtask::connectors::{Connect, Engine, Jvm};
use xtask::daemon::Optail;
use xtask::servers::ReplicaSet;

use super::backlog::Backlog;
use super::mix::Mix;
use super::other_connectors::{self, BATCH_RECORDS};
use super::race::race;
use super::raw_reads::{self, FULL_BATCHES, SMALL_BATCHES};
use super::report::Report;
use super::topics::Topics;

/// The same changes, written in several ways. Each has a server of its own, so that all take turns in one race.
pub fn ways_of_writing(optail: &Optail, changes: i64, report: &mut Report) -> Result<()> {
    let load = |mix| Backlog::on_one_member(mix, changes);
    let (single, not_retryable) = (load(Mix::ORDERS)?, load(Mix::NOT_RETRYABLE)?);
    let (insert_many, small, large) =
        (load(Mix::INSERT_MANY)?, load(Mix::transactions_of(10))?, load(Mix::transactions_of(100_000))?);
    let raw = |(replica_set, backlog): &(ReplicaSet, Backlog)| {
        raw_reads::oplog(&replica_set.members[0].address(), *backlog, SMALL_BATCHES)
    };
    let deliver = |(replica_set, backlog): &(ReplicaSet, Backlog), round| {
        backlog.deliver(optail, round, &["--uri", &replica_set.uri()])
    };
    let [_, single, _, _, _, insert_many, _, small, _, large] = race(
        &[],
        [
            ("Retryable writes, raw oplog read", &|_| raw(&single)),
            ("Retryable writes, optail", &|round| deliver(&single, round)),
            ("Writes that are not retryable, raw oplog read", &|_| raw(&not_retryable)),
            ("Writes that are not retryable, optail", &|round| deliver(&not_retryable, round)),
            ("insertMany, raw oplog read", &|_| raw(&insert_many)),
            ("insertMany, optail", &|round| deliver(&insert_many, round)),
            ("Transactions of 10, raw oplog read", &|_| raw(&small)),
            ("Transactions of 10, optail", &|round| deliver(&small, round)),
            ("Transactions of 100,000, raw oplog read", &|_| raw(&large)),
            ("Transactions of 100,000, optail", &|round| deliver(&large, round)),
        ],
    )?;
    for row in [insert_many, small, large] {
        report.at_least(&format!("{}, against single writes", row.name), row.times(&single), 1.0);
    }
    Ok(())
}

/// It has no targets.
pub fn sizes_of_document(optail: &Optail, changes: i64) -> Result<()> {
    let (engine, topics) = (Engine::start(Stdio::null())?, Topics::start()?);
    let worker = Connect::with_debezium(&topics.broker, Jvm::FullSpeed)?;
    for (name, mix, changes, batch) in [
        ("100-byte documents", Mix::SMALL, changes / 2, BATCH_RECORDS),
        ("100 KB documents", Mix::LARGE, changes / 100, 128),
    ] {
        let (replica_set, backlog) = Backlog::on_one_member(mix, changes)?;
        let (optail, member) =
            (optail.clone().with(&["--uri", &replica_set.uri()]), &replica_set.members[0].address());
        let Backlog { from, changes, .. } = backlog.last_quarter();
        let debezium = |prefix: &str| {
            other_connectors::in_batches_of(batch, other_connectors::debezium(&replica_set, prefix, from))
        };
        println!("{name}:");
        race(
            &replica_set.members,
            [
                ("Raw oplog read, small batches", &|_| raw_reads::oplog(member, backlog, SMALL_BATCHES)),
                ("Raw oplog read, full batches", &|_| raw_reads::oplog(member, backlog, FULL_BATCHES)),
                ("optail to stdout", &|round| backlog.deliver(&optail, round, &[])),
                ("optail to Kafka", &|_| topics.deliver(backlog, &optail, &[])),
                ("Debezium, embedded", &|_| other_connectors::embedded(&engine, &debezium("bench"), changes)),
                ("Debezium to Kafka", &|_| {
                    other_connectors::on_connect((&worker, &topics), (changes, changes), debezium)
                }),
            ],
        )?;
    }
    Ok(())
}
