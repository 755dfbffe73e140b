//! What types and Avro cost: rows beside bare documents, and beside Debezium with an Avro converter.

use anyhow::Result;
use xtask::connectors::{Connect, Jvm};
use xtask::daemon::Optail;
use xtask::servers::Registry;

use super::backlog::Backlog;
use super::catch_up::MEGABYTES_TO_KAFKA;
use super::mix::Mix;
use super::other_connectors;
use super::race::race;
use super::report::Report;
use super::topics::Topics;

pub fn run(optail: &Optail, changes: i64, report: &mut Report) -> Result<()> {
    let (replica_set, backlog) = Backlog::on_one_member(Mix::ORDERS, changes)?;
    let (topics, registry) = (Topics::start()?, Registry::start()?);
    let (optail, url) = (optail.clone().with(&["--uri", &replica_set.uri()]), registry.url());
    let deliver = |flags: &[&str]| topics.deliver(backlog, &optail, flags);
    let in_avro =
        |flags: &[&str]| deliver(&[flags, &["--encoding", "avro", "--schema-registry", &url]].concat());
    let worker = Connect::with_debezium(&topics.broker, Jvm::FullSpeed)?;
    let [documents, avro_rows, json_rows, envelopes, debezium] = race(
        &replica_set.members,
        [
            ("optail, documents", &|_| deliver(&["--value", "document", "--full-document", "lookup"])),
            ("optail, rows in Avro", &|_| in_avro(&["--format", "row"])),
            ("optail, rows in JSON", &|_| deliver(&["--format", "row"])),
            ("optail, Debezium's format in Avro", &|_| {
                in_avro(&["--format", "debezium", "--tombstones=false"])
            }),
            ("Debezium, Avro", &|_| {
                let Backlog { from, changes, .. } = backlog.last_quarter();
                other_connectors::on_connect((&worker, &topics), (changes, changes), |prefix| {
                    let connector = other_connectors::debezium(&replica_set, prefix, from);
                    connector.with("capture.mode", "change_streams_update_full").with_avro(&registry)
                })
            }),
        ],
    )?;
    report.at_least("rows in Avro against documents", avro_rows.times(&documents), 0.9);
    let [rows_lead, envelopes_lead] = [&avro_rows, &envelopes].map(|row| row.times(&debezium));
    println!("against Debezium with Avro: rows {rows_lead:.1}, its own format {envelopes_lead:.1}");
    let peak =
        [avro_rows, json_rows, envelopes].map(|row| row.megabytes.high).into_iter().fold(0.0, f64::max);
    report.at_most("rows and Avro, peak RSS in MB", peak, MEGABYTES_TO_KAFKA);
    Ok(())
}
