//! A lookup reads the collection that the update was made in.

use anyhow::Result;
use serde_json::json;
use xtask::Wait;
use xtask::servers::{MONGODB_VERSIONS, MongoClient, ReplicaSetPlan};

use super::*;

/// The `v` that is looked up for each update, by its collection's name.
fn looked_up(stream: &Stream) -> Result<Value> {
    let events = stream.optail.catch_up(&["--full-document", "lookup", "--exclude", "*.hidden"])?.events()?;
    let updates = events.iter().filter(|event| event["operationType"] == "update");
    Ok(updates
        .map(|it| (it["ns"]["coll"].as_str().unwrap_or_default(), it["fullDocument"]["v"].clone()))
        .collect())
}

fn update(client: &MongoClient, stream: &Stream, name: &str) -> Result<Collection<Document>> {
    let collection = client.collection(&stream.name, name);
    fill(&collection, [1], 1)?;
    collection.update_one(doc! {}, doc! { "$set": { "v": 2 } }).wait()?;
    Ok(collection)
}

fn follows_renames_and_not_names(client: &MongoClient, uri: &str) -> Result<()> {
    let stream = Stream::through(client, uri)?;
    let rename = |from: Collection<Document>, to: &str| {
        let to = format!("{}.{to}", stream.name);
        client.admin(doc! { "renameCollection": from.namespace().to_string(), "to": to })?;
        fill(&from, [1], 9)
    };
    rename(update(client, &stream, "renamed")?, "later")?;
    rename(update(client, &stream, "excluded")?, "hidden")?;
    let dropped = update(client, &stream, "dropped")?;
    dropped.drop().wait()?;
    fill(&dropped, [1], 9)?;
    rename(update(client, &stream, "discarded")?, "old")?;
    client.collection(&stream.name, "old").drop().wait()?;
    assert_eq!(
        looked_up(&stream)?,
        json!({ "renamed": 2, "excluded": null, "dropped": null, "discarded": null })
    );
    Ok(())
}

#[test]
fn on_a_replica_set() -> Result<()> {
    follows_renames_and_not_names(&REPLICA_SET, &REPLICA_SET.uri())
}

#[test]
fn on_a_server_whose_find_takes_no_uuid() -> Result<()> {
    let replica_set = ReplicaSetPlan { version: MONGODB_VERSIONS[0], ..ReplicaSetPlan::of(1) }.start()?;
    follows_renames_and_not_names(&replica_set, &replica_set.uri())
}

#[test]
fn on_a_cluster() -> Result<()> {
    follows_renames_and_not_names(&CLUSTER, &CLUSTER.uri())
}

#[test]
fn a_collection_that_a_cluster_has_moved_or_resharded_is_still_the_same() -> Result<()> {
    let stream = Stream::through(&CLUSTER, &CLUSTER.uri())?;
    let resharded = format!("{}.resharded", stream.name);
    CLUSTER.shard(&resharded, doc! { "_id": 1 })?;
    update(&CLUSTER, &stream, "resharded")?;
    update(&CLUSTER, &stream, "moved")?;
    CLUSTER.admin(doc! { "reshardCollection": resharded, "key": { "v": 1 }, "numInitialChunks": 1 })?;
    CLUSTER.admin(doc! { "movePrimary": &stream.name, "to": "s1" })?;
    assert_eq!(looked_up(&stream)?, json!({ "resharded": 2, "moved": 2 }));
    Ok(())
}
