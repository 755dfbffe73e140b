//! The server's own change stream, which optail's events must equal.

mod metadata;
mod order;

use anyhow::{Context, Result, ensure};
use bson::oid::ObjectId;
use bson::{Bson, Document, Timestamp, doc};
use futures_util::TryStreamExt;
pub use metadata::{ensure_true_heartbeats, ensure_whole_transactions};
pub use order::{Comparison, ensure_same_per_document, ensure_same_per_key};
use serde_json::{Map, Value};

use crate::Wait;
use crate::servers::MongoClient;

/// Holds the insert that ends a reading of the stream.
pub const END_DATABASE: &str = "oracle";

/// What a change stream on the whole deployment gives for the writes since `from`, as canonical Extended JSON.
pub fn change_stream(replica_set: &MongoClient, from: Timestamp, options: Document) -> Result<Vec<Value>> {
    let end = doc! { "_id": ObjectId::new() };
    replica_set.collection(END_DATABASE, "ends").insert_one(&end).wait()?;

    let mut stage = doc! { "allChangesForCluster": true, "startAtOperationTime": from };
    stage.extend(options);
    let read = async {
        let mut stream =
            replica_set.client.database("admin").aggregate([doc! { "$changeStream": stage }]).await?;
        let mut events = Vec::new();
        loop {
            let event: Document = stream.try_next().await?.context("the change stream ended")?;
            if event.get_document("documentKey").is_ok_and(|key| *key == end) {
                return Ok(events);
            }
            if event.get_document("ns")?.get_str("db")? != END_DATABASE {
                events.push(Bson::from(event).into_canonical_extjson());
            }
        }
    };
    read.wait()
}

/// An event of optail in canonical mode, or of the server, without the differences that docs/events.md lists.
/// Two are the same text if their fields have the same values, types and, within documents, order.
pub fn comparable(event: &Value, server: ServerTraits) -> Result<String> {
    // A round trip, because a double has many spellings.
    let Value::Object(mut fields) = Bson::try_from(event.clone())?.into_canonical_extjson() else {
        anyhow::bail!("{event} is not a document");
    };
    fields.remove("_id").context("an event has no _id")?;
    fields.remove("collectionUUID");
    fields.retain(|_, image| !image.is_null());
    if !server.wall_time {
        fields.remove("wallTime");
    }
    if !server.namespace_type {
        fields.remove("nsType");
    }
    if let Some(Value::Object(update)) = fields.get_mut("updateDescription") {
        unescape_paths(update);
        let mut paths = update.remove("disambiguatedPaths");
        // It is a lookup table, so its order means nothing.
        paths.iter_mut().for_each(Value::sort_all_objects);
        if let Some(paths) =
            paths.filter(|paths| server.disambiguated_paths && *paths != serde_json::json!({}))
        {
            update.insert("disambiguatedPaths".to_owned(), paths);
        }
        update.sort_keys();
    }
    fields.sort_keys();
    Ok(Value::Object(fields).to_string())
}

/// Where two paths would read alike, optail escapes their names. The server does not, and keeps the later one.
fn unescape_paths(update: &mut Map<String, Value>) {
    let table = update.get("disambiguatedPaths").cloned().unwrap_or_default();
    let unescaped = |path: &str| match table[path].as_array() {
        Some(steps) => {
            Vec::from_iter(steps.iter().filter_map(|step| step.as_str().or(step["$numberInt"].as_str())))
                .join(".")
        }
        None => path.to_owned(),
    };
    for section in update.values_mut() {
        match section {
            Value::Object(by_path) => {
                *by_path = by_path.iter().map(|(path, value)| (unescaped(path), value.clone())).collect();
            }
            Value::Array(items) => {
                for item in items {
                    let path = if item.is_object() { &mut item["field"] } else { item };
                    *path = path.as_str().map(unescaped).into();
                }
            }
            _ => {}
        }
    }
}

/// Which of the fields that optail always gives are in this server's stream.
#[derive(Clone, Copy, Default)]
pub struct ServerTraits {
    wall_time: bool,
    disambiguated_paths: bool,
    namespace_type: bool,
}

impl ServerTraits {
    pub fn of(replica_set: &MongoClient, expanded: bool) -> Result<Self> {
        let series = replica_set.series()?;
        Ok(Self {
            wall_time: series >= (6, 0),
            disambiguated_paths: expanded && series >= (7, 0),
            namespace_type: series >= (8, 1),
        })
    }
}

/// Fails at the first event that differs.
pub fn ensure_same(published: &[Value], expected: &[Value], server: ServerTraits) -> Result<()> {
    for (number, (ours, theirs)) in published.iter().zip(expected).enumerate() {
        let (ours, theirs) = (comparable(ours, server)?, comparable(theirs, server)?);
        ensure!(ours == theirs, "event {number} differs\n optail: {ours:.1500}\n server: {theirs:.1500}");
    }
    let (ours, theirs) = (published.len(), expected.len());
    ensure!(ours == theirs, "optail gave {ours} events, and the server {theirs}");
    Ok(())
}
