//! Nothing is published from the collections that the server makes for itself. Their documents reach the command's
//! target through a snapshot of it.

mod commands;
mod outputs;
mod renames;
mod replays;

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bson::{Bson, doc};
use futures_util::TryStreamExt;
use serde_json::Value;
use xtask::Wait;
use xtask::servers::MongoClient;

use crate::fixtures::Stream;

/// The value of the field `pin`, which [`HIDE_PINS`] drops.
const PIN: &str = "secret-4711";
const HIDE_PINS: &str = "[[rule]]\ncollection = 'DB.target_*'\ndrop = ['pin']";

/// By the name of the collection, and then by `_id`.
type Contents = BTreeMap<String, BTreeMap<String, Value>>;

/// A database beside the stream's, which it does not watch.
fn elsewhere(stream: &Stream) -> String {
    format!("{}-elsewhere", stream.name)
}

fn fill(server: &MongoClient, database: &str, collection: &str) -> Result<()> {
    let documents = (0..10).map(|id| doc! { "_id": id, "pin": PIN, "at": bson::DateTime::now() });
    server.load(&server.collection(database, collection), documents)
}

/// From a collection that the stream does not watch.
fn aggregate_out(server: &MongoClient, stream: &Stream, target: &str) -> Result<()> {
    let out = doc! { "$out": { "db": &stream.name, "coll": target } };
    server.collection(&elsewhere(stream), "source").aggregate([out]).wait()?;
    server.mark().map(drop)
}

/// What a consumer of these events holds, if it follows docs/events.md.
fn held(events: &[Value]) -> Result<Contents> {
    let mut held = Contents::new();
    for event in events {
        let name = |field: &str| event[field]["coll"].as_str().unwrap_or_default().to_owned();
        match event["operationType"].as_str().context("an event has no type")? {
            "insert" => {
                let document = Bson::try_from(event["fullDocument"].clone())?.into_relaxed_extjson();
                held.entry(name("ns")).or_default().insert(document["_id"].to_string(), document);
            }
            "rename" => {
                held.remove(&name("to"));
                let moved = held.remove(&name("ns"));
                held.extend(moved.map(|documents| (name("to"), documents)));
            }
            "drop" => drop(held.remove(&name("ns"))),
            _ => {}
        }
    }
    Ok(held)
}

/// What these collections hold, less the pins.
fn stored(server: &MongoClient, stream: &Stream, names: &[&str]) -> Result<Contents> {
    let read = |name: &&str| {
        let cursor =
            server.collection(&stream.name, name).find(doc! {}).projection(doc! { "pin": 0 }).wait()?;
        let documents: Vec<_> = cursor.try_collect().wait()?;
        let documents = documents.into_iter().map(|document| Bson::from(document).into_relaxed_extjson());
        Ok((name.to_string(), documents.map(|document| (document["_id"].to_string(), document)).collect()))
    };
    names.iter().map(read).collect()
}
