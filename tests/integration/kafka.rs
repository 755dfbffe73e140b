//! Records, topics, and what happens when Kafka rejects one.

use anyhow::Result;
use bson::spec::BinarySubtype;
use bson::{Binary, doc};
use rand::rngs::StdRng;
use rand::{RngCore, SeedableRng};
use serde_json::json;
use xtask::Wait;
use xtask::records::{read_topic, wait_for_records};

use crate::fixtures::*;

/// The partitioner of Kafka's Java client.
fn java_partition(key: &[u8], partitions: u32) -> i32 {
    const M: u32 = 0x5bd1_e995;
    let (words, rest) = key.as_chunks::<4>();
    let mut hash = words.iter().fold(0x9747_b28c ^ key.len() as u32, |hash, word| {
        let word = u32::from_le_bytes(*word).wrapping_mul(M);
        hash.wrapping_mul(M) ^ (word ^ word >> 24).wrapping_mul(M)
    });
    if !rest.is_empty() {
        hash = (hash ^ rest.iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte))).wrapping_mul(M);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(M);
    (((hash ^ hash >> 15) & 0x7fff_ffff) % partitions) as i32
}

#[test]
fn records_carry_the_event_its_key_and_headers_in_the_partition_that_java_would_choose() -> Result<()> {
    let stream = Stream::new()?;
    stream.insert(0..120)?;
    stream.items.delete_one(doc! { "_id": 5 }).wait()?;
    let lines = stream.optail.on_another_host()?.catch_up(&[])?.output()?;
    let stream = stream.to(&BROKER);
    stream.optail.catch_up(&["--partitions", "7", "--topic-option", "retention.ms=86400000"])?;

    let mut records = read_topic(&BROKER, &stream.topic())?;
    records.sort_by_key(|record| record.headers["optail.id"].clone());
    assert_eq!(Vec::from_iter(records.iter().map(|record| &record.value)), Vec::from_iter(lines.lines()));
    for record in &records {
        let event = record.event()?;
        assert_eq!(record.key, event["documentKey"].to_string());
        assert_eq!(record.partition, java_partition(record.key.as_bytes(), 7));
        let namespace = stream.namespace();
        let headers = json!({ "optail.id": event["_id"], "optail.op": event["operationType"], "optail.ns": namespace,
            "optail.stream": stream.name });
        assert_eq!(json!(record.headers), headers);
    }
    assert_eq!(BROKER.topic_option(&stream.topic(), "retention.ms")?.as_deref(), Some("86400000"));
    let checkpoints = stream.checkpoint_topic();
    assert_eq!(BROKER.topic_option(&checkpoints, "cleanup.policy")?.as_deref(), Some("compact"));
    Ok(())
}

#[test]
fn a_lost_state_directory_opens_no_gap() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    stream.insert(0..3)?;
    stream.optail.catch_up(&[])?;
    stream.insert(3..6)?;
    stream.optail.on_another_host()?.catch_up(&["--from", "now"])?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), numbers(0..6));
    Ok(())
}

#[test]
fn runs_to_stdout_in_the_same_state_directory_open_no_gap() -> Result<()> {
    let stream = Stream::new()?;
    let to_kafka = ["--kafka", &BROKER.address()];
    stream.optail.catch_up(&to_kafka)?;
    stream.optail.checkpoint(&["reset"])?.exits_with(0)?;
    stream.insert(0..2)?;
    stream.optail.catch_up(&[])?;
    stream.optail.catch_up(&to_kafka)?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), [0, 1]);
    Ok(())
}

#[test]
fn any_collection_name_gets_a_topic_of_its_own() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let long = "long".repeat(58);
    let names = [
        "a.b",
        "a_b",
        "a b",
        "a-b",
        "заказы",
        "товары",
        "new\nline",
        &format!("{long}1"),
        &format!("{long}2"),
    ];
    for name in names {
        REPLICA_SET.collection(&stream.name, name).insert_one(doc! { "name": name }).wait()?;
    }
    stream.optail.catch_up(&["--topic", "{name}.some-longer-prefix.{db}.{coll}"])?;

    let mut found = Vec::new();
    for (topic, _) in BROKER.topics()? {
        if topic.starts_with(&format!("{}.", stream.name)) {
            let [record] = &read_topic(&BROKER, &topic)?[..] else { panic!("{topic} must hold one record") };
            let name = record.event()?["fullDocument"]["name"].as_str().unwrap().to_owned();
            assert_eq!(record.headers["optail.ns"], format!("{}.{name}", stream.name));
            found.push(name);
        }
    }
    assert!(
        found.len() == names.len() && names.iter().all(|name| found.iter().any(|it| it == name)),
        "{found:?}"
    );
    Ok(())
}

#[test]
fn renames_and_drops_reach_every_partition_in_order() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    let (name, other) = (&stream.name, REPLICA_SET.collection(&stream.name, "other"));
    stream.insert(0..1)?;
    other.insert_one(doc! { "_id": 0 }).wait()?;
    let (from, to) = (stream.namespace(), other.namespace().to_string());
    REPLICA_SET.admin(doc! { "renameCollection": &from, "to": to, "dropTarget": true })?;
    stream.insert(0..1)?;
    REPLICA_SET
        .command(name, doc! { "createIndexes": "items", "indexes": [{ "key": { "a": 1 }, "name": "a" }] })?;
    REPLICA_SET.command(name, doc! { "dropDatabase": 1 })?;
    stream.optail.catch_up(&["--partitions", "2"])?;

    let operations_by_partition = |topic: &str| {
        let mut partitions = [Vec::new(), Vec::new()];
        for record in read_topic(&BROKER, topic)? {
            partitions[usize::try_from(record.partition)?].push(record.headers["optail.op"].clone());
        }
        partitions.sort_by_key(Vec::len);
        anyhow::Ok(partitions.map(|operations| operations.join(" ")))
    };
    assert_eq!(operations_by_partition(&stream.topic())?, ["rename drop", "insert rename insert drop"]);
    assert_eq!(
        operations_by_partition(&format!("{name}.{name}.other"))?,
        ["rename drop", "insert rename drop"]
    );
    assert_eq!(operations_by_partition(&format!("{name}.{name}"))?, ["dropDatabase", "dropDatabase"]);
    let key = json!({ "ns": from }).to_string();
    assert_eq!(read_topic(&BROKER, &stream.topic())?.iter().filter(|record| record.key == key).count(), 4);
    Ok(())
}

#[test]
fn with_creation_off_a_missing_topic_stops_the_stream() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    stream.optail.catch_up(&[])?;
    stream.insert(0..2)?;
    let optail = stream.optail.clone().with(&["--create-topics", "false"]);

    optail.spawn(&[])?.fails_with(1, "topic-missing", &[&stream.topic(), "--create-topics"])?;
    BROKER.create_topic(&stream.topic(), 1)?;
    optail.catch_up(&[])?;
    assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), [0, 1]);
    Ok(())
}

/// Its topic has Kafka's default limit.
fn stream_with_large_document(delivery: &str, bytes: usize) -> Result<Stream> {
    let flags = ["--delivery", delivery, "--topic-option", "max.message.bytes=1048588"];
    with_large_document(Stream::new()?.to(&BROKER).with(&flags), bytes)
}

/// Documents 0 and 2 are small, and 1 is incompressible.
pub fn with_large_document(stream: Stream, bytes: usize) -> Result<Stream> {
    let mut noise = vec![0; bytes];
    StdRng::seed_from_u64(1).fill_bytes(&mut noise);
    stream.insert(0..1)?;
    stream
        .items
        .insert_one(doc! { "_id": 1, "noise": Binary { subtype: BinarySubtype::Generic, bytes: noise } })
        .wait()?;
    stream.insert(2..3)?;
    Ok(stream)
}

#[test]
fn a_replication_factor_that_the_brokers_cannot_meet_stops_the_stream() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER);
    stream.insert(0..1)?;
    let refused = stream.optail.spawn(&["--replication-factor", "2"])?;
    refused.fails_with(1, "topic-settings-rejected", &["--replication-factor"])?;
    stream.optail.catch_up(&["--replication-factor", "1"])?;
    assert_eq!(read_topic(&BROKER, &stream.topic())?.len(), 1);
    Ok(())
}

#[test]
fn a_record_too_large_stops_the_stream_until_the_limit_is_raised() -> Result<()> {
    for (delivery, megabytes) in
        [("at-least-once", 6.0), ("exactly-once", 6.0), ("at-least-once", 0.15), ("exactly-once", 0.15)]
    {
        let mut stream = stream_with_large_document(delivery, (megabytes * 1e6) as usize)?;
        if megabytes < 1.0 {
            stream = stream.with(&["--topic-option", "max.message.bytes=100000"]);
        }
        let size = if megabytes < 1.0 { ", 200" } else { ", 8000" };
        let namespace = format!("{:?}", stream.namespace());
        for _ in 0..2 {
            stream.optail.spawn(&[])?.fails_with(
                1,
                "record-too-large",
                &["insert", r#"{"_id":1}"#, &namespace, size, "max.message.bytes", &stream.topic()],
            )?;
            assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), [0]);
        }
        BROKER.set_topic_option(&stream.topic(), "max.message.bytes", "10000000")?;
        stream.optail.catch_up(&[])?;
        assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), [0, 1, 2]);
    }
    Ok(())
}

#[test]
fn a_dead_letter_stands_in_for_a_rejected_record() -> Result<()> {
    for delivery in ["at-least-once", "exactly-once"] {
        let stream = stream_with_large_document(delivery, 6_000_000)?;
        let dead_letters = format!("{}-dead", stream.name);
        stream
            .optail
            .catch_up(&["--dead-letter-topic", &dead_letters])?
            .reports("stopped", &["dead letters: 1"])?;

        assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), [0, 2]);
        let [record] = &read_topic(&BROKER, &dead_letters)?[..] else { panic!("expected one dead letter") };
        let letter = record.event()?;
        assert_eq!(letter["namespace"], stream.namespace());
        assert_eq!((&letter["key"], &letter["position"]), (&json!(r#"{"_id":1}"#), &json!(record.key)));
        assert!(letter["size"].as_u64() > Some(8_000_000) && letter["reason"].is_string(), "{letter}");
        assert!(record.value.len() < 1000);
    }
    Ok(())
}

#[test]
fn the_limit_of_a_topic_is_met_to_the_byte() -> Result<()> {
    const LIMIT: u64 = 20_000;
    for delivery in ["at-least-once", "exactly-once"] {
        let stream = Stream::new()?.to(&BROKER).with(&["--delivery", delivery]);
        // Ids of equal length, so that each record is one byte larger than the last.
        let documents = (100..900).map(|id| doc! { "_id": id, "padding": "x".repeat(19_000 + id as usize) });
        stream.items.insert_many(documents).wait()?;
        stream.insert_padded(900..999, 1000)?;
        let (dead_letters, limit) = (format!("{}-dead", stream.name), format!("max.message.bytes={LIMIT}"));
        stream.optail.catch_up(&["--topic-option", &limit, "--dead-letter-topic", &dead_letters])?;

        let letters = topic_events(&dead_letters)?;
        let noted: Vec<_> = letters.iter().map(|letter| key_id(letter["key"].as_str().unwrap())).collect();
        let delivered = record_ids(&read_topic(&BROKER, &stream.topic())?);
        assert_eq!(distinct([&delivered[..], &noted].concat()), numbers(100..999));
        assert_eq!(delivered.len() + noted.len(), 899, "nothing is repeated");
        assert_eq!(letters.iter().filter_map(|letter| letter["size"].as_u64()).min(), Some(LIMIT + 1));
    }
    Ok(())
}

#[test]
fn with_compression_the_broker_decides_what_is_too_large() -> Result<()> {
    for delivery in ["at-least-once", "exactly-once"] {
        let stream = stream_with_large_document(delivery, 6_000_000)?;
        stream.insert_padded(3..4, 6_000_000)?;
        let dead_letters = format!("{}-dead", stream.name);
        stream.optail.catch_up(&[
            "--kafka-option",
            "compression.type=zstd",
            "--dead-letter-topic",
            &dead_letters,
        ])?;

        assert_eq!(record_ids(&read_topic(&BROKER, &stream.topic())?), [0, 2, 3]);
        assert_eq!(read_topic(&BROKER, &dead_letters)?.len(), 1);
    }
    Ok(())
}

#[test]
fn a_limit_lowered_under_a_running_daemon_is_met_in_the_same_way() -> Result<()> {
    for delivery in ["at-least-once", "exactly-once"] {
        let stream = Stream::new()?.to(&BROKER).with(&["--delivery", delivery]).with(&UNCOMPRESSED);
        let run = stream.optail.start(&[])?;
        stream.insert(0..1)?;
        wait_for_records(&BROKER, &stream.topic(), 1)?;
        BROKER.set_topic_option(&stream.topic(), "max.message.bytes", "10000")?;
        stream.insert_padded(1..2, 20_000)?;
        stream.insert(2..3)?;

        run.fails_with(1, "record-too-large", &["insert", r#"{"_id":1}"#, "max.message.bytes"])?;
        BROKER.set_topic_option(&stream.topic(), "max.message.bytes", "100000")?;
        stream.optail.catch_up(&[])?;
        assert_eq!(distinct(record_ids(&read_topic(&BROKER, &stream.topic())?)), [0, 1, 2]);
    }
    Ok(())
}
