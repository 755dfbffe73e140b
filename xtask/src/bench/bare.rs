//! Baselines: clients that move the same data and do nothing else with it.

use std::ops::ControlFlow;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bson::{Document, RawArray, Timestamp, doc};
use futures_util::TryStreamExt;
use mongodb::Database;
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use xtask::Wait;
use xtask::records::visit_topic;
use xtask::servers::{Broker, MongoClient};

use super::backlog::Backlog;
use super::race::Sample;

/// A baseline is the faster of its reads with these two sizes of batch.
pub const SMALL_BATCHES: u32 = 4096;
pub const FULL_BATCHES: u32 = 1 << 30;
/// Likewise for a producer: as much as optail leaves unconfirmed, and librdkafka's default.
pub const SHORT_QUEUE: u32 = 8 << 10;
pub const LONG_QUEUE: u32 = 1 << 20;

const HEADERS: [&str; 3] = ["optail.id", "optail.op", "optail.ns"];

/// Fetches the backlog's entries and counts them.
pub fn read_oplog(replica_set: &MongoClient, backlog: Backlog, batch_size: u32) -> Result<Sample> {
    let filter = doc! { "ts": { "$gt": backlog.from, "$lte": backlog.until } };
    let find = doc! { "find": "oplog.rs", "filter": filter, "readConcern": { "level": "majority" } };
    let mut last = None;
    let sample = Sample::of(|| {
        fetch(replica_set.client.database("local"), find, batch_size, |batch| {
            let entry = batch.iter_elements().last().transpose()?.map(|it| it.value()).transpose()?;
            last = entry.and_then(|entry| entry.as_document()?.get_timestamp("ts").ok()).or(last);
            Ok(ControlFlow::Continue(()))
        })
    });
    ensure!(last == Some(backlog.until), "the read of the oplog ended at {last:?}");
    sample
}

/// Fetches the backlog's events and counts them.
pub fn read_change_stream(mongo: &MongoClient, backlog: Backlog, batch_size: u32) -> Result<Sample> {
    Sample::of(|| follow_change_stream(mongo, backlog.from, backlog.changes, batch_size, |_| {}))
}

/// Hands the bytes of each batch to `visit`, until exactly so many events have come.
pub fn follow_change_stream(
    mongo: &MongoClient,
    from: Timestamp,
    events: i64,
    batch_size: u32,
    mut visit: impl FnMut(&[u8]),
) -> Result<()> {
    let stage = doc! { "$changeStream": { "allChangesForCluster": true, "startAtOperationTime": from } };
    let aggregate = doc! { "aggregate": 1, "pipeline": [stage], "cursor": {} };
    let mut left = events;
    fetch(mongo.client.database("admin"), aggregate, batch_size, |batch| {
        visit(batch.as_bytes());
        left -= count(batch);
        Ok(if left > 0 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) })
    })?;
    ensure!(left == 0, "the change stream gave {} events, not {events}", events - left);
    Ok(())
}

/// One cursor in natural order, whose documents are counted.
pub fn scan(replica_set: &MongoClient, documents: i64, batch_size: u32) -> Result<Sample> {
    let (find, mut found) = (doc! { "find": "orders", "hint": { "$natural": 1 } }, 0);
    let sample = Sample::of(|| {
        fetch(replica_set.client.database("shop"), find, batch_size, |batch| {
            found += count(batch);
            Ok(ControlFlow::Continue(()))
        })
    });
    ensure!(found == documents, "the scan gave {found} documents");
    sample
}

fn fetch(
    database: Database,
    command: Document,
    batch_size: u32,
    mut visit: impl FnMut(&RawArray) -> Result<ControlFlow<()>>,
) -> Result<()> {
    let fetch = async {
        let mut batches = database.run_cursor_command(command).batch_size(batch_size).batch().await?;
        while let Some(batch) = batches.try_next().await?
            && visit(batch.doc_slices()?)?.is_continue()
        {}
        Ok(())
    };
    fetch.wait()
}

fn count(batch: &RawArray) -> i64 {
    batch.iter_elements().map(|_| 1).sum()
}

/// Records that optail has written, in stream order and end to end in memory.
pub struct Recording {
    text: String,
    /// Of each record's headers, key and value.
    lengths: Vec<[usize; 5]>,
}

impl Recording {
    pub fn of(broker: &Broker, topic: &str) -> Result<Self> {
        let mut records = Vec::new();
        visit_topic(broker, topic, |mut record| {
            let [id, operation, namespace] = HEADERS.map(|name| record.headers.remove(name).context(name));
            records.push([id?, operation?, namespace?, record.key, record.value]);
            Ok(())
        })?;
        records.sort_unstable();
        ensure!(records.array_windows().all(|[one, next]| one[0] != next[0]), "an event came twice");
        Ok(Self {
            text: records.iter().flatten().map(String::as_str).collect(),
            lengths: records.iter().map(|parts| parts.each_ref().map(String::len)).collect(),
        })
    }

    /// With the guarantees that optail asks for. The time runs from the first record to the last confirmation.
    pub fn produce(&self, broker: &Broker, topic: &str, queue_kilobytes: u32) -> Result<Sample> {
        let mut config = broker.client_config();
        config.set("enable.idempotence", "true").set("acks", "all").set("partitioner", "murmur2_random");
        config.set("queue.buffering.max.kbytes", queue_kilobytes.to_string());
        let producer: ThreadedProducer<DefaultProducerContext> = config.create()?;
        // The second answer has it ask for its producer id.
        for _ in 0..2 {
            producer.client().fetch_metadata(Some(topic), Duration::from_secs(10))?;
        }
        Sample::of(|| {
            let mut rest = self.text.as_str();
            for lengths in &self.lengths {
                let [headers @ .., key, value] = lengths.map(|length| {
                    let part;
                    (part, rest) = rest.split_at(length);
                    part
                });
                let add = |all: OwnedHeaders, (key, value)| all.insert(Header { key, value: Some(value) });
                let headers = HEADERS.into_iter().zip(headers).fold(OwnedHeaders::new_with_capacity(3), add);
                let mut record = BaseRecord::to(topic).key(key).payload(value).headers(headers);
                while let Err((error, returned)) = producer.send(record) {
                    if error.rdkafka_error_code() != Some(RDKafkaErrorCode::QueueFull) {
                        bail!(error);
                    }
                    std::thread::sleep(Duration::from_millis(2));
                    record = returned;
                }
            }
            // `flush` would look only every 100 ms.
            while producer.in_flight_count() > 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(())
        })
    }
}
