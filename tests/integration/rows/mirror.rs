//! Sweeps and `verify`, with rows and with Avro.

use std::collections::BTreeMap;

use bson::oid::ObjectId;
use bson::{DateTime, bson};

use super::*;

/// The last value of each key in each partition, unless that is a tombstone.
fn live_records(topic: &str) -> Result<usize> {
    let records = read_binary_topic(&BROKER, topic)?.into_iter();
    Ok(BTreeMap::from_iter(records.map(|it| ((it.partition, it.key), it.value))).values().flatten().count())
}

fn stays_equal_to_its_collection(stream: Stream) -> Result<()> {
    let stream =
        stream.with_snapshot().with(&["--partitions", "2", "--topic-option", "cleanup.policy=compact"]);
    let ids = [
        bson!(1),
        bson!("1"),
        bson!("a \"b\"\u{8}"),
        bson!(ObjectId::new()),
        bson!({ "a": 1.5 }),
        bson!(2),
        bson!(3),
    ];
    let document = |id: &Bson| {
        doc! {
            "_id": id, "sum": decimal("-1.50"), "at": DateTime::from_millis(1), "in": { "at": DateTime::from_millis(-1) },
            "odd name": [decimal("2.0"), null], "n": 1, "zip": "01.10", "nanos": 1_i64,
        }
    };
    insert(&stream, ids.iter().map(document))?;
    stream.optail.catch_up(&[])?;
    // MongoDB holds this for the same `_id`.
    stream
        .items
        .replace_one(
            doc! { "_id": 3 },
            doc! { "_id": 3.0, "n": "text", "new": true, "nanos": 1.700_000_000_123_456_8e18 },
        )
        .wait()?;
    stream.optail.catch_up(&[])?;
    assert_eq!(live_records(&stream.topic())?, ids.len());

    // The stream skips these writes.
    stream.items.update_one(doc! { "_id": 1 }, doc! { "$set": { "sum": decimal("-1.51") } }).wait()?;
    stream.items.update_one(doc! { "_id": 2 }, doc! { "$set": { "odd name": 1 } }).wait()?;
    stream.items.update_one(doc! { "_id": &ids[3] }, doc! { "$set": { "zip": "1.1" } }).wait()?;
    stream.items.update_one(doc! { "_id": &ids[4] }, doc! { "$set": { "unseen": 1 } }).wait()?;
    stream.items.delete_one(doc! { "_id": "1" }).wait()?;
    stream.optail.checkpoint(&["set", "now"])?.exits_with(0)?;
    let daemon = stream.optail.start(&[])?;
    let found = stream.optail.verify(&["--repair"])?.exits_with(0)?.events()?;
    let mut findings = Vec::from_iter(found.iter().filter_map(|it| it["finding"].as_str()));
    findings.sort_unstable();
    assert_eq!(findings, ["differing", "differing", "differing", "differing", "extra"], "{found:?}");
    assert_eq!(live_records(&stream.topic())?, ids.len() - 1);
    daemon.stop()?;

    BROKER.grow_topic(&stream.topic(), 5)?;
    stream.optail.catch_up(&[])?;
    assert_eq!(live_records(&stream.topic())?, ids.len() - 1);
    stream.items.drop().wait()?;
    insert(&stream, ids[..2].iter().map(document))?;
    stream.optail.catch_up(&[])?.never_reported("sweep-keys-skipped")?;
    assert_eq!(live_records(&stream.topic())?, 2);
    let _daemon = stream.optail.start(&[])?;
    stream.optail.verify(&[])?.exits_with(0).map(drop)
}

#[test]
fn a_topic_of_plain_rows_stays_equal_to_its_collection() -> Result<()> {
    stays_equal_to_its_collection(rows()?.to(&BROKER))
}

#[test]
fn a_topic_of_rows_with_connects_wrapper_stays_equal_to_its_collection() -> Result<()> {
    stays_equal_to_its_collection(rows()?.to(&BROKER).with(&["--schemas", "both"]))
}

#[test]
fn a_topic_of_rows_in_avro_stays_equal_to_its_collection() -> Result<()> {
    stays_equal_to_its_collection(rows()?.in_avro())
}

#[test]
fn a_topic_of_debeziums_records_in_avro_stays_equal_to_its_collection() -> Result<()> {
    stays_equal_to_its_collection(Stream::new()?.with(&["--format", "debezium"]).in_avro())
}

/// `verify` keeps such a document until it has read the topic, and must hash it exactly once.
#[test]
fn a_redacted_document_with_a_field_that_has_no_column_yet_is_compared_as_it_would_be_published() -> Result<()>
{
    let stream = rows()?.to(&BROKER).with_snapshot();
    let stream = stream
        .with_settings("hash-key = 'k'\n[[rule]]\ncollection = 'DB'\nhash = ['pin']\nkeep = ['in.kept']")?;
    // `in` seems to want a column for ever, as only what is within it is kept.
    insert(&stream, [doc! { "_id": 1, "pin": 1, "in": 1 }])?;
    let mut daemon = stream.optail.start(&[])?;
    daemon.wait_for("snapshot-complete", &[])?;
    stream.optail.verify(&[])?.exits_with(0)?.reports("verify-passed", &["matching: 1"]).map(drop)
}
