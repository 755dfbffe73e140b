//! `optail replay`.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::process::Command;

use anyhow::Result;
use bson::{Bson, Document, RawDocumentBuf, Timestamp, doc};
use flate2::Compression;
use flate2::write::GzEncoder;
use futures_util::TryStreamExt;
use serde_json::json;
use xtask::Wait;
use xtask::daemon::{Run, parse_event, time_flag};
use xtask::oracle::{ServerTraits, ensure_same};
use xtask::records::read_topic;
use xtask::servers::ReplicaSetPlan;
use xtask::workload;

use crate::fixtures::*;

pub fn replay(bytes: &[u8], flags: &[&str]) -> Result<Run> {
    let optail = optail()?;
    fs::write(optail.home().join("dump"), bytes)?;
    optail.replay(&[&["dump"], flags].concat())
}

fn gzipped(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(bytes)?;
    Ok(encoder.finish()?)
}

pub fn entry(increment: u32, mut fields: Document) -> Document {
    fields.insert("ts", Timestamp { time: 1_400_000_000, increment });
    fields
}

pub fn insert(id: u32) -> Document {
    entry(id, doc! { "op": "i", "ns": "shop.items", "o": { "_id": id } })
}

pub fn as_bson(entries: &[Document]) -> Vec<u8> {
    entries.iter().flat_map(|entry| entry.to_vec().unwrap()).collect()
}

pub fn as_lines(entries: &[Document]) -> String {
    entries.iter().map(|entry| format!("{}\n", Bson::from(entry).into_canonical_extjson())).collect()
}

#[test]
fn a_dump_in_any_form_gives_the_events_of_the_live_stream() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    workload::run(&replica_set, seed()?, 1)?;
    let live = optail()?.catch_up(&["--uri", &replica_set.uri(), "--from", "earliest", "--ddl"])?;
    // mongodump writes the entries one after another, as they are stored.
    let oplog = replica_set.collection("local", "oplog.rs").clone_with_type::<RawDocumentBuf>();
    let entries: Vec<_> = oplog.find(doc! {}).wait()?.try_collect().wait()?;
    let dump = Vec::from_iter(entries.iter().map(|entry| entry.as_bytes())).concat();
    let lines = as_lines(&entries.into_iter().map(Document::try_from).collect::<Result<Vec<_>, _>>()?);

    // A dump does not have the documents that a rename brings.
    let (events, live) = (live.events()?, live.output()?);
    let live =
        String::from_iter(live.split_inclusive('\n').filter(|line| !line.contains(r#""snapshot":true"#)));
    assert!(events.len() >= workload::LEAST_EVENTS_A_ROUND, "only {} events", events.len());
    let kinds = Vec::from_iter(BTreeSet::from_iter(operations(&events))).join(" ");
    assert_eq!(
        kinds,
        "create createIndexes delete drop dropDatabase dropIndexes insert modify rename replace update"
    );
    for form in [&gzipped(&dump)?, &dump, lines.as_bytes()] {
        assert!(replay(form, &["--ddl"])?.exits_with(0)?.output()? == live);
    }
    Ok(())
}

#[test]
fn standard_input_and_a_file_saved_on_windows_read_alike() -> Result<()> {
    let lines = as_lines(&[insert(1), insert(2)]);
    let expected = replay(lines.as_bytes(), &[])?.exits_with(0)?;
    assert_eq!(ids(&expected.events()?), [1, 2]);
    let windows = format!("\u{FEFF}\r\n{}", lines.replace('\n', "\r\n\r\n").trim_end());
    assert_eq!(replay(windows.as_bytes(), &[])?.exits_with(0)?.output()?, expected.output()?);

    let (input, mut writer) = std::io::pipe()?;
    writer.write_all(&gzipped(lines.as_bytes())?)?;
    drop(writer);
    let directory = tempfile::tempdir()?;
    let piped = Command::new(env!("CARGO_BIN_EXE_optail"))
        .args(["replay", "-"])
        .current_dir(&directory)
        .stdin(input)
        .output()?;
    assert_eq!(String::from_utf8(piped.stdout)?, expected.output()?);
    assert_eq!(fs::read_dir(&directory)?.count(), 0, "a replay keeps no state");
    Ok(())
}

#[test]
fn real_dumps_of_4_2_give_the_events_of_its_change_stream() -> Result<()> {
    let expected: Vec<_> = include_str!("../fixtures/change-stream-4.2.jsonl")
        .lines()
        .map(parse_event)
        .collect::<Result<_>>()?;
    let dumped = include_bytes!("../fixtures/oplog-4.2.bson.gz");
    ensure_same(
        &replay(dumped, &["--json", "canonical"])?.exits_with(0)?.events()?,
        &expected,
        ServerTraits::default(),
    )?;
    let exported = include_bytes!("../fixtures/oplog-4.2.jsonl");
    assert_eq!(
        replay(exported, &[])?.exits_with(0)?.output()?,
        replay(dumped, &[])?.exits_with(0)?.output()?
    );
    Ok(())
}

#[test]
fn entries_of_older_servers_are_read() -> Result<()> {
    let old = |increment, fields: Document| {
        entry(increment, Document::from_iter(doc! { "h": -7_i64, "v": 2 }.into_iter().chain(fields)))
    };
    let dump = as_bson(&[
        old(1, doc! { "op": "n", "ns": "", "o": { "msg": "initiating set" } }),
        old(
            2,
            doc! { "op": "i", "ns": "shop.system.indexes", "o": { "ns": "shop.items", "key": { "a": 1 } } },
        ),
        old(3, doc! { "op": "i", "ns": "shop.items", "o": { "_id": 1, "a": 1 } }),
        old(
            4,
            doc! { "op": "u", "ns": "shop.items", "o2": { "_id": 1 }, "o": { "$set": { "b.c": 2 }, "$unset": { "a": true } } },
        ),
        old(
            5,
            doc! { "op": "u", "ns": "shop.items", "b": true, "o2": { "_id": 1 }, "o": { "_id": 1, "z": 1 } },
        ),
        old(6, doc! { "op": "d", "ns": "shop.items", "b": true, "o": { "_id": 1 } }),
        old(7, doc! { "op": "c", "ns": "shop.$cmd", "o": { "deleteIndexes": "items", "index": "a_1" } }),
        old(8, doc! { "op": "c", "ns": "shop.$cmd", "o": { "drop": "items" } }),
    ]);
    let events = replay(&dump, &[])?.exits_with(0)?.events()?;
    assert_eq!(operations(&events), ["insert", "update", "replace", "delete", "drop"]);
    assert_eq!(
        events[1]["updateDescription"],
        json!({ "updatedFields": { "b.c": 2 }, "removedFields": ["a"] })
    );
    assert_eq!(events[1].get("wallTime"), None);
    let debezium = replay(&dump, &["--format", "debezium", "--schemas", "none"])?.exits_with(0)?.events()?;
    assert_eq!((debezium.len(), &debezium[0]["source"]["ts_ms"]), (5, &json!(1_400_000_000_000_i64)));
    Ok(())
}

#[test]
fn a_bad_entry_is_an_error_with_its_offset_after_the_events_before_it() -> Result<()> {
    let (good, line) = (as_bson(&[insert(1)]), as_lines(&[insert(1)]));
    let next = as_bson(&[insert(2)]);
    let deep = format!("{}1{}", r#"{"a":"#.repeat(100_000), "}".repeat(100_000));
    for (start, rest, place, problem) in [
        (&good[..], &next[..next.len() - 3], "", "cut off"),
        (&good, &next[..2], "", "cut off"),
        (&good, &[0, 0, 0, 0x7f, 1, 2], "", "2130706432 bytes"),
        (&good, &good, "", "out of order"),
        (&good, &as_bson(&[doc! { "_id": 1 }]), "", "not an oplog entry"),
        (line.as_bytes(), br#"{"op":"i","#, "line 2", "cut off"),
        (line.as_bytes(), br#"{"ts":{"$timestamp":"secret"}}"#, "line 2", "valid Extended JSON"),
        (line.as_bytes(), deep.as_bytes(), "line 2", "recursion limit"),
        (line.as_bytes(), b"{\"op\":\"caf\xe9\"}", "", "UTF-8"),
    ] {
        let run = replay(&[start, rest].concat(), &[])?.exits_with(1)?;
        let run = run.reports("dump-invalid", &[&format!("offset {}", start.len()), place, problem])?;
        assert_eq!(ids(&run.events()?), [1], "{problem}");
    }
    let whole = gzipped(&[good, next].concat())?;
    assert_eq!(
        ids(&replay(&whole[..whole.len() - 12], &[])?
            .fails_with(1, "dump-invalid", &["cut off"])?
            .events()?),
        [1]
    );
    Ok(())
}

#[test]
fn a_transaction_that_began_before_the_dump_is_lost_history() -> Result<()> {
    let earlier = doc! { "ts": Timestamp { time: 1, increment: 1 } };
    let commit = entry(
        2,
        doc! { "op": "c", "ns": "admin.$cmd", "o": { "commitTransaction": 1 }, "prevOpTime": earlier },
    );
    let dump = as_bson(&[insert(1), commit, insert(3)]);
    assert_eq!(ids(&replay(&dump, &[])?.fails_with(3, "history-lost", &["dump", "earlier"])?.events()?), [1]);
    assert_eq!(ids(&replay(&dump, &["--on-history-lost", "skip"])?.exits_with(0)?.events()?), [1, 3]);
    Ok(())
}

#[test]
fn a_replay_takes_a_range_and_publishes_to_kafka_without_a_checkpoint() -> Result<()> {
    let dump = as_bson(&Vec::from_iter((1..6).map(insert)));
    let [from, until] = [2, 4].map(|increment| time_flag(Timestamp { time: 1_400_000_000, increment }));
    replay(&dump, &["--from", &from, "--until", &until, "--kafka", &BROKER.address(), "--name", "replayed"])?
        .exits_with(0)?;
    assert_eq!(record_ids(&read_topic(&BROKER, "replayed.shop.items")?), [2, 3, 4]);
    assert!(BROKER.topics()?.iter().all(|(topic, _)| topic != "replayed-checkpoints"));
    replay(&dump, &["--from", "1:1"])?.exits_with(0)?.reports("dump-starts-late", &[])?;
    replay(&dump, &["--full-document", "lookup"])?.fails_with(
        2,
        "replay-unsupported",
        &["--full-document"],
    )?;
    Ok(())
}

/// Kafka applies the limit to a whole batch of records.
#[test]
fn a_replay_fits_its_batches_to_a_topic_with_a_low_limit() -> Result<()> {
    let padded = |id: u32| {
        entry(id, doc! { "op": "i", "ns": "shop.items", "o": { "_id": id, "text": "x".repeat(5000) } })
    };
    let flags =
        ["--kafka", &BROKER.address(), "--name", "low-limit", "--topic-option", "max.message.bytes=20000"];
    replay(&as_bson(&Vec::from_iter((0..100).map(padded))), &flags)?.exits_with(0)?;
    assert_eq!(distinct(record_ids(&read_topic(&BROKER, "low-limit.shop.items")?)), numbers(0..100));
    Ok(())
}

#[test]
fn a_rule_that_would_change_a_shard_key_stops_the_stream() -> Result<()> {
    let optail = optail()?;
    let delete = entry(1, doc! { "op": "d", "ns": "shop.items", "o": { "email": "secret", "_id": 1 } });
    fs::write(optail.home().join("dump"), as_bson(&[delete]))?;
    fs::write(optail.home().join("rules"), "[[rule]]\ncollection = 'shop'\ndrop = ['email']")?;
    assert_eq!(
        optail.replay(&["dump", "--config", "rules"])?.fails_with(1, "rule-changes-key", &[])?.output()?,
        ""
    );
    Ok(())
}

/// Threads encode a backlog side by side, so those with later events may finish first, or fail first.
#[test]
fn a_backlog_keeps_its_order_and_stops_exactly_at_its_first_fault() -> Result<()> {
    const MARK: &[u8] = b"\x0aspoilt\0";
    let entries = Vec::from_iter((1..=20_000).map(|id| {
        let padding = "x".repeat(if id % 997 == 0 { 300_000 } else { id as usize % 500 });
        entry(
            id,
            doc! { "op": "i", "ns": "shop.items", "o": { "_id": id, "padding": padding, "spoilt": null } },
        )
    }));
    let whole = replay(&as_bson(&entries), &[])?.exits_with(0)?;
    assert_eq!(ids(&whole.events()?), Vec::from_iter(1..=20_000));
    let whole = whole.output()?;

    for first_fault in [0, 1234, 11_111] {
        let mut dump = Vec::from_iter(entries.iter().map(|entry| entry.to_vec().unwrap()));
        for bytes in dump[first_fault..].iter_mut().step_by(300) {
            // No such type exists, which only the encoder is there to see.
            let type_byte = bytes.windows(MARK.len()).rposition(|field| field == MARK).unwrap();
            bytes[type_byte] = 0x42;
        }
        let run = replay(&dump.concat(), &[])?.exits_with(1)?;
        let run =
            run.reports("oplog-entry-invalid", &[&format!("1400000000:{} ", first_fault + 1), "0x42"])?;
        assert!(run.output()?.lines().eq(whole.lines().take(first_fault)), "with a fault at {first_fault}");
    }
    Ok(())
}
