//! Catch-up through the change stream, from a server that is near and from one that is far.

use std::process::Stdio;

use anyhow::Result;
use xtask::connectors::Engine;
use xtask::daemon::Optail;

use super::backlog::Backlog;
use super::distance::FarMember;
use super::mix::Mix;
use super::other_connectors;
use super::race::race;
use super::raw_reads::{self, FULL_BATCHES, SMALL_BATCHES};
use super::report::Report;
use super::topics::Topics;

const MEGABYTES: f64 = 100.0;

pub fn run(optail: &Optail, changes: i64, report: &mut Report) -> Result<()> {
    let (replica_set, backlog) = Backlog::on_one_member(Mix::ORDERS, changes)?;
    let (far_member, engine, topics) =
        (FarMember::of(&replica_set)?, Engine::start(Stdio::null())?, Topics::start()?);
    let [near, far] = [replica_set.uri(), far_member.uri()]
        .map(|uri| optail.clone().with(&["--source", "change-stream", "--uri", &uri]));
    let (near_address, far_address) = (replica_set.members[0].address(), far_member.address());
    let raw = |address, round, size| raw_reads::change_stream(address, backlog.in_round(round), size);

    let [small, full, stdout, kafka, debezium, far_small, far_full, far_stdout] = race(
        &replica_set.members,
        [
            ("Raw change stream, small batches", &|round| raw(&near_address, round, SMALL_BATCHES)),
            ("Raw change stream, full batches", &|round| raw(&near_address, round, FULL_BATCHES)),
            ("optail to stdout", &|round| backlog.in_round(round).deliver(&near, round, &[])),
            ("optail to Kafka", &|round| topics.deliver(backlog.in_round(round), &near, &[])),
            ("Debezium, embedded", &|_| {
                let Backlog { from, changes, .. } = backlog.last_quarter();
                other_connectors::embedded(
                    &engine,
                    &other_connectors::debezium(&replica_set, "bench", from),
                    changes,
                )
            }),
            ("Far: raw change stream, small batches", &|round| raw(&far_address, round, SMALL_BATCHES)),
            ("Far: raw change stream, full batches", &|round| raw(&far_address, round, FULL_BATCHES)),
            ("Far: optail to stdout", &|round| backlog.in_round(round).deliver(&far, round, &[])),
        ],
    )?;
    report.at_least(
        "the change-stream source against the raw one",
        stdout.times(&small.or_if_faster(full)),
        0.9,
    );
    report.at_least("and against Debezium", stdout.times(&debezium), 2.5);
    report.at_least(
        "and, far away, against one raw cursor of small batches",
        far_stdout.times(&far_small),
        1.0,
    );
    println!("and against one of full batches: {:.2}", far_stdout.times(&far_full));
    report.at_most(
        "to stdout, peak RSS in MB",
        stdout.megabytes.high.max(far_stdout.megabytes.high),
        MEGABYTES,
    );
    report.at_most("to Kafka, peak RSS in MB", kafka.megabytes.high, MEGABYTES);
    Ok(())
}
