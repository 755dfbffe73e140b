//! What a sweep publishes, what it spares, and how it shows.

use std::time::Duration;

use anyhow::Result;
use bson::doc;
use rdkafka::producer::{FutureProducer, FutureRecord};
use serde_json::json;
use xtask::records::{read_topic, wait_for_records};
use xtask::servers::{BrokerPlan, ClusterPlan, default_mongodb};
use xtask::{Wait, wait_until};

use super::*;
use crate::http::Http;
use crate::kafka_security::{PASSWORD, SECURE_BROKER, sasl_stream};

#[test]
fn a_drop_gives_the_deletes_of_each_format_unless_its_record_is_enough_or_they_are_kept() -> Result<()> {
    let stream = Stream::new()?.to(&BROKER).with(&["--partitions", "1"]);
    let compacted_events = [&CHANGE_EVENTS[..], &COMPACTED].concat();
    let cases: [(&[&str], &[&str]); 6] = [
        (&DOCUMENTS, &["tombstone"]),
        (&DEBEZIUM, &["d", "tombstone"]),
        (&compacted_events, &["drop", "delete", "tombstone"]),
        (&[&COMPACTED[..], &["--full-document", "lookup"]].concat(), &["drop", "delete"]),
        (&[], &["drop"]),
        (&[&DEBEZIUM[..], &["--on-drop", "keep"]].concat(), &[]),
    ];
    fill(&stream.items, [7], 0)?;
    stream.items.drop().wait()?;
    let name = |number: usize| format!("{}f{number}", stream.name);
    let runs = cases.iter().enumerate().map(|(number, (flags, _))| {
        stream.optail.on_another_host()?.with(flags).spawn(&["--name", &name(number), "--until", "now"])
    });
    for (number, run) in runs.collect::<Result<Vec<_>>>()?.into_iter().enumerate() {
        run.exits_with(0)?;
        let records = read_topic(&BROKER, &format!("{}.{}", name(number), stream.namespace()))?;
        let kind = |record: &Record| match record.event() {
            Ok(it) => it["operationType"].as_str().or(it["payload"]["op"].as_str()).map(str::to_owned),
            Err(_) => Some("tombstone".to_owned()),
        };
        assert_eq!(
            Vec::from_iter(records[1..].iter().filter_map(kind)),
            cases[number].1,
            "{:?}",
            cases[number].0
        );
        assert!(records.iter().all(|record| record.headers["optail.stream"] == name(number)));
        assert!(records.iter().all(|it| it.key == records[0].key || it.headers["optail.op"] == "drop"));
    }
    Ok(())
}

#[test]
fn the_keys_that_survive_a_rename_over_their_collection_are_never_deleted() -> Result<()> {
    let stream = mirror()?.with(&["--exclude", "*.green"]);
    let green = REPLICA_SET.collection(&stream.name, "green");
    fill(&stream.items, 0..20, 1)?;
    fill(&green, 10..30, 2)?;
    REPLICA_SET.admin(doc! { "renameCollection": green.namespace().to_string(), "to": stream.namespace(), "dropTarget": true })?;
    stream.optail.catch_up(&[])?;
    let mut records = read_topic(&BROKER, &stream.topic())?;
    records.retain(|record| record.value.is_empty());
    assert_eq!(distinct(record_ids(&records)), numbers(0..10));
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)
}

#[test]
fn a_slow_sweep_shows_in_the_status_holds_up_no_change_and_spares_keys_that_come_back() -> Result<()> {
    let stream = mirror()?.with(&["--delivery", "exactly-once"]);
    fill(&stream.items, 0..200, 1)?;
    stream.items.drop().wait()?;
    let http = Http::new()?;
    let mut run = stream.optail.start(&["--snapshot-rate", "1", &http.flag()])?;
    // The topic has been read once the first tombstone is there.
    wait_for_records(&BROKER, &stream.topic(), 201)?;
    fill(&stream.items, (0..200).step_by(2), 2)?;
    fill(&REPLICA_SET.collection(&stream.name, "others"), 0..1, 1)?;
    wait_for_records(&BROKER, &format!("{0}.{0}.others", stream.name), 1)?;
    run.wait_until("the sweep in the status", |_| {
        let status = status(&stream.optail)?;
        let has_swept = status["daemon"]["totals"]["sweptKeys"].as_u64() > Some(0);
        Ok(has_swept && status["sweep"]["namespaces"] == json!([stream.namespace()]))
    })?;
    run.wait_until("the sweep in the metrics", |_| {
        Ok(http.metric("optail_sweep_active")? == 1 && http.metric("optail_swept_keys_total")? > 0)
    })?;
    run.never_reported("sweep-complete")?.kill()?;

    stream.optail.catch_up(&[])?.reports("sweep-complete", &[])?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)?;
    assert!(shown_checkpoint(&stream.optail)?.get("sweep").is_none());
    let mut records = read_topic(&BROKER, &stream.topic())?;
    records.retain(|record| record.value.is_empty());
    assert_eq!(distinct(record_ids(&records)).len(), records.len(), "a key was deleted twice");
    Ok(())
}

#[test]
fn a_key_that_comes_back_after_its_topic_was_read_is_not_deleted() -> Result<()> {
    let stream = mirror()?;
    fill(&stream.items, 0..60, 1)?;
    stream.items.drop().wait()?;
    let mut run = stream.optail.start(&["--snapshot-rate", "10"])?;
    wait_for_records(&BROKER, &stream.topic(), 61)?;
    fill(&stream.items, 0..50, 2)?;
    run.wait_for("sweep-complete", &[])?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)
}

#[test]
fn the_brokers_cleaner_leaves_exactly_the_collection() -> Result<()> {
    let broker =
        BrokerPlan { properties: "log.cleaner.backoff.ms=200\n".to_owned(), ..BrokerPlan::default() }
            .start()?;
    let mut stream =
        Stream::new()?.to(&broker).with(&DOCUMENTS).with(&COMPACTED).with(&["--partitions", "2"]);
    for option in [
        "segment.ms=100",
        "max.compaction.lag.ms=100",
        "delete.retention.ms=100",
        "min.cleanable.dirty.ratio=0",
    ] {
        stream = stream.with(&["--topic-option", option]);
    }
    fill(&stream.items, 0..100, 1)?;
    stream.optail.catch_up(&[])?;
    broker.grow_topic(&stream.topic(), 5)?;
    stream.optail.catch_up(&[])?.reports("topic-partitions-added", &[])?;
    stream.items.drop().wait()?;
    fill(&stream.items, 40..100, 2)?;
    stream.optail.catch_up(&[])?;
    // The cleaner leaves a partition's last segment alone, and only a write ends that.
    let (producer, topic): (FutureProducer, _) = (broker.client_config().create()?, stream.topic());
    wait_until("the cleaner to leave one record for each document", || {
        for partition in 0..5 {
            let tombstone = FutureRecord::<_, ()>::to(&topic).partition(partition).key("other");
            producer.send(tombstone, Duration::ZERO).wait().map_err(|(error, _)| error)?;
        }
        Ok(read_topic(&broker, &topic)?.iter().filter(|record| record.key != "other").count() == 60)
    })?;
    ensure_mirror(&broker, &stream.topic(), &stream.items)
}

#[test]
fn a_sweep_that_may_not_read_its_topic_is_foretold_by_check_and_waits_for_the_acl() -> Result<()> {
    let stream = sasl_stream("PLAIN", "limited")?.with(&["--kafka-password", PASSWORD]).with(&DOCUMENTS);
    let allow = |topics: &str, operations: &[&str]| {
        let rule =
            format!("--add --allow-principal User:limited --resource-pattern-type prefixed --topic {topics}");
        SECURE_BROKER.acls(rule.split(' ').chain(operations.iter().flat_map(|it| ["--operation", it])))
    };
    allow(&stream.name, &["Create", "Describe", "DescribeConfigs", "Write"])?;
    allow(&stream.checkpoint_topic(), &["Read"])?;
    fill(&stream.items, 1..5, 1)?;
    stream.optail.catch_up(&["--from", "snapshot"])?;
    let has_warning = || -> Result<bool> {
        let report = stream.optail.check(&[])?.exits_with(0)?.output()?;
        Ok(report.lines().any(|line| line.starts_with("warning") && line.ends_with("kafka-unauthorized")))
    };
    assert!(has_warning()?);

    stream.items.drop().wait()?;
    fill(&stream.items, 4..5, 2)?;
    stream.optail.spawn(&[])?.fails_with(1, "kafka-unauthorized", &[&stream.topic(), "Read"])?;
    allow(&stream.topic(), &["Read"])?;
    assert!(!has_warning()?);
    stream.optail.catch_up(&[])?;
    ensure_mirror(&SECURE_BROKER, &stream.topic(), &stream.items)
}

#[test]
fn a_document_keyed_by_its_shard_key_is_live_only_under_its_latest_key() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?
        .to(&BROKER)
        .with(&DOCUMENTS)
        .with(&["--key", "document-key"]);
    let keys = || -> Result<Vec<String>> {
        stream.optail.catch_up(&[])?;
        Ok(live_records(&BROKER, &stream.topic())?.into_iter().map(|record| record.key).collect())
    };
    CLUSTER.admin(doc! { "enableSharding": &stream.name, "primaryShard": "s0" })?;
    fill(&stream.items, [1], 5)?;
    assert_eq!(keys()?, [r#"{"_id":1}"#]);
    CLUSTER.command(
        &stream.name,
        doc! { "createIndexes": "items", "indexes": [{ "key": { "v": 1 }, "name": "v" }] },
    )?;
    CLUSTER.shard(&stream.namespace(), doc! { "v": 1 })?;
    assert_eq!(keys()?, [r#"{"v":5,"_id":1}"#]);
    stream.items.update_one(doc! { "v": 5, "_id": 1 }, doc! { "$set": { "v": 6, "w": 7 } }).wait()?;
    assert_eq!(keys()?, [r#"{"v":6,"_id":1}"#]);
    CLUSTER
        .admin(doc! { "reshardCollection": stream.namespace(), "key": { "w": 1 }, "numInitialChunks": 1 })?;
    assert_eq!(keys()?, [r#"{"w":7,"_id":1}"#]);
    Ok(())
}

fn a_new_shards_own_documents_are_published(version: &'static str) -> Result<()> {
    let mut cluster = ClusterPlan { version, ..ClusterPlan::of(1) }.start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?.to(&BROKER).with(&DOCUMENTS);
    let mut run = stream.optail.start(&[])?;
    cluster.add_shard_with(|shard| fill(&shard.collection(&stream.name, "items"), 0..20, 1))?;
    run.wait_for("sweep-complete", &[])?;
    assert_eq!(live_ids(&stream.topic())?, numbers(0..20), "{version}");
    Ok(())
}

#[test]
fn the_databases_that_a_shard_brings_get_a_snapshot() -> Result<()> {
    a_new_shards_own_documents_are_published(default_mongodb())
}

#[test]
#[ignore = "full tier: other versions"]
fn the_databases_that_a_shard_brings_get_a_snapshot_on_6_0() -> Result<()> {
    a_new_shards_own_documents_are_published(xtask::servers::MONGODB_VERSIONS[1])
}
