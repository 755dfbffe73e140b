//! The shards rename their parts of a collection one by one, and the snapshot under the new name must wait for them
//! all.

use anyhow::{Context, Result};
use bson::doc;
use xtask::pool::Pool;
use xtask::servers::{Cluster, ClusterPlan, MONGODB_VERSIONS};
use xtask::{Wait, wait_until};

use crate::fixtures::*;

const HOST_UNREACHABLE: i32 = 6;

/// The database's primary shard, which is the one that lists its collections, is kept from renaming for a while.
fn rename_slowly(cluster: &Cluster, stream: &Stream, meanwhile: impl FnOnce() -> Result<()>) -> Result<()> {
    let hold = |mode: &str| {
        let refusal = doc! {
            "failCommands": ["_shardsvrRenameCollectionParticipant"],
            "failInternalCommands": true,
            "errorCode": HOST_UNREACHABLE,
        };
        cluster.shards[0].admin(doc! { "configureFailPoint": "failCommand", "mode": mode, "data": refusal })
    };
    hold("alwaysOn")?;
    std::thread::scope(|scope| {
        let renaming = scope.spawn(|| rename(cluster, stream, "items", "renamed"));
        let on_the_other = cluster.shards[1].client.database(&stream.name);
        let outcome = wait_until("one shard to rename", || {
            Ok(on_the_other.list_collection_names().wait()? == ["renamed"])
        });
        let outcome = outcome.and_then(|()| meanwhile());
        hold("off")?;
        outcome.and(renaming.join().ok().context("the rename panicked")?)
    })
}

fn rename(cluster: &Cluster, Stream { name, .. }: &Stream, from: &str, to: &str) -> Result<()> {
    cluster
        .admin(doc! { "renameCollection": format!("{name}.{from}"), "to": format!("{name}.{to}") })
        .map(drop)
}

fn snapshot_is_complete_on(version: &'static str) -> Result<()> {
    let cluster = ClusterPlan { version, ..ClusterPlan::of(2) }.start()?;
    let stream = Stream::through(&cluster, &cluster.uri())?.with_snapshot();
    cluster.shard_by_ranges(&stream.namespace(), doc! { "_id": 1 }, &[doc! { "_id": 5 }])?;
    stream.insert(0..10)?;
    let mut lone = stream.optail.start(&[])?;
    let mut pool =
        Pool::new(&stream.optail.clone().with(&["--kafka", &BROKER.address()]), &cluster.uri(), "shards");
    let member = pool.add(&[])?;
    lone.wait_for("snapshot-complete", &[])?;
    pool.run(member)?.wait_for("snapshot-complete", &[])?;

    rename_slowly(&cluster, &stream, || pool.run(member)?.wait_for("collection-changed", &["rename"]))?;
    let renamed = stream.topic().replace("items", "renamed");
    pool.wait_for("the snapshot", |_| {
        Ok((distinct(ids(&snapshot_events(&topic_events(&renamed)?))) == numbers(0..10)).then_some(()))
    })?;
    lone.wait_until("the snapshot", |run| Ok(snapshot_events_so_far(run)? == 20))?;

    // `$out` ends with such a rename too, from a collection that is never published.
    cluster.collection(&stream.name, "renamed").aggregate([doc! { "$out": "report" }]).wait()?;
    let report = stream.topic().replace("items", "report");
    pool.wait_for("the snapshot of the output", |_| {
        Ok((distinct(ids(&snapshot_events(&topic_events(&report)?))) == numbers(0..10)).then_some(()))
    })?;
    lone.wait_until("the snapshot of the output", |run| Ok(snapshot_events_so_far(run)? == 30))?;
    assert_eq!(lone.stop()?.output()?.matches("tmp.agg_out").count(), 1, "only the rename names it");

    // The old name is there again by the time that the first of these is read.
    rename(&cluster, &stream, "renamed", "away")?;
    rename(&cluster, &stream, "away", "renamed")?;
    assert_eq!(distinct(ids(&snapshot_events(&stream.optail.catch_up(&[])?.events()?))), numbers(0..10));
    Ok(())
}

#[test]
#[ignore = "full tier: another version of MongoDB"]
fn snapshot_is_complete_on_6_0() -> Result<()> {
    snapshot_is_complete_on(MONGODB_VERSIONS[1])
}

#[test]
fn snapshot_is_complete_on_8_3() -> Result<()> {
    snapshot_is_complete_on(MONGODB_VERSIONS[4])
}
