//! Shards that come and go, of which a change stream has no event.

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::daemon::time_flag;
use xtask::records::read_topic;
use xtask::servers::{ClusterPlan, MONGODB_VERSIONS, ReplicaSet, default_mongodb};
use xtask::workload::Transaction;

use super::*;
use crate::mirror::ensure_mirror;

fn only_the_databases_that_a_shard_brings_get_a_snapshot(version: &'static str) -> Result<()> {
    let mut cluster = ClusterPlan { version, ..ClusterPlan::of(1) }.start()?;
    cluster.collection("old", "items").insert_one(doc! { "_id": 0 }).wait()?;
    let stream = Stream::through(&cluster, &cluster.uri())?;
    let optail = stream.optail.with(&["--include", "old,brought1,brought2"]);
    let bring = |id: i32| {
        move |shard: &ReplicaSet| {
            shard.collection(&format!("brought{id}"), "items").insert_one(doc! { "_id": id }).wait()?;
            anyhow::Ok(())
        }
    };
    let read = |events: Vec<Value>| ids(&snapshot_events(&events));

    // The first shard joins for an account that has only `read`.
    let deny_config_database = |mode: &str| {
        let data = doc! { "failCommands": ["find"], "namespace": "config.changelog", "errorCode": 13 };
        doc! { "configureFailPoint": "failCommand", "mode": mode, "data": data }
    };
    cluster.admin(deny_config_database("alwaysOn"))?;
    let mut run = optail.start(&CHANGE_STREAM)?;
    cluster.add_shard_with(bring(1))?;
    run.wait_for("snapshot-complete", &[])?;
    assert_eq!(read(run.stop()?.events()?), [1], "{version}");

    let denials = cluster.admin(deny_config_database("off"))?.get_i32("count")?;
    assert!(denials > 0, "{version}");

    // This one joins while the stream is stopped, which then changes its source if the version allows.
    cluster.add_shard_with(bring(2))?;
    cluster.admin(doc! { "movePrimary": "brought2", "to": "s0" })?;
    assert_eq!(distinct(read(optail.catch_up(&[])?.events()?)), [2], "{version}");
    assert_eq!(optail.catch_up(&CHANGE_STREAM)?.output()?, "", "{version}");
    Ok(())
}

#[test]
fn the_databases_that_a_shard_brings_get_a_snapshot() -> Result<()> {
    only_the_databases_that_a_shard_brings_get_a_snapshot(default_mongodb())
}

#[test]
#[ignore = "full tier: other versions"]
fn the_databases_that_a_shard_brings_get_a_snapshot_on_other_versions() -> Result<()> {
    // MongoDB 8.3 refuses a new shard that has data.
    MONGODB_VERSIONS[..3].iter().copied().try_for_each(only_the_databases_that_a_shard_brings_get_a_snapshot)
}

#[test]
fn what_a_shard_did_before_it_joined_does_not_stay_in_the_topic() -> Result<()> {
    let mut cluster = ClusterPlan::of(1).start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?.to(&BROKER);
    let stream = stream.with(&["--value", "document", "--full-document", "lookup"]);
    stream.insert(0..3)?;
    stream.optail.catch_up(&CHANGE_STREAM)?;
    let before = time_flag(cluster.mark()?);
    cluster.add_shard_with(|shard| {
        let foreign = [doc! { "_id": 1_i64, "v": "foreign" }, doc! { "_id": 7_i64, "v": "foreign" }];
        shard.collection(&stream.name, "items").insert_many(foreign).wait()?;
        shard.command(&stream.name, doc! { "dropDatabase": 1 }).map(drop)
    })?;
    stream.optail.catch_up(&CHANGE_STREAM)?;
    let records = read_topic(&BROKER, &stream.topic())?;
    assert!(records.iter().any(|record| record.value.contains("foreign")), "the server shows them");
    ensure_mirror(&BROKER, &stream.topic(), &stream.items)?;

    for source in [CHANGE_STREAM, OPLOG] {
        stream.optail.checkpoint(&["set", &before])?.exits_with(0)?;
        stream.optail.catch_up(&source)?;
        ensure_mirror(&BROKER, &stream.topic(), &stream.items)?;
    }
    Ok(())
}

#[test]
fn a_running_stream_passes_the_removal_of_a_shard_and_a_stopped_one_names_it() -> Result<()> {
    let cluster = ClusterPlan::of(2).start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?.with(&CHANGE_STREAM);
    cluster.admin(doc! { "enableSharding": &stream.name, "primaryShard": "s0" })?;
    let stopped = stream.optail.on_another_host()?;
    stopped.catch_up(&[])?;
    stream.insert(0..1)?;
    let mut run = stream.optail.start(&[])?;
    run.wait_for_events(1)?;

    // An insert in a transaction needs a look ahead, for which no second stream can be opened once the shard is gone.
    cluster.admin(doc! { "removeShard": "s1" })?;
    let mut transaction = Transaction::start(&cluster.client)?;
    transaction.insert(&stream.items, [doc! { "_id": 1 }])?;
    transaction.commit()?;
    cluster.remove_shard("s1")?;
    run.wait_for("shard-removed", &[r#""s1""#])?;
    stream.insert(2..3)?;
    assert_eq!(ids(&run.wait_for_events(3)?), [0, 1, 2]);

    stopped.spawn(&[])?.fails_with(3, "history-lost", &[r#"["s1"] have left"#, "shard-removed"])?;
    let checked = stopped.check(&[])?.exits_with(3)?.output()?;
    assert!(
        checked.contains("have left the cluster") && !checked.contains("replSetResizeOplog"),
        "{checked}"
    );
    assert_eq!(ids(&stopped.catch_up(&["--on-history-lost", "skip"])?.events()?), [2]);
    Ok(())
}
