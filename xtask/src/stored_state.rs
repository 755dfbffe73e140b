//! Has this version write the stored state that every later one must open. tests/fixtures/README.md describes it.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use serde_json::{Value, json};
use xtask::Wait;
use xtask::daemon::{Optail, time_flag};
use xtask::process::run_tool;
use xtask::records::read_topic;
use xtask::servers::{Broker, ClusterPlan, MongoClient, ReplicaSetPlan};

const DOCUMENTS: i32 = 20;

pub fn write(optail: &Optail, directory: &Path) -> Result<()> {
    fs::create_dir(directory)
        .with_context(|| format!("cannot make the new directory {}", directory.display()))?;
    let mut facts = of_replica_set(&optail.on_another_host()?, directory)?;
    facts["cluster"] = of_cluster(&optail.on_another_host()?, directory)?;
    Ok(fs::write(directory.join("facts.json"), format!("{facts:#}\n"))?)
}

fn of_replica_set(optail: &Optail, directory: &Path) -> Result<Value> {
    let (replica_set, broker) = (ReplicaSetPlan::of(1).start()?, Broker::start()?);
    let optail = optail.clone().with(&["--uri", &replica_set.uri()]);
    let start = replica_set.mark()?;
    insert(&replica_set, 0..DOCUMENTS)?;
    let snapshotting = stop_in_each_scan(&optail)?;
    archive(&optail, &directory.join("replica-set.tar.gz"))?;

    let to_kafka = optail.on_another_host()?.with(&["--name", "shop", "--kafka", &broker.address()]);
    to_kafka.catch_up(&["--from", &time_flag(start), "--delivery", "exactly-once"])?;
    let record = read_topic(&broker, "shop-checkpoints")?.into_iter().rfind(|record| record.key == "shop");
    let record = record.context("there is no checkpoint in Kafka")?;
    let record = json!({ "key": record.key, "value": record.value, "headers": record.headers });
    fs::write(directory.join("kafka-record.json"), format!("{record:#}\n"))?;

    // No stream has seen these.
    insert(&replica_set, DOCUMENTS..DOCUMENTS + 3)?;
    let oplog = replica_set.collection("local", "oplog.rs");
    let entries: Vec<Document> = oplog.find(doc! { "ts": { "$gte": start } }).wait()?.try_collect().wait()?;
    let line = |entry| format!("{}\n", Bson::Document(entry).into_canonical_extjson());
    fs::write(directory.join("oplog.jsonl"), String::from_iter(entries.into_iter().map(line)))?;
    Ok(json!({ "replica-set": snapshotting, "kafka-record": shown(&to_kafka)? }))
}

fn of_cluster(optail: &Optail, directory: &Path) -> Result<Value> {
    let cluster = ClusterPlan::of(2).start()?;
    cluster.shard_by_ranges("shop.items", doc! { "_id": 1 }, &[doc! { "_id": DOCUMENTS / 2 }])?;
    insert(&cluster, 0..DOCUMENTS)?;
    let optail = optail.clone().with(&["--uri", &cluster.uri()]);
    let snapshotting = stop_in_each_scan(&optail)?;
    archive(&optail, &directory.join("cluster.tar.gz"))?;
    Ok(snapshotting)
}

/// One plain oplog entry each, which a test can apply to another server.
fn insert(deployment: &MongoClient, mut ids: std::ops::Range<i32>) -> Result<()> {
    let insert = |id| doc! { "insert": "items", "documents": [{ "_id": id }] };
    ids.try_for_each(|id| deployment.command("shop", insert(id)).map(drop))?;
    deployment.mark().map(drop)
}

/// Leaves a stream named after each kind of scan in the middle of its snapshot.
fn stop_in_each_scan(optail: &Optail) -> Result<Value> {
    let mut streams = json!({});
    for scan in ["ranges", "natural"] {
        let optail = optail.clone().with(&["--name", scan]);
        let mut run =
            optail.spawn(&["--from", "snapshot", "--snapshot-scan", scan, "--snapshot-rate", "2"])?;
        run.wait_for_events(3)?;
        let events = run.stop()?.events()?;
        let delivered = Vec::from_iter(events.iter().map(|event| &event["documentKey"]["_id"]));
        let shown = shown(&optail)?;
        ensure!(shown["snapshot"]["copying"][0].is_object(), "the snapshot ended before the stop");
        streams[scan] = json!({ "delivered": delivered, "shown": shown });
    }
    Ok(streams)
}

fn shown(optail: &Optail) -> Result<Value> {
    Ok(serde_json::from_str(&optail.checkpoint(&["show"])?.exits_with(0)?.output()?)?)
}

fn archive(optail: &Optail, file: &Path) -> Result<()> {
    let mut tar = Command::new("tar");
    tar.args(["--create", "--gzip", "--owner=0", "--group=0", "--numeric-owner", "--file"]).arg(file);
    run_tool(tar.arg("--directory").arg(optail.home()).arg("optail-state")).map(drop)
}
