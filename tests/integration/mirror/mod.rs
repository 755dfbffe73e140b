//! A keyed topic equals its collection, whatever is done to either.

mod deleted_topics;
mod gaps;
mod lookups;
mod lost_checkpoints;
mod operations;
mod repair;
mod shared_topics;
mod sweeps;
mod workload;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use mongodb::Collection;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{FutureProducer, FutureRecord};
use serde_json::Value;
use xtask::Wait;
use xtask::records::{Record, read_topic};
use xtask::servers::Broker;

use crate::fixtures::*;

const COMPACTED: [&str; 2] = ["--topic-option", "cleanup.policy=compact"];
const DOCUMENTS: [&str; 4] = ["--value", "document", "--full-document", "lookup"];
const DEBEZIUM: [&str; 2] = ["--format", "debezium"];
const CHANGE_EVENTS: [&str; 3] = ["--tombstones", "--full-document", "lookup"];

/// A stream of documents to compacted topics of the shared broker.
fn mirror() -> Result<Stream> {
    Ok(Stream::new()?.to(&BROKER).with(&DOCUMENTS).with(&COMPACTED).with(&["--partitions", "3"]))
}

/// Each document has the `version` in its field `v`.
fn fill(collection: &Collection<Document>, ids: impl IntoIterator<Item = i32>, version: i32) -> Result<()> {
    Ok(collection.insert_many(ids.into_iter().map(|id| doc! { "_id": id, "v": version })).wait().map(drop)?)
}

/// Copies records to another topic, with only the headers that `keeps` allows.
fn copy(records: &[Record], topic: &str, keeps: impl Fn(&str) -> bool) -> Result<()> {
    let producer: FutureProducer = BROKER.client_config().create()?;
    for Record { partition, key, value, headers } in records {
        let kept = headers.iter().filter(|(name, _)| keeps(name));
        let headers = kept
            .fold(OwnedHeaders::new(), |all, (key, value)| all.insert(Header { key, value: Some(value) }));
        let record = FutureRecord::to(topic).partition(*partition).key(key).payload(value).headers(headers);
        producer.send(record, Duration::ZERO).wait().map_err(|(error, _)| error)?;
    }
    Ok(())
}

/// What compaction leaves: the last record of each key in each partition, unless that is a tombstone.
fn live_records(broker: &Broker, topic: &str) -> Result<Vec<Record>> {
    let last = read_topic(broker, topic)?.into_iter().map(|it| ((it.partition, it.key.clone()), it));
    let is_of_document = |it: &Record| !it.value.is_empty() && !it.key.starts_with(r#"{"ns":"#);
    Ok(BTreeMap::from_iter(last).into_values().filter(is_of_document).collect())
}

/// In order. The keys must be `{"_id":N}`.
fn live_ids(topic: &str) -> Result<Vec<i64>> {
    let mut ids = record_ids(&live_records(&BROKER, topic)?);
    ids.sort_unstable();
    Ok(ids)
}

/// In any format.
fn document_in(record: &Record) -> Result<Value> {
    let value = record.event()?;
    let envelope = value.get("payload").unwrap_or(&value);
    Ok(match envelope["after"].as_str() {
        Some(after) => serde_json::from_str(after)?,
        None => value.get("fullDocument").unwrap_or(&value).clone(),
    })
}

/// Each document must be live exactly once, as MongoDB has it, and nothing else.
pub fn ensure_mirror(broker: &Broker, topic: &str, collection: &Collection<Document>) -> Result<()> {
    let shown = |document: Value| format!("{}: {}", document["_id"], document["v"]);
    let stored: Vec<Document> = collection.find(doc! {}).wait()?.try_collect().wait()?;
    let mut expected =
        Vec::from_iter(stored.into_iter().map(|it| shown(Bson::from(it).into_relaxed_extjson())));
    let live =
        live_records(broker, topic)?.iter().map(|it| document_in(it).map(shown)).collect::<Result<_>>();
    let mut live: Vec<_> = live.with_context(|| topic.to_owned())?;
    expected.sort();
    live.sort();
    ensure!(live == expected, "topic {topic} has\n{live:?}\nand its collection has\n{expected:?}");
    Ok(())
}
