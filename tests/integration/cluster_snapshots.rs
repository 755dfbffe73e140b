//! Snapshots of a sharded collection are complete and exact while its chunks and documents move.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bson::{Bson, Document, bson, doc};
use futures_util::TryStreamExt;
use serde_json::Value;
use xtask::Wait;
use xtask::servers::{Cluster, ClusterPlan, MONGODB_VERSIONS};
use xtask::workload::{Writers, sharded};

use crate::fixtures::*;
use crate::replica::Replica;

/// The words that tell the ways to scan apart in the log.
const BY_KEY: &[&str] = &["shard key"];
const BY_HASHED_KEY: &[&str] = &["shard key", "hashed", "--snapshot-scan"];
const DIRECTLY: &[&str] = &["natural", "shards"];

/// Its documents stay behind as orphans. It goes to `s2`, where no orphan can have the `_id` of one.
fn move_half_a_chunk(cluster: &Cluster, stream: &Stream, from: &str) -> Result<()> {
    let find = |collection, filter| {
        cluster.collection("config", collection).find_one(filter).sort(doc! { "min": 1 }).wait()
    };
    let uuid =
        find("collections", doc! { "_id": stream.namespace() })?.and_then(|it| it.get("uuid").cloned());
    let bounds = || {
        let chunk =
            find("chunks", doc! { "uuid": &uuid, "shard": from })?.context("there is no chunk to move")?;
        anyhow::Ok(bson!([chunk.get("min"), chunk.get("max")]))
    };
    cluster.admin(doc! { "split": stream.namespace(), "bounds": bounds()? })?;
    cluster.admin(doc! { "moveChunk": stream.namespace(), "bounds": bounds()?, "to": "s2" }).map(drop)
}

fn through_moves_and_kills(cluster: &Cluster, key: Document, scan: &str, method: &[&str]) -> Result<()> {
    let stream = Stream::of_accounts(cluster, key, 4000)?.with_snapshot();
    let stream = stream.with(&["--snapshot-scan", scan, "--snapshot-rate", "1500"]);
    move_half_a_chunk(cluster, &stream, "s0")?;
    let stored = |shard: usize| {
        cluster.shards[shard].collection(&stream.name, "items").count_documents(doc! {}).wait()
    };
    assert!(stored(0)? + stored(1)? + stored(2)? > 4000, "there are orphans");

    let replica = Replica::before_the_stream(&stream.items)?;
    let (mut run, mut events) = (stream.optail.start(&[])?, Vec::new());
    let (plain, in_transactions) = sharded::WRITES.split_at(1);
    let writers = Writers::start(&stream.items, plain, seed()?);
    run.wait_for("snapshot-collection-started", method)?;
    for (from, round) in ["s1", "s0", "s1"].into_iter().zip(1..) {
        // They pause for each chunk migration, which they could otherwise hold up for minutes.
        let transactions = Writers::start(&stream.items, in_transactions, seed()? + round);
        run.wait_until("more snapshot events", |run| Ok(snapshot_events_so_far(run)? >= 500))?;
        events.extend(run.kill()?.events()?);
        drop(transactions);
        move_half_a_chunk(cluster, &stream, from)?;
        run = stream.optail.start(&[])?;
    }
    let transactions = Writers::start(&stream.items, in_transactions, seed()?);
    run.wait_for("snapshot-complete", &[])?;
    drop((writers, transactions));
    events.extend(run.kill()?.events()?);
    events.extend(stream.optail.catch_up(&[])?.events()?);
    replica.check(&events, &stream.items).with_context(|| format!("scanned by {method:?}"))
}

#[test]
fn a_snapshot_is_exact() -> Result<()> {
    let cluster = ClusterPlan { orphan_seconds: 3600, ..ClusterPlan::of(3) }.start()?;
    if reads_change_stream() {
        return through_moves_and_kills(&cluster, doc! { "k": "hashed" }, "auto", &["_id"]);
    }
    through_moves_and_kills(&cluster, doc! { "k": 1 }, "auto", BY_KEY)?;
    through_moves_and_kills(&cluster, doc! { "k": "hashed" }, "auto", BY_HASHED_KEY)?;
    through_moves_and_kills(&cluster, doc! { "k": "hashed" }, "natural", DIRECTLY)
}

#[test]
#[ignore = "full tier: it is among the slowest"]
fn every_kind_of_shard_key_gives_each_document_once() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.with_snapshot();
    let odd =
        [Bson::MinKey, Bson::Null, f64::NAN.into(), 1.into(), 1.0.into(), 1.5.into(), "a".into(), "A".into()];
    let odd = [&odd[..], &[bson!({ "x": 1 }), bson!({ "x": 1.0 }), true.into(), Bson::MaxKey]].concat();
    let documents = Vec::from_iter((0..1300).map(|n| match odd.get(n % 13) {
        Some(value) => doc! { "_id": n as i32, "a": { "k": value }, "x": n as i32 % 3 },
        None => doc! { "_id": n as i32 },
    }));
    // The server leaves these behind when their chunk moves.
    let (greatest, others): (Vec<_>, Vec<_>) =
        documents.iter().cloned().partition(|it| it.get("a") == Some(&bson!({ "k": Bson::MaxKey })));
    let simple = doc! { "locale": "simple" };
    let kinds = [
        ("ranged", doc! { "a.k": 1 }, doc! { "a.k": 1 }, doc! { "a.k": "a" }),
        ("longer index", doc! { "a.k": 1 }, doc! { "a.k": 1, "x": -1 }, doc! { "a.k": Bson::Null }),
        (
            "compound",
            doc! { "x": 1, "a.k": "hashed" },
            doc! { "x": 1, "a.k": "hashed" },
            doc! { "x": 1, "a.k": 0_i64 },
        ),
        ("hashed", doc! { "a.k": "hashed" }, doc! { "a.k": "hashed" }, doc! { "a.k": 0_i64 }),
        ("clustered", doc! { "x": 1 }, doc! { "x": 1 }, doc! { "x": 1 }),
        ("clustered by id", doc! { "_id": 1 }, doc! { "x": 1 }, doc! { "_id": 500 }),
        ("by id", doc! { "_id": 1 }, doc! { "x": 1 }, doc! { "_id": 500 }),
    ];
    CLUSTER.admin(doc! { "enableSharding": &stream.name, "primaryShard": "s0" })?;
    for (name, key, index, cut) in &kinds {
        let namespace = format!("{}.{name}", stream.name);
        if name.starts_with("clustered") {
            CLUSTER.command(
                &stream.name,
                doc! { "create": name, "clusteredIndex": { "key": { "_id": 1 }, "unique": true } },
            )?;
        } else if *name == "ranged" {
            CLUSTER.command(
                &stream.name,
                doc! { "create": name, "collation": { "locale": "en", "strength": 1 } },
            )?;
        }
        CLUSTER.load(&CLUSTER.collection(&stream.name, name), others.clone())?;
        let index = doc! { "key": index, "name": "key", "collation": &simple };
        CLUSTER.command(&stream.name, doc! { "createIndexes": name, "indexes": [index] })?;
        CLUSTER.admin(doc! { "shardCollection": &namespace, "key": key, "collation": &simple })?;
        CLUSTER.admin(doc! { "split": &namespace, "middle": cut })?;
        let top = Document::from_iter(key.keys().map(|field| (field.clone(), Bson::MaxKey)));
        CLUSTER.admin(doc! { "moveChunk": &namespace, "bounds": [cut, top], "to": "s1" })?;
        CLUSTER.collection(&stream.name, name).insert_many(&greatest).wait()?;
    }
    CLUSTER.collection(&stream.name, "unsharded").insert_many(&documents).wait()?;
    CLUSTER.shard(&stream.namespace(), doc! { "_id": 1 })?;
    stream.insert_padded(0..20, 1 << 20)?;

    for flags in [&["--snapshot-rate", "4000"][..], &[], &["--snapshot-scan", "natural"]] {
        let events = stream.optail.on_another_host()?.catch_up(flags)?.events()?;
        for (name, count) in
            kinds.iter().map(|kind| (kind.0, 1300)).chain([("unsharded", 1300), ("items", 20)])
        {
            let snapshotted =
                ids(&Vec::from_iter(events.iter().filter(|it| it["ns"]["coll"] == name).cloned()));
            let missing = (0..count).find(|id| !snapshotted.contains(id));
            assert_eq!((missing, snapshotted.len()), (None, count as usize), "{name} with {flags:?}");
        }
    }
    Ok(())
}

#[test]
fn a_document_whose_key_is_moved_behind_the_scan_is_snapshotted_and_a_growing_end_is_not_chased() -> Result<()>
{
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.with_snapshot().with(&["--snapshot-rate", "100"]);
    CLUSTER.shard(&stream.namespace(), doc! { "k": 1 })?;
    stream.items.insert_many((0..300).map(|id| doc! { "_id": id, "k": id })).wait()?;
    let mut run = stream.optail.start(&[])?;
    run.wait_for_events(1)?;
    run.freeze()?;
    assert!(!ids(&run.events()?).contains(&290));
    stream.items.update_one(doc! { "_id": 290, "k": 290 }, doc! { "$set": { "k": -1 } }).wait()?;
    stream.items.replace_one(doc! { "_id": 291, "k": 291 }, doc! { "k": -2 }).wait()?;
    stream.items.insert_many((1000..1300).map(|id| doc! { "_id": id, "k": id })).wait()?;
    run.thaw()?;
    run.wait_for("snapshot-complete", &[])?;
    assert_eq!(distinct(ids(&snapshot_events(&run.stop()?.events()?))), numbers(0..300));
    Ok(())
}

#[test]
fn a_snapshot_starts_again_when_its_collection_is_sharded_or_resharded() -> Result<()> {
    let cluster = ClusterPlan::of(2).start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?.with_snapshot();
    stream.items.insert_many((0..600).map(|id| doc! { "_id": id, "k": id % 7, "j": -id })).wait()?;
    cluster.command(
        &stream.name,
        doc! { "createIndexes": "items", "indexes": [{ "key": { "k": 1 }, "name": "k" }] },
    )?;
    for command in [
        doc! { "shardCollection": stream.namespace(), "key": { "k": 1 } },
        doc! { "reshardCollection": stream.namespace(), "key": { "j": 1 }, "numInitialChunks": 2 },
    ] {
        let mut run = stream.optail.start(&["--snapshot-rate", "100"])?;
        run.wait_for_events(1)?;
        run.stop()?;
        cluster.admin(command)?;
    }
    let events = stream
        .optail
        .catch_up(&[])?
        .reports("snapshot-restarted", &[&stream.namespace(), "sharded"])?
        .events()?;
    let documents: Vec<_> = stream.items.find(doc! {}).wait()?.try_collect().wait()?;
    let keys = documents
        .iter()
        .map(|it| Bson::from(doc! { "j": it.get("j"), "_id": it.get("_id") }).into_relaxed_extjson());
    let published = events.iter().map(|event| &event["documentKey"]).map(Value::to_string);
    assert_eq!(BTreeSet::from_iter(published), BTreeSet::from_iter(keys.map(|key| key.to_string())));
    Ok(())
}

#[test]
fn a_key_that_rises_during_the_plan_or_a_primary_that_moves_loses_no_document() -> Result<()> {
    let cluster = ClusterPlan { version: MONGODB_VERSIONS[2], ..ClusterPlan::of(2) }.start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?.with_snapshot();
    cluster.shard(&stream.namespace(), doc! { "k": 1 })?;
    stream.items.insert_many((0..10).map(|id| doc! { "_id": id, "k": id })).wait()?;
    let pause_plans = |mode: &str| {
        cluster.shards[0].admin(doc! { "configureFailPoint": "hangBeforeListIndexes", "mode": mode })
    };
    let paused = pause_plans("alwaysOn")?.get("count").cloned();
    let mut run = stream.optail.start(&[])?;
    let entered =
        paused.and_then(|count| count.as_i32().map(i64::from).or(count.as_i64())).context("no count")? + 1;
    cluster.shards[0].admin(
        doc! { "waitForFailPoint": "hangBeforeListIndexes", "timesEntered": entered, "maxTimeMS": 60_000 },
    )?;
    stream.items.update_one(doc! { "_id": 3, "k": 3 }, doc! { "$set": { "k": 99 } }).wait()?;
    run.wait_for_events(1)?;
    pause_plans("off")?;
    run.wait_for("snapshot-complete", &[])?;
    assert_eq!(distinct(ids(&snapshot_events(&run.stop()?.events()?))), numbers(0..10));

    let stream = Stream::through(&cluster, &cluster.uri())?.with_snapshot();
    cluster.admin(doc! { "enableSharding": &stream.name, "primaryShard": "s0" })?;
    stream.insert(0..600)?;
    let mut run = stream.optail.start(&["--snapshot-rate", "100"])?;
    run.wait_for_events(1)?;
    run.stop()?;
    cluster.admin(doc! { "movePrimary": &stream.name, "to": "s1" })?;
    let events = stream.optail.catch_up(&[])?.events()?;
    assert_eq!(events[0]["operationType"], "drop", "as the server's own stream has it");
    assert_eq!(distinct(ids(&snapshot_events(&events))), numbers(0..600));
    Ok(())
}

#[test]
fn a_read_goes_to_one_shard_and_takes_no_further_batch() -> Result<()> {
    let cluster = ClusterPlan::of(3).start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?.with_snapshot();
    cluster.shard_by_ranges(
        &stream.namespace(),
        doc! { "_id": 1 },
        &[doc! { "_id": 3000 }, doc! { "_id": 6000 }],
    )?;
    stream.insert(0..3000)?;
    for shard in &cluster.shards {
        shard.command(&stream.name, doc! { "profile": 2 })?;
    }
    assert_eq!(stream.optail.catch_up(&[])?.events()?.len(), 3000);
    let count = |shard: usize, filter| {
        cluster.shards[shard].collection(&stream.name, "system.profile").count_documents(filter).wait()
    };
    let reads_of_the_first_chunk = doc! { "command.min._id": { "$lt": 3000 }, "command.projection": null };
    assert!(count(0, reads_of_the_first_chunk.clone())? >= 3);
    assert_eq!([count(1, reads_of_the_first_chunk.clone())?, count(2, reads_of_the_first_chunk)?], [1, 0]);
    assert_eq!(count(0, doc! { "op": "getmore" })?, 0);
    Ok(())
}

#[test]
#[ignore = "full tier: it is among the slowest"]
fn a_natural_scan_goes_on_after_an_outage_of_the_config_server() -> Result<()> {
    // This is well beyond the wait for a member that is being read.
    const OUTAGE: Duration = Duration::from_secs(25);
    let mut cluster = ClusterPlan::of(1).start()?;
    let stream =
        Stream::through(&cluster, &cluster.uri())?.with_snapshot().with(&["--snapshot-scan", "natural"]);
    cluster.shard(&stream.namespace(), doc! { "_id": "hashed" })?;
    stream.insert(0..1000)?;
    let mut run = stream.optail.spawn(&["--snapshot-rate", "100", "--log-level", "debug"])?;
    run.wait_for_events(1)?;

    cluster.config.members[0].kill();
    let killed = Instant::now();
    run.wait_until("two reads to fail, and the outage to end", |run| {
        Ok(killed.elapsed() > OUTAGE && failed_reads(run, &stream, "")? >= 2)
    })?;
    cluster.config.members[0].revive()?;
    run.wait_for("snapshot-complete", &[])?;
    let run = run.stop()?.never_reported("snapshot-restarted")?;
    assert_eq!(ids(&run.events()?), numbers(0..1000));
    Ok(())
}
