//! A sharded cluster gives the events of its `mongos`'s change stream, whatever moves meanwhile.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use bson::{Document, doc};
use serde_json::Value;
use xtask::Wait;
use xtask::daemon::{Optail, Run};
use xtask::oracle::{
    END_DATABASE, ServerTraits, change_stream, ensure_same, ensure_same_per_document, ensure_same_per_key,
};
use xtask::records::read_topic;
use xtask::servers::{Cluster, ClusterPlan, MONGODB_VERSIONS, ReplicaSet};
use xtask::workload::{Transaction, Writers, sharded};

use crate::fixtures::*;

/// A daemon that is killed now and then, and all that it has published.
struct RestartedDaemon {
    optail: Optail,
    run: Run,
    events: Vec<Value>,
}

impl RestartedDaemon {
    fn kill_after_more_events(mut self) -> Result<Self> {
        let so_far = self.run.events()?.len();
        self.run.wait_for_events(so_far + 100)?;
        self.events.extend(self.run.kill()?.events()?);
        self.run = self.optail.start(&[])?;
        Ok(self)
    }
}

/// The `_id`s that the server has changed under a value of the shard key `k` that their document had left.
fn changed_under_a_former_key(events: &[Value]) -> BTreeSet<String> {
    let (mut former, mut found) = (BTreeSet::new(), BTreeSet::new());
    for event in events.iter().filter(|event| !event["documentKey"]["k"].is_null()) {
        let key = |k: &Value| (event["documentKey"]["_id"].to_string(), k.to_string());
        let (own, new_k) =
            (key(&event["documentKey"]["k"]), &event["updateDescription"]["updatedFields"]["k"]);
        if former.remove(&own) && event["operationType"] != "insert" {
            found.insert(own.0.clone());
        }
        if event["operationType"] == "delete" || !new_k.is_null() {
            former.insert(own);
            former.remove(&key(new_k));
        }
    }
    found
}

fn through_moves_and_kills(cluster: &mut Cluster) -> Result<()> {
    let stream = Stream::of_accounts(cluster, doc! { "k": 1 }, 300)?.with(&["--json", "canonical"]);
    let (namespace, from) = (stream.namespace(), cluster.mark()?);
    let jobs = [&sharded::WRITES[..], &[sharded::move_a_chunk]].concat();
    // Made later, it could get the shard that is being drained as its primary, and keep that from leaving.
    cluster.admin(doc! { "enableSharding": END_DATABASE, "primaryShard": "s1" })?;
    cluster.admin(doc! { "balancerStart": 1 })?;
    let mut daemon =
        RestartedDaemon { run: stream.optail.start(&[])?, optail: stream.optail.clone(), events: Vec::new() };

    let (writers, mover) = (
        Writers::start(&stream.items, &jobs[..3], seed()?),
        Writers::start(&stream.items, &jobs[3..], seed()?),
    );
    daemon = daemon.kill_after_more_events()?;
    cluster.add_shard()?;
    daemon.run.wait_for("shard-added", &[r#""s2""#])?;
    daemon = daemon.kill_after_more_events()?.kill_after_more_events()?;
    drop(mover);
    let chunks = [
        ("s0", bson::Bson::MinKey, 300.into()),
        ("s1", 300.into(), 600.into()),
        ("s2", 600.into(), bson::Bson::MaxKey),
    ];
    let chunks = chunks.map(
        |(shard, min, max)| doc! { "recipientShardId": shard, "min": { "j": min }, "max": { "j": max } },
    );
    // MongoDB 5.0.3 fails to reshard while documents move between shards.
    if cluster.series()? >= (6, 0) {
        cluster.admin(doc! { "reshardCollection": &namespace, "key": { "j": 1 }, "_presetReshardedChunks": chunks.to_vec() })?;
    }
    daemon = daemon.kill_after_more_events()?;
    cluster.drain_shard("s0", "s2")?;
    daemon = daemon.kill_after_more_events()?;

    // The server's own stream cannot be read across the removal.
    drop(writers);
    let mut expected = change_stream(cluster, from, doc! {})?;
    cluster.remove_shard("s0")?;
    daemon.run.wait_for("shard-removed", &[r#""s0""#])?;
    let from = cluster.mark()?;
    let writers = Writers::start(&stream.items, &jobs, seed()? + 1);
    daemon = daemon.kill_after_more_events()?;
    drop(writers);
    expected.extend(change_stream(cluster, from, doc! {})?);

    daemon.events.extend(daemon.run.stop()?.events()?);
    daemon.events.extend(stream.optail.catch_up(&[])?.events()?);
    let server = ServerTraits::of(cluster, false)?;
    // MongoDB 5.0.3 can duplicate a document that a transaction writes while its chunk migrates. Each copy must still get
    // its changes, but their `_id` has no one history to be in order.
    if cluster.series()? < (6, 0) {
        ensure_same_per_key(&daemon.events, &expected, server, false)?;
        let duplicated = changed_under_a_former_key(&expected);
        assert!(duplicated.len() <= 10, "{duplicated:?}");
        for events in [&mut daemon.events, &mut expected] {
            events.retain(|event| !duplicated.contains(&event["documentKey"]["_id"].to_string()));
        }
    }
    let comparison = ensure_same_per_document(&daemon.events, &expected, server, false)?;
    assert!(comparison.moved > 10 && comparison.pulled_forward > 0, "{comparison:?}");
    let shards = BTreeSet::from_iter(
        daemon.events.iter().filter_map(|event| event["_id"].as_str()?.split('-').nth(1)),
    );
    assert_eq!(shards.len(), if reads_change_stream() { 1 } else { 3 });
    cluster.admin(doc! { "balancerStop": 1 }).map(drop)
}

/// On the shards `s1` and `s2`.
fn through_every_command(cluster: &Cluster) -> Result<()> {
    let stream = Stream::through(cluster, &cluster.uri())?.with(&["--json", "canonical"]);
    let (from, name) = (cluster.mark()?, stream.name.as_str());
    let (namespace, loose) = (stream.namespace(), cluster.collection(name, "loose"));
    let mut serial = 0;
    let mut then_write = |database: &str, command: Document| {
        cluster.command(database, command.clone()).with_context(|| command.to_string())?;
        serial += 1;
        let documents =
            [-1, 1].map(|side| doc! { "_id": side * serial, "a": { "k": side * serial }, "x": serial });
        stream.items.insert_many(&documents).wait()?;
        anyhow::Ok(loose.insert_many(documents).wait().map(drop)?)
    };
    cluster.admin(doc! { "enableSharding": name, "primaryShard": "s1" })?;
    then_write(
        name,
        doc! { "createIndexes": "items", "indexes": [{ "key": { "a.k": 1, "x": 1 }, "name": "key" }] },
    )?;
    then_write("admin", doc! { "shardCollection": &namespace, "key": { "a.k": 1 } })?;
    then_write("admin", doc! { "split": &namespace, "middle": { "a.k": 0 } })?;
    then_write(
        "admin",
        doc! { "moveChunk": &namespace, "find": { "a.k": 0 }, "to": "s2", "_waitForDelete": true },
    )?;
    then_write("admin", doc! { "refineCollectionShardKey": &namespace, "key": { "a.k": 1, "x": 1 } })?;
    then_write(
        name,
        doc! { "update": "items", "updates": [{ "q": {}, "u": { "$inc": { "n": 1 } }, "multi": true }] },
    )?;
    then_write(name, doc! { "collMod": "items", "validationLevel": "moderate" })?;
    then_write("admin", doc! { "movePrimary": name, "to": "s2" })?;
    if cluster.series()? >= (8, 0) {
        then_write("admin", doc! { "transitionFromDedicatedConfigServer": 1 })?;
        then_write("admin", doc! { "moveChunk": &namespace, "find": { "a.k": -1, "x": 0 }, "to": "config" })?;
        then_write("admin", doc! { "moveCollection": format!("{name}.loose"), "toShard": "s1" })?;
    }
    then_write("admin", doc! { "reshardCollection": &namespace, "key": { "x": 1 }, "numInitialChunks": 1 })?;
    then_write("admin", doc! { "renameCollection": &namespace, "to": format!("{name}.renamed") })?;
    then_write(name, doc! { "drop": "renamed" })?;
    cluster.command(name, doc! { "dropDatabase": 1 })?;

    let has_ddl_events = cluster.series()? >= (6, 0);
    for ddl in [false, true].into_iter().filter(|&ddl| has_ddl_events || !ddl) {
        let published =
            stream.optail.on_another_host()?.catch_up(if ddl { &["--ddl"] } else { &[] })?.events()?;
        assert!(
            published.is_sorted_by(|a, b| a["_id"].as_str() < b["_id"].as_str()),
            "ids must rise strictly"
        );
        assert_eq!(operations(&published).contains(&"shardCollection"), ddl);
        let expected = change_stream(
            cluster,
            from,
            if ddl {
                doc! { "showExpandedEvents": true }
            } else {
                doc! {}
            },
        )?;
        let [published, expected] = [published, expected].map(|mut events| {
            // At equal times, shards may come in another order.
            events.sort_by_cached_key(|it| {
                let time = |part: &str| it["clusterTime"]["$timestamp"][part].as_u64();
                (
                    time("t"),
                    time("i"),
                    ["operationType", "documentKey", "wallTime"].map(|field| it[field].to_string()),
                )
            });
            events
        });
        ensure_same(&published, &expected, ServerTraits::of(cluster, ddl)?)
            .with_context(|| format!("with ddl={ddl}"))?;
    }
    Ok(())
}

#[test]
fn the_events_are_those_of_mongos() -> Result<()> {
    let mut cluster = ClusterPlan::of(2).start()?;
    through_moves_and_kills(&mut cluster)?;
    through_every_command(&cluster)
}

#[test]
fn a_cluster_older_than_6_0_is_read_only_through_its_change_stream() -> Result<()> {
    let cluster = ClusterPlan { version: MONGODB_VERSIONS[0], ..ClusterPlan::of(2) }.start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?;
    stream.optail.spawn(&["--source", "oplog"])?.fails_with(1, "mongodb-unsupported", &["6.0"])?;
    cluster.shard_by_ranges(&stream.namespace(), doc! { "_id": 1 }, &[doc! { "_id": 0 }])?;
    stream.insert(0..2)?;
    cluster.move_chunk(&stream.namespace(), doc! { "_id": 0 }, "s0")?;
    let run = stream.optail.on_another_host()?.catch_up(&[])?.reports("source-chosen", &["6.0"])?;
    assert_eq!(ids(&run.events()?), [0, 1]);

    // A migration gives no event where a shard is read by itself either.
    let of_shard = |shard: &ReplicaSet| {
        let flags = ["--uri", &shard.uri(), "--source", "change-stream"];
        stream.optail.on_another_host()?.catch_up(&flags)?.events()
    };
    let mut events = [of_shard(&cluster.shards[0])?, of_shard(&cluster.shards[1])?].concat();
    events.retain(|event| event["documentKey"].is_object());
    assert_eq!(ids(&events), [0, 1]);
    Ok(())
}

#[test]
#[ignore = "full tier: it is among the slowest"]
fn exact_images_are_those_of_the_change_stream_also_for_moved_documents() -> Result<()> {
    let stream = Stream::of_accounts(&CLUSTER, doc! { "k": 1 }, 100)?;
    CLUSTER.command(
        &stream.name,
        doc! { "collMod": "items", "changeStreamPreAndPostImages": { "enabled": true } },
    )?;
    let from = CLUSTER.mark()?;
    let optail = stream.optail.with(&["--json", "canonical", "--before", "--full-document", "exact"]);
    let mut run = optail.start(&[])?;
    let writers = Writers::start(&stream.items, &sharded::WRITES, seed()?);
    run.wait_for_events(600)?;
    drop(writers);
    let published = [run.stop()?.events()?, optail.catch_up(&[])?.events()?].concat();

    let images = doc! { "fullDocument": "whenAvailable", "fullDocumentBeforeChange": "whenAvailable" };
    let mut expected = change_stream(&CLUSTER, from, images)?;
    expected.retain(|event| event["ns"]["db"] == stream.name);
    let comparison =
        ensure_same_per_document(&published, &expected, ServerTraits::of(&CLUSTER, false)?, true)?;
    assert!(comparison.pulled_forward > 0, "{comparison:?}");

    let middle =
        published.iter().rposition(|event| event["operationType"] == "delete" && event["lsid"].is_object());
    let (earlier, later) = published.split_at(middle.context("nothing moved")? + 1);
    let resumed = optail
        .on_another_host()?
        .catch_up(&["--from", earlier[earlier.len() - 1]["_id"].as_str().context("no id")?])?;
    assert_eq!(resumed.events()?, later, "--from goes on after an id, also within a move");
    Ok(())
}

#[test]
fn equal_ids_on_two_shards_are_told_apart_by_their_document_keys() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.with_snapshot().to(&BROKER);
    CLUSTER.shard_by_ranges(&stream.namespace(), doc! { "a.k": 1 }, &[doc! { "a.k": 0 }])?;
    stream.items.insert_many([-1, 1].map(|k| doc! { "_id": 7, "a": { "k": k } })).wait()?;
    let optail = stream.optail.clone().with(&["--key", "document-key", "--full-document", "lookup"]);
    optail.catch_up(&[])?;
    for k in [-1, 1] {
        stream.items.update_one(doc! { "_id": 7, "a.k": k }, doc! { "$set": { "seen": k } }).wait()?;
    }
    optail.catch_up(&[])?;

    let records = read_topic(&BROKER, &stream.topic())?;
    for k in [-1, 1] {
        let own = records.iter().filter(|record| record.key == format!(r#"{{"a.k":{k},"_id":7}}"#));
        let [snapshot_event, update] = &own.map(|record| record.event()).collect::<Result<Vec<_>>>()?[..]
        else {
            panic!("not two")
        };
        assert_eq!(
            (&snapshot_event["snapshot"], &snapshot_event["documentKey"]),
            (&true.into(), &update["documentKey"])
        );
        assert_eq!(update["fullDocument"]["seen"], k);
    }
    assert_eq!(
        BTreeSet::from_iter(records.iter().filter_map(|it| Some(it.event().ok()?["_id"].to_string()))).len(),
        4
    );
    optail
        .spawn(&["--format", "debezium"])?
        .fails_with(2, "settings-conflict", &["--key document-key"])
        .map(drop)
}

#[test]
fn debeziums_format_looks_up_a_document_where_its_chunk_has_gone() -> Result<()> {
    let stream =
        Stream::through(&CLUSTER, &CLUSTER.uri())?.with(&["--format", "debezium", "--schemas", "none"]);
    CLUSTER.shard_by_ranges(&stream.namespace(), doc! { "k": 1 }, &[doc! { "k": 0 }])?;
    let mut aborted = Transaction::start(&CLUSTER.client)?;
    aborted.insert(&stream.items, [doc! { "k": -5 }, doc! { "k": 5 }])?;
    aborted.abort()?;
    stream.items.insert_one(doc! { "_id": 1, "k": -1 }).wait()?;
    let set = |v: i32| stream.items.update_one(doc! { "k": -1 }, doc! { "$set": { "v": v } }).wait();
    set(1)?;
    CLUSTER.move_chunk(&stream.namespace(), doc! { "k": -1 }, "s1")?;
    set(2)?;

    let events = stream.optail.catch_up(&[])?.events()?;
    let seen = Vec::from_iter(events.iter().map(|event| (event["op"].as_str(), event["after"].as_str())));
    let latest = (Some("u"), Some(r#"{"_id": 1,"k": -1,"v": 2}"#));
    assert_eq!(seen, [(Some("c"), Some(r#"{"_id": 1,"k": -1}"#)), latest, latest]);
    Ok(())
}
