//! A snapshot's state in the checkpoint is limited in size, and queued checkpoints count towards the memory limit.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bson::doc;
use serde_json::{Value, json};
use xtask::Wait;
use xtask::records::read_topic;

use crate::fixtures::*;

const MAX_CHECKPOINT_BYTES: usize = 520 << 10;

/// A long `_id`. Such ids sort in the order of their numbers.
fn long_id(number: usize, bytes: usize) -> String {
    format!("{number:05}{}", "x".repeat(bytes))
}

fn snapshot_keys_in_kafka(stream: &Stream, collection: &str) -> Result<usize> {
    let events = topic_events(&stream.topic().replace("items", collection))?;
    Ok(BTreeSet::from_iter(
        snapshot_events(&events)
            .iter()
            .map(|snapshot_event| snapshot_event["documentKey"]["_id"].to_string()),
    )
    .len())
}

fn assert_every_checkpoint_is_bounded(stream: &Stream) -> Result<()> {
    let records = read_topic(&BROKER, &stream.checkpoint_topic())?;
    let largest = records.iter().map(|record| record.value.len()).max().context("there is no checkpoint")?;
    assert!(largest <= MAX_CHECKPOINT_BYTES, "one has {largest} bytes");
    Ok(())
}

#[test]
#[ignore = "full tier: it is among the slowest"]
fn a_snapshot_completes_after_the_indexed_fields_of_four_sharded_collections_were_all_updated() -> Result<()>
{
    // Their ids add up to as much as those of 17,000 numbered documents.
    const DOCUMENTS: usize = 1100;
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.with_snapshot().to(&BROKER);
    CLUSTER.admin(doc! { "enableSharding": &stream.name, "primaryShard": "s0" })?;
    let collections = ["a", "b", "c", "d"].map(|name| CLUSTER.collection(&stream.name, name));
    for collection in &collections {
        CLUSTER.load(
            collection,
            (0..DOCUMENTS).map(|n| doc! { "_id": long_id(n, 200), "k": n as i32, "v": 0 }),
        )?;
        let index = doc! { "key": { "k": 1, "v": 1 }, "name": "key" };
        CLUSTER.command(&stream.name, doc! { "createIndexes": collection.name(), "indexes": [index] })?;
        CLUSTER.shard(&collection.namespace().to_string(), doc! { "k": 1 })?;
    }
    let mut run = stream.optail.spawn(&["--snapshot-rate", "10"])?;
    run.wait_until("four plans", |_| {
        let checkpoints = read_topic(&BROKER, &stream.checkpoint_topic())?;
        Ok(checkpoints.iter().any(|checkpoint| checkpoint.value.matches("strays").count() == 4))
    })?;
    run.stop()?;
    for collection in &collections {
        collection.update_many(doc! {}, doc! { "$inc": { "v": 1 } }).wait()?;
    }

    // The next restart is from a checkpoint that had no room for all of the updated documents.
    let (mut run, updated) = (stream.optail.start(&["--snapshot-rate", "1"])?, CLUSTER.mark()?);
    run.wait_until("the updates", |_| stream.optail.has_passed(updated))?;
    run.stop()?;
    stream.optail.catch_up(&[])?.reports("snapshot-complete", &[])?;
    for collection in &collections {
        assert_eq!(snapshot_keys_in_kafka(&stream, collection.name())?, DOCUMENTS);
    }
    assert_every_checkpoint_is_bounded(&stream)
}

#[test]
fn ranges_of_huge_ids_are_snapshotted_to_kafka() -> Result<()> {
    let stream = Stream::new()?.with_snapshot().to(&BROKER).with(&["--snapshot-scan", "ranges"]);
    let names = ["a", "b", "c"];
    for name in names {
        REPLICA_SET.load(
            &REPLICA_SET.collection(&stream.name, name),
            (0..4).map(|n| doc! { "_id": long_id(n, 250_000) }),
        )?;
    }
    stream.optail.catch_up(&["--snapshot-rate", "10"])?.reports("snapshot-complete", &[])?;
    for name in names {
        assert_eq!(snapshot_keys_in_kafka(&stream, name)?, 4);
    }
    assert_every_checkpoint_is_bounded(&stream)
}

#[test]
fn a_checkpoint_that_was_stored_with_no_bound_resumes_where_it_stood() -> Result<()> {
    let stream = Stream::new()?;
    let ids = Vec::from_iter((0..4).map(|n| doc! { "_id": long_id(n, 400_000) }));
    REPLICA_SET.load(&stream.items, ids.clone())?;
    let (now, replica_set) =
        (REPLICA_SET.mark()?, REPLICA_SET.admin(doc! { "hello": 1 })?.get_str("setName")?.to_owned());
    let (second, greatest) = (BASE64.encode(ids[1].to_vec()?), BASE64.encode(ids[3].to_vec()?));
    let ranges = json!([
        { "from": second, "fromIsCopied": true, "to": greatest },
        { "from": greatest, "fromIsCopied": false, "to": null },
    ]);
    let collection = json!({
        "number": 2, "name": stream.namespace(), "copied": 2, "expected": 4, "fellBack": false,
        "scan": { "ranges": { "ranges": ranges, "exact": true } },
    });
    let position = json!({ "kind": "time", "ts": { "t": now.time, "i": now.increment } });
    let checkpoint = json!({
        "version": 1, "movedAt": 0, "sets": { replica_set: { "replicaSetId": null, "position": position } },
        "snapshots": { "coverage": "notWanted", "jobs": [], "copies": [collection], "numbered": 2 },
    });
    let store = sled::Config::new()
        .path(stream.optail.home().join("optail-state/sled"))
        .flush_every_ms(None)
        .open()?;
    store.insert(format!("checkpoint/{}", stream.name), checkpoint.to_string().into_bytes())?;
    store.flush()?;
    drop(store);

    let events = stream.optail.catch_up(&[])?.reports("snapshot-complete", &[])?.events()?;
    let number = |event: &Value| Some(event["documentKey"]["_id"].as_str()?[..5].to_owned());
    assert_eq!(Vec::from_iter(events.iter().filter_map(number)), ["00002", "00003"]);
    Ok(())
}

#[test]
fn large_checkpoints_do_not_pile_up_while_the_output_is_blocked() -> Result<()> {
    const INSERTS: i64 = 300;
    let stream = Stream::new()?.with_snapshot().with(&["--snapshot-scan", "ranges", "--snapshot-rate", "1"]);
    stream.insert(0..1000)?;
    stream.items.insert_one(doc! { "_id": long_id(0, 1 << 20) }).wait()?;
    let (run, mut output) = spawn_blocked(&stream.optail, &[])?;
    read_events(&mut output, 1)?;
    let peak = || run.process.peak_rss().context("optail has ended");
    let before = peak()?;

    // The first fills the pipe. Each of the others is a batch with a checkpoint, unless the reader is held back.
    stream.insert_padded(1000..1001, 1 << 20)?;
    (1001..1001 + INSERTS).try_for_each(|id| stream.insert(id..id + 1))?;
    while ids(&read_events(&mut output, 1)?)[0] != 1000 + INSERTS {}
    let growth = (peak()? - before) >> 20;
    assert!(growth < 100, "it grew by {growth} MiB");
    Ok(())
}
