//! `verify` finds what is in the wrong place, and `--repair` mends all that it finds.

use std::time::Duration;

use anyhow::Result;
use rdkafka::producer::{FutureProducer, FutureRecord};
use xtask::Wait;

use super::*;

#[test]
fn verify_names_each_partition_at_fault_and_the_daemon_mends_them() -> Result<()> {
    let stream = mirror()?.with_snapshot();
    let (topic, dropped) = (stream.topic(), REPLICA_SET.collection(&stream.name, "dropped"));
    let dropped_topic = format!("{}.{}", stream.name, dropped.namespace());
    fill(&stream.items, 0..10, 1)?;
    fill(&dropped, 0..1, 1)?;
    stream.optail.catch_up(&[])?;
    let homes =
        BTreeMap::from_iter(read_topic(&BROKER, &topic)?.iter().map(|it| (key_id(&it.key), it.partition)));

    // The stream skips these writes.
    stream.items.update_one(doc! { "_id": 0 }, doc! { "$set": { "v": 2 } }).wait()?;
    stream.items.delete_one(doc! { "_id": 1 }).wait()?;
    dropped.drop().wait()?;
    stream.optail.checkpoint(&["set", "now"])?.exits_with(0)?;
    // Another producer's tombstone misses its partition, a second hits, and a copy lands in the wrong one.
    let (producer, beside): (FutureProducer, _) =
        (BROKER.client_config().create()?, |id| (homes[&id] + 1) % 3);
    for (id, partition, value) in
        [(1, beside(1), None), (2, homes[&2], None), (3, beside(3), Some(r#"{"_id":3,"v":1}"#))]
    {
        let key = format!(r#"{{"_id":{id}}}"#);
        let record =
            FutureRecord { payload: value, ..FutureRecord::to(&topic).key(&key).partition(partition) };
        producer.send(record, Duration::ZERO).wait().map_err(|(error, _)| error)?;
    }

    let _daemon = stream.optail.start(&[])?;
    let found = stream.optail.verify(&[])?.exits_with(1)?.events()?;
    let shown =
        |it: &Value| format!("{} {} {} {}", it["finding"], it["topic"], it["key"]["_id"], it["partition"]);
    let mut found = Vec::from_iter(found.iter().map(|it| shown(it).replace('"', "")));
    found.sort();
    let expected = [
        format!("differing {topic} 0 {}", homes[&0]),
        format!("extra {dropped_topic} 0 {}", homes[&0]),
        format!("extra {topic} 1 {}", homes[&1]),
        format!("extra {topic} 3 {}", beside(3)),
        format!("missing {topic} 2 {}", homes[&2]),
    ];
    assert_eq!(found, expected);

    let repaired = stream.optail.verify(&["--repair"])?.exits_with(0)?.events()?;
    assert_eq!(Vec::from_iter(repaired.iter().map(|line| &line["repair"])), ["requested"; 5]);
    ensure_mirror(&BROKER, &topic, &stream.items)?;
    ensure_mirror(&BROKER, &dropped_topic, &dropped)
}

#[test]
fn a_repair_with_other_settings_than_the_streams_names_that_cause_and_harms_nothing() -> Result<()> {
    let stream = mirror()?.with_snapshot();
    fill(&stream.items, 0..10, 1)?;
    stream.optail.catch_up(&[])?;
    let _daemon = stream.optail.start(&[])?;

    let repair = stream.optail.verify(&["--repair", "--json", "canonical"])?;
    repair.fails_with(1, "verify-mismatch", &["settings"])?;
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)
}
