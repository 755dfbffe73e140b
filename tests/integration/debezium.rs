//! `--format debezium`, beside the real connector.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use anyhow::Result;
use bson::spec::BinarySubtype;
use bson::{Binary, Bson, DateTime, bson, doc};
use serde_json::Value;
use xtask::Wait;
use xtask::connectors::{ConnectorRecord, Debezium};
use xtask::daemon::time_flag;
use xtask::records::read_topic;
use xtask::servers::{ReplicaSet, ReplicaSetPlan};
use xtask::workload::{self, COLLECTIONS, DATABASE};

use crate::fixtures::*;

const LAST: &str = "the last write";

/// Without the version and the processing time, and with the one difference that is meant.
fn comparable(value: &str) -> Result<String> {
    if value.is_empty() {
        return Ok(String::new());
    }
    let parsed: Value = serde_json::from_str(value)?;
    let payload = parsed.get("payload").unwrap_or(&parsed);
    let mut text = parsed
        .to_string()
        .replace(&format!(r#""version":{}"#, payload["source"]["version"]), "")
        .replace(&format!(r#""ts_ms":{},"transaction""#, payload["ts_ms"]), "");
    for name in ["NaN", "Infinity", "-Infinity"] {
        text = text.replace(&format!(r#"{{\"$numberDouble\": \"{name}\"}}"#), name);
    }
    Ok(text)
}

/// Of two paths that read alike Debezium loses one, and optail escapes the dots in the names.
fn has_escaped_path(record: &str) -> bool {
    update_description(record).is_some_and(|range| record[range].contains(r"\\."))
}

fn without_update_description(mut record: String) -> String {
    record.replace_range(update_description(&record).unwrap_or_default(), "");
    record
}

fn update_description(record: &str) -> Option<Range<usize>> {
    Some(record.rfind(r#""updateDescription":{"#)?..record.rfind(r#""source":{"#)?)
}

/// optail's records must be Debezium's, in order within each topic, and their keys byte for byte.
fn ensure_same_records(name: &str, expected: &[ConnectorRecord]) -> Result<()> {
    let topics: BTreeSet<_> = expected.iter().map(|record| record.topic.clone()).collect();
    let mut ours = BTreeMap::new();
    for (topic, _) in BROKER.topics()?.into_iter().filter(|(topic, _)| topic.starts_with(&format!("{name}.")))
    {
        // Debezium has nothing like the snapshot and the sweep that follow a rename.
        let mut changes = read_topic(&BROKER, &topic)?;
        changes.retain(|record| !record.headers["optail.id"].contains("-ffffffff-"));
        ours.extend((!changes.is_empty()).then_some((topic, changes)));
    }
    assert_eq!(BTreeSet::from_iter(ours.keys().cloned()), topics);
    for (topic, ours) in ours {
        let theirs = Vec::from_iter(expected.iter().filter(|it| it.topic == topic));
        for (ours, theirs) in ours.iter().zip(&theirs) {
            assert_eq!(ours.key, theirs.key);
            let (mut ours, mut theirs) = (comparable(&ours.value)?, comparable(&theirs.value)?);
            if has_escaped_path(&ours) {
                [ours, theirs] = [ours, theirs].map(without_update_description);
            }
            let same = ours.chars().zip(theirs.chars()).take_while(|(a, b)| a == b).count();
            let near = |text: &str| String::from_iter(text.chars().skip(same.saturating_sub(100)).take(300));
            assert!(ours == theirs, "in {topic}\n  optail: {}\nDebezium: {}", near(&ours), near(&theirs));
        }
        assert_eq!(ours.len(), theirs.len(), "in {topic}");
    }
    Ok(())
}

fn write_odd_keys(replica_set: &ReplicaSet) -> Result<()> {
    let ids = [
        bson!("é ʰ e\u{301} \u{7f}\u{8}\u{c}\u{a0}\u{ad}\u{2028} € ½ 日本 🦀 </>"),
        bson!({ "a": [1, 2_i64, {}], "b": [] }),
        Bson::from(DateTime::from_millis(1_700_000_000_120)),
        Bson::from(DateTime::from_millis(1_700_000_000_000)),
        Bson::from(DateTime::from_millis(-1)),
        Bson::from(Binary { subtype: BinarySubtype::UserDefined(0xab), bytes: vec![1, 2] }),
        Bson::Decimal128("123.4500".parse()?),
    ];
    let doubles = [1e7, 9_999_999.5, 0.001, 0.000_99, -1.5e300, 5e-324].map(Bson::from);
    let collection = replica_set.collection(DATABASE, "keys, \"odd\" 🦀");
    Ok(collection
        .insert_many(ids.into_iter().chain(doubles).map(|id| doc! { "_id": id }))
        .wait()
        .map(drop)?)
}

#[test]
#[ignore = "full tier: runs Debezium"]
fn records_equal_debeziums_on_every_form_of_write() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    COLLECTIONS.iter().try_for_each(|name| keep_pre_images(&replica_set, DATABASE, name))?;
    // Lookups would differ with their timing, so this run takes exact images. The next test has the defaults.
    let settings = "capture.mode=change_streams_update_full_with_pre_image\ncapture.mode.full.update.type=post_image\n\
                    key.converter.schemas.enable=false\nvalue.converter.schemas.enable=false";
    let mut debezium = Debezium::start(&replica_set, "every-form", settings)?;
    let from = time_flag(replica_set.mark()?);
    workload::run(&replica_set, seed()?, 1)?;
    write_odd_keys(&replica_set)?;
    replica_set.collection(DATABASE, "orders").insert_one(doc! { "_id": LAST }).wait()?;

    let optail = optail()?.with(&[
        "--uri",
        &replica_set.uri(),
        "--from",
        &from,
        "--name",
        "every-form",
        "--format",
        "debezium",
    ]);
    let optail = optail.with(&["--kafka", &BROKER.address(), "--topic-option", "max.message.bytes=5000000"]);
    optail.catch_up(&[
        "--full-document",
        "exact",
        "--before",
        "--on-missing-image",
        "omit",
        "--schemas",
        "none",
        "--on-drop",
        "keep",
    ])?;
    ensure_same_records("every-form", &debezium.records_through(LAST)?)
}

#[test]
#[ignore = "full tier: runs Debezium"]
fn the_defaults_are_debeziums() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let stream = Stream::on(&replica_set)?.with(&["--format", "debezium"]);
    let mut debezium = Debezium::start(&replica_set, &stream.name, "")?;
    stream.insert(0..3)?;
    stream
        .items
        .update_one(doc! { "_id": 0 }, doc! { "$set": { "at": DateTime::from_millis(1500) } })
        .wait()?;
    stream.items.replace_one(doc! { "_id": 1 }, doc! { "n": f64::NAN }).wait()?;
    stream.items.delete_one(doc! { "_id": 2 }).wait()?;
    stream.items.insert_one(doc! { "_id": 3, "note": LAST }).wait()?;
    let expected = debezium.records_through(LAST)?;
    stream.optail.on_another_host()?.catch_up(&["--kafka", &BROKER.address()])?;
    ensure_same_records(&stream.name, &expected)?;

    let printed = stream.optail.on_another_host()?.catch_up(&[])?.output()?;
    let values = expected.iter().map(|record| record.value.as_str()).filter(|value| !value.is_empty());
    assert_eq!(
        printed.lines().map(comparable).collect::<Result<Vec<_>>>()?,
        values.map(comparable).collect::<Result<Vec<_>>>()?
    );
    for line in printed.lines() {
        let after = serde_json::from_str::<Value>(line)?["payload"]["after"].take();
        assert!(after.as_str().is_none_or(|after| serde_json::from_str::<Value>(after).is_ok()), "{after}");
    }
    Ok(())
}

#[test]
#[ignore = "full tier: runs Debezium"]
fn a_cut_over_from_debeziums_stored_offset_loses_nothing() -> Result<()> {
    let replica_set = ReplicaSetPlan::of(1).start()?;
    let stream = Stream::on(&replica_set)?.to(&BROKER).with(&["--format", "debezium"]);
    let mut debezium = Debezium::start(&replica_set, &stream.name, "")?;
    let (written, (before, offset)) = under_writes(&stream, || {
        debezium.records_through(r#""payload":{"id":"200"}"#)?;
        debezium.kill()
    })?;
    stream.insert(written..written + 5)?;
    stream.optail.catch_up(&["--from", offset.trim()])?;

    let id = |key: &str| {
        serde_json::from_str::<Value>(key).unwrap()["payload"]["id"].as_str().unwrap().parse().unwrap()
    };
    let before: Vec<i64> = before.iter().map(|record| id(&record.key)).collect();
    let after: Vec<i64> =
        read_topic(&BROKER, &stream.topic())?.iter().map(|record| id(&record.key)).collect();
    assert!(after[0] > 0, "it must start at the offset, not before it");
    assert_eq!(distinct([before, after].concat()), numbers(0..written + 5));
    Ok(())
}
