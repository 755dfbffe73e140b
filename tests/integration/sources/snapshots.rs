//! Snapshots through `mongos` alone, which shows neither an open transaction nor a new shard.

use anyhow::Result;
use bson::doc;
use xtask::Wait;
use xtask::servers::{ClusterPlan, MONGODB_VERSIONS, ReplicaSet, default_mongodb};

use super::*;
use crate::replica::Replica;

/// Adds to `n` of the documents that match, in one transaction.
fn increment(stream: &Stream, filter: bson::Document) -> Result<()> {
    let mut session = stream.items.client().start_session().wait()?;
    session.start_transaction().wait()?;
    stream.items.update_many(filter, doc! { "$inc": { "n": 1 } }).session(&mut session).wait()?;
    Ok(session.commit_transaction().wait()?)
}

#[test]
fn a_document_is_not_shown_as_a_transaction_leaves_it_whose_events_come_later() -> Result<()> {
    let cluster = ClusterPlan::of(2).start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?.with_snapshot().with(&CHANGE_STREAM);
    cluster.shard_by_ranges(&stream.namespace(), doc! { "_id": 1 }, &[doc! { "_id": 5 }])?;
    stream.insert(0..10)?;
    let replica = Replica::before_the_stream(&stream.items)?;
    let hold_commits = |mode: &str| {
        let failpoint = doc! { "configureFailPoint": "hangBeforeCommitingTxn", "mode": mode };
        cluster.shards.iter().try_for_each(|shard| shard.admin(failpoint.clone()).map(drop))
    };
    hold_commits("alwaysOn")?;
    let mut run = std::thread::scope(|scope| {
        let committing = scope.spawn(|| increment(&stream, doc! { "_id": { "$in": [2, 7] } }));
        let held = || {
            let entered =
                doc! { "waitForFailPoint": "hangBeforeCommitingTxn", "timesEntered": 1, "maxTimeMS": 60_000 };
            cluster.shards.iter().try_for_each(|shard| shard.admin(entered.clone()).map(drop))?;
            let mut run = stream.optail.start(&[])?;
            run.wait_for("snapshot-slows-stream", &[]).map(|_| run)
        };
        let run = held();
        hold_commits("off")?;
        committing.join().expect("the transaction does not panic").and(run)
    })?;
    run.wait_for("snapshot-complete", &[])?;
    replica.check(&run.wait_for_events(12)?, &stream.items)
}

#[test]
fn a_document_that_transactions_change_without_pause_does_not_hold_the_snapshot_up() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?.with_snapshot().with(&CHANGE_STREAM);
    stream.insert(0..10)?;
    let write = || increment(&stream, doc! { "_id": 3 });
    let events = while_repeating(write, || stream.optail.catch_up(&[])?.events())?;
    assert_eq!(distinct(ids(&snapshot_events(&events))), numbers(0..10));
    Ok(())
}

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

    let mut run = optail.start(&CHANGE_STREAM)?;
    cluster.add_shard_with(bring(1))?;
    run.wait_for("snapshot-complete", &[])?;
    assert_eq!(read(run.stop()?.events()?), [1], "{version}");

    // This one joins while the stream is stopped, which then changes its source if the version allows.
    cluster.add_shard_with(bring(2))?;
    assert_eq!(read(optail.catch_up(&[])?.events()?), [2], "{version}");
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
