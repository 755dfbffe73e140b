//! What is particular to the change stream as a source, to the choice of a source, and to a change of it. The full tier
//! also repeats the tests of other modules through the change stream.

mod backlogs;
mod changes;
mod faults;
mod privileges;
mod redaction;
mod refusals;
mod shards;
mod snapshots;
mod unknown_entries;

use anyhow::Result;
use bson::doc;
use serde_json::Value;
use xtask::servers::proxy::{Protocol, Proxy};
use xtask::servers::{Cluster, Port};
use xtask::{Wait, wait_until};

use crate::fixtures::*;

const OPLOG: [&str; 2] = ["--source", "oplog"];
const CHANGE_STREAM: [&str; 2] = ["--source", "change-stream"];

fn assert_ids_ascend(events: &[Value]) {
    assert!(events.is_sorted_by(|a, b| a["_id"].as_str() < b["_id"].as_str()), "ids must rise strictly");
}

/// The source that `optail status` names, and its reason.
fn source_in_status(stream: &Stream) -> Result<(String, String)> {
    let source = &status(&stream.optail)?["source"];
    let text = |field: &str| source[field].as_str().unwrap_or_default().to_owned();
    Ok((text("name"), text("reason")))
}

/// Every client reaches that shard through it, as the cluster knows no other address.
fn proxy_before_first_shard(cluster: &Cluster) -> Result<Proxy> {
    let proxy = Proxy::start(Port::reserve()?, &cluster.shards[0].members[0].address(), Protocol::MongoDb)?;
    cluster.shards[0].reconfigure(|members| {
        members[0].as_document_mut().expect("a member").insert("host", proxy.address());
    })?;
    wait_until("the cluster to know its shard by the proxy", || {
        let stored = cluster.collection("config", "shards").distinct("host", doc! {}).wait()?;
        let map = cluster.admin(doc! { "getShardMap": 1 })?.get_document("map")?.to_string();
        Ok([format!("{stored:?}"), map].iter().all(|hosts| hosts.contains(&proxy.address())))
    })?;
    Ok(proxy)
}
