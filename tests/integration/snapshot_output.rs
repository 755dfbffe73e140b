//! Snapshot events are published like changes: with the same rules, keys and partitions, in both formats.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use anyhow::Result;
use bson::{RawArrayBuf, RawDocumentBuf, doc, rawdoc};
use serde_json::{Value, json};
use xtask::Wait;
use xtask::process::Process;
use xtask::records::{Record, read_topic};

use crate::fixtures::*;

/// The records of the inserts that were made, and those of a snapshot of the same documents, each in order of key.
fn change_and_snapshot_records(stream: &Stream) -> Result<(Vec<Record>, Vec<Record>)> {
    stream.optail.catch_up(&[])?;
    stream.optail.checkpoint(&["set", "snapshot"])?.exits_with(0)?;
    stream.optail.catch_up(&[])?;
    let mut records = read_topic(&BROKER, &stream.topic())?;
    records.sort_by(|a, b| a.key.cmp(&b.key));
    Ok(records.into_iter().partition(|record| !record.headers["optail.id"].contains("-ffffffff-")))
}

fn places(records: &[Record]) -> Vec<(&str, i32)> {
    records.iter().map(|record| (record.key.as_str(), record.partition)).collect()
}

fn customers(stream: &Stream) -> Result<()> {
    let ids =
        (0..20).map(|n| [bson::bson!(n), bson::bson!(format!("é{n}")), bson::bson!({ "n": f64::from(n) })]);
    let customer = |(id, city): (_, i32)| {
        doc! { "_id": id, "email": "a@example.com", "cards": [{ "number": 4111, "kind": 1 }], "city": city % 7 }
    };
    Ok(stream.items.insert_many(ids.flatten().zip(0..).map(customer)).wait().map(drop)?)
}

#[test]
fn a_snapshot_event_is_an_insert_with_the_same_key_partition_and_redaction() -> Result<()> {
    let has_pre_images = REPLICA_SET.series()? >= (6, 0);
    for spread in
        ["", "broadcast = true"].into_iter().chain(has_pre_images.then_some("partition-by = 'city'"))
    {
        let rule = format!(
            "hash-key = 'k'\n[[rule]]\ncollection = 'DB.items'\ndrop = ['cards.number']\nhash = ['email']\n{spread}"
        );
        let stream = Stream::new()?.to(&BROKER).with(&["--partitions", "3"]).with_settings(&rule)?;
        if has_pre_images {
            keep_pre_images(&REPLICA_SET, &stream.name, "items")?;
        }
        customers(&stream)?;
        let (changed, snapshotted) = change_and_snapshot_records(&stream)?;
        let sorted = |records| {
            let mut places = places(records);
            places.sort_unstable();
            places
        };
        assert_eq!(snapshotted.len(), if spread.starts_with("broadcast") { 180 } else { 60 });
        assert_eq!(sorted(&changed), sorted(&snapshotted));
        for (changed, snapshotted) in changed.iter().zip(&snapshotted) {
            assert!(
                !snapshotted.value.contains("example.com") && !snapshotted.value.contains("number\":4111"),
                "{}",
                snapshotted.value
            );
            let (changed, snapshotted) = (changed.event()?, snapshotted.event()?);
            assert!(
                ["operationType", "ns", "documentKey", "fullDocument"]
                    .iter()
                    .all(|field| changed[field] == snapshotted[field])
            );
            assert_eq!((changed.get("snapshot"), &snapshotted["snapshot"]), (None, &json!(true)));
        }
    }
    Ok(())
}

#[test]
fn in_the_debezium_format_a_snapshot_event_is_a_read() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--partitions", "3", "--format", "debezium"]);
    customers(&stream)?;
    let (changed, snapshotted) = change_and_snapshot_records(&stream)?;
    assert_eq!((snapshotted.len(), places(&changed)), (60, places(&snapshotted)));
    for (changed, snapshotted) in changed.iter().zip(&snapshotted) {
        let (changed, snapshotted) = (&changed.event()?["payload"], &snapshotted.event()?["payload"]);
        assert_eq!(changed["after"], snapshotted["after"]);
        let marks =
            [&snapshotted["op"], &snapshotted["source"]["snapshot"], &snapshotted["source"]["wallTime"]];
        assert_eq!(marks, [&json!("r"), &json!("true"), &Value::Null]);
    }
    stream
        .optail
        .spawn(&["--snapshot-markers"])?
        .fails_with(2, "settings-conflict", &["--snapshot-markers"])
        .map(drop)
}

#[test]
fn markers_enclose_the_snapshot_events_on_every_partition() -> Result<()> {
    let stream =
        Stream::new()?.with_snapshot().to(&BROKER).with(&["--partitions", "4", "--snapshot-markers"]);
    stream.insert(0..3)?;
    REPLICA_SET.command(&stream.name, doc! { "create": "empty" })?;
    stream.optail.catch_up(&[])?;
    for (topic, documents) in [(stream.topic(), 3), (stream.topic().replace("items", "empty"), 0)] {
        let records = read_topic(&BROKER, &topic)?;
        assert_eq!(records.len(), 8 + documents);
        for partition in 0..4 {
            let there = records.iter().filter(|record| record.partition == partition);
            let seen: Vec<_> = there.map(|record| record.headers["optail.op"].as_str()).collect();
            assert_eq!((seen[0], seen[seen.len() - 1]), ("snapshotBegin", "snapshotEnd"));
        }
    }
    Ok(())
}

#[test]
fn odd_values_and_ids_are_snapshotted_as_valid_json() -> Result<()> {
    let stream = Stream::new()?.with_snapshot();
    let cut_off = |n: i32| {
        let mut bytes =
            doc! { "_id": format!("caf?{n}"), "odd": [f64::NAN, f64::NEG_INFINITY, -0.0] }.to_vec()?;
        bytes.iter_mut().filter(|byte| **byte == b'?').for_each(|byte| *byte = 0xC3);
        anyhow::Ok(RawDocumentBuf::from_bytes(bytes)?)
    };
    let documents: RawArrayBuf = (100..300).map(cut_off).collect::<Result<_>>()?;
    let insert = rawdoc! { "insert": "items", "documents": documents, "writeConcern": { "w": "majority" } };
    REPLICA_SET.client.database(&stream.name).run_raw_command(insert).wait()?;

    let events = stream.optail.catch_up(&[])?.reports("stopped", &["UTF-8: 200"])?.events()?;
    let odd = json!([{ "$numberDouble": "NaN" }, { "$numberDouble": "-Infinity" }, -0.0]);
    assert_eq!(
        (events.len(), &events[0]["fullDocument"]),
        (200, &json!({ "_id": "caf\u{FFFD}100", "odd": odd }))
    );
    Ok(())
}

#[test]
fn progress_is_a_bar_on_a_terminal_and_a_log_line_elsewhere() -> Result<()> {
    let stream = Stream::new()?.with_snapshot().with(&["--snapshot-rate", "20"]);
    stream.insert(0..5000)?;
    let mut logging = stream.optail.on_another_host()?.spawn(&[])?;

    let terminal = nix::pty::openpty(None, None)?;
    let _drawing = Process::spawn(
        stream.optail.run_command().env("TERM", "xterm").stdout(Stdio::null()).stderr(terminal.slave),
    )?;
    let frames = BufReader::new(File::from(terminal.master)).split(b'\r');
    let mut frames = frames.map_while(Result::ok).map(|frame| String::from_utf8_lossy(&frame).into_owned());
    assert!(
        frames.any(|frame| ["░", "/5,000", " a second, ", " left"].iter().all(|part| frame.contains(part)))
    );

    logging.wait_for("snapshot-progress", &[" 5000 "])?;
    assert!(!logging.reports("snapshot-progress", &[" a second", " left"])?.log()?.contains('░'));
    Ok(())
}
