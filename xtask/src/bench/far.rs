//! The same work with MongoDB or Kafka near, and with one of them at a round trip of 40 ms.

use anyhow::Result;
use xtask::daemon::Optail;

use super::backlog::Backlog;
use super::distance::FarMember;
use super::mix::Mix;
use super::race::{Row, race};
use super::report::Report;
use super::snapshot;
use super::topics::Topics;

const SHARE_OF_THE_NEAR_RATE: f64 = 0.6;
const MEGABYTES: f64 = 256.0;

pub fn run(optail: &Optail, events: i64, report: &mut Report) -> Result<()> {
    let topics = Topics::start()?;
    catch_up(optail, &topics, events, report)?;
    snapshots(optail, &topics, events, report)
}

fn catch_up(optail: &Optail, topics: &Topics, changes: i64, report: &mut Report) -> Result<()> {
    let (replica_set, backlog) = Backlog::on_one_member(Mix::ORDERS, changes)?;
    let far_member = FarMember::of(&replica_set)?;
    let [near, far] = [replica_set.uri(), far_member.uri()].map(|uri| optail.clone().with(&["--uri", &uri]));
    let to_stdout = |optail, round, flags| backlog.in_round(round).deliver(optail, round, flags);
    let to_kafka = |round, flags: &[&str]| topics.deliver(backlog.in_round(round), &near, flags);
    let lookups = ["--full-document", "lookup"];
    let rows = race(
        &replica_set.members,
        [
            ("Catch-up, near", &|round| to_stdout(&near, round, &[])),
            ("Catch-up, MongoDB far", &|round| to_stdout(&far, round, &[])),
            ("Lookups, near", &|round| to_stdout(&near, round, &lookups)),
            ("Lookups, MongoDB far", &|round| to_stdout(&far, round, &lookups)),
            ("Catch-up to Kafka, near", &|round| to_kafka(round, &[])),
            ("Catch-up, Kafka far", &|round| to_kafka(round, &["--kafka", &topics.far_address()])),
        ],
    )?;
    judge(&rows, report);
    Ok(())
}

fn snapshots(optail: &Optail, topics: &Topics, documents: i64, report: &mut Report) -> Result<()> {
    let replica_set = snapshot::on_one_member(documents)?;
    let far_member = FarMember::of(&replica_set)?;
    let [near, far] = [replica_set.uri(), far_member.uri()].map(|uri| optail.clone().with(&["--uri", &uri]));
    let to_kafka = |flags: &[&str]| {
        topics.fill(documents, |topic| snapshot::take_to_kafka(&topics.aim(&near, topic), documents, flags))
    };
    let rows = race(
        &replica_set.members,
        [
            ("Snapshot, near", &|round| snapshot::take(&near, round, documents, &[])),
            ("Snapshot, MongoDB far", &|round| snapshot::take(&far, round, documents, &[])),
            ("Snapshot to Kafka, near", &|_| to_kafka(&[])),
            ("Snapshot, Kafka far", &|_| to_kafka(&["--kafka", &topics.far_address()])),
        ],
    )?;
    judge(&rows, report);
    Ok(())
}

/// Each row for a far server follows the one for a near server.
fn judge(rows: &[Row], report: &mut Report) {
    for [near, far] in rows.as_chunks().0 {
        report.at_least(&format!("{}, against near", far.name), far.times(near), SHARE_OF_THE_NEAR_RATE);
        report.at_most("and its peak RSS in MB", far.megabytes.high, MEGABYTES);
    }
}
