//! The other connectors: how they are tuned, and how they are timed.
//!
//! A rate runs from the first record to the last, in a JVM that earlier rounds have warmed.

use std::time::Instant;

use anyhow::{Context, Result};
use bson::{Bson, Timestamp};
use xtask::connectors::{Connect, Engine, Properties};
use xtask::records::watch_end_offsets;
use xtask::servers::ReplicaSet;
use xtask::wait_for;

use super::race::Sample;
use super::topics::{COMPRESSION, Topic, Topics};

pub const BATCH_RECORDS: usize = 8192;

/// Debezium with JSON that has no schemas, one record for each change, and no lookups.
pub fn debezium(replica_set: &ReplicaSet, prefix: &str, from: Timestamp) -> Properties {
    let json = "org.apache.kafka.connect.json.JsonConverter";
    // Its one thread that reads is the slowest stage, and gains from a core of its own.
    let converters = std::thread::available_parallelism().map_or(1, |cores| cores.get() - 1).max(1);
    let settings = like_optails_producer()
        .with("connector.class", "io.debezium.connector.mongodb.MongoDbConnector")
        .with("mongodb.connection.string", replica_set.uri())
        .with("topic.prefix", prefix)
        .with("snapshot.mode", "no_data")
        .with("capture.start.op.time", u64::from(from.time) << 32 | u64::from(from.increment))
        .with("capture.mode", "change_streams")
        .with("tombstones.on.delete", false)
        .with("extended.headers.enabled", false)
        .with("key.converter", json)
        .with("value.converter", json)
        .with("key.converter.schemas.enable", false)
        .with("value.converter.schemas.enable", false)
        .with("record.processing.threads", converters)
        .with("poll.interval.ms", 5);
    in_batches_of(BATCH_RECORDS, settings)
}

/// Debezium's own defaults for what a record holds: schemas, whole documents and tombstones.
pub fn debezium_with_schemas(replica_set: &ReplicaSet, prefix: &str, from: Timestamp) -> Properties {
    debezium(replica_set, prefix, from)
        .with("capture.mode", "change_streams_update_full")
        .with("tombstones.on.delete", true)
        .with("key.converter.schemas.enable", true)
        .with("value.converter.schemas.enable", true)
}

pub fn in_batches_of(records: usize, debezium: Properties) -> Properties {
    debezium
        .with("max.batch.size", records)
        .with("max.queue.size", 4 * records)
        .with("query.fetch.size", records)
        .with("snapshot.fetch.size", records)
}

pub fn mongodbs_connector(replica_set: &ReplicaSet, prefix: &str, from: Timestamp) -> Properties {
    like_optails_producer()
        .with("connector.class", "com.mongodb.kafka.connect.MongoSourceConnector")
        .with("connection.uri", replica_set.uri())
        .with("topic.prefix", prefix)
        .with("startup.mode", "timestamp")
        .with("startup.mode.timestamp.start.at.operation.time", Bson::from(from).into_relaxed_extjson())
        .with("output.json.formatter", "com.mongodb.kafka.connect.source.json.formatter.SimplifiedJson")
        .with("batch.size", BATCH_RECORDS)
        .with("poll.max.batch.size", BATCH_RECORDS)
}

/// The embedded engine ignores these.
fn like_optails_producer() -> Properties {
    Properties::default()
        .with("producer.override.acks", "all")
        .with("producer.override.compression.type", COMPRESSION)
        .with("producer.override.enable.idempotence", true)
        .with("producer.override.max.in.flight.requests.per.connection", 5)
        .with("producer.override.linger.ms", 5)
        .with("producer.override.batch.size", 512 << 10)
        .with("producer.override.buffer.memory", 128 << 20)
}

pub fn embedded(engine: &Engine, connector: &Properties, events: i64) -> Result<Sample> {
    let per_second = engine.finish(engine.begin(connector, events)?)?;
    Ok(Sample { events, seconds: events as f64 / per_second, usage: None })
}

/// Runs the connector that `settings` gives for a topic prefix, until it has sent so many `records` for its `events`.
pub fn on_connect(
    (worker, topics): (&Connect, &Topics),
    (events, records): (i64, i64),
    settings: impl FnOnce(&str) -> Properties,
) -> Result<Sample> {
    topics.fill(records, |Topic { prefix, name }| {
        let count = watch_end_offsets(&topics.broker, name)?;
        let reach = |records| {
            let reached = || Ok(Some((count()?, Instant::now())).filter(|&(count, _)| count >= records));
            wait_for(&format!("{records} records in {name}"), reached).with_context(|| worker.log_tail())
        };
        worker.add(name, &settings(prefix))?;
        let ((first, began), (last, ended)) = (reach(1)?, reach(records)?);
        worker.remove(name)?;
        let timed_share = (last - first) as f64 / records as f64;
        Ok(Sample { events, seconds: (ended - began).as_secs_f64() / timed_share, usage: None })
    })
}
