//! What a consumer finds in Kafka.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{Message, Offset, TopicPartitionList};
use serde_json::Value;

use crate::servers::Broker;
use crate::{wait_for, wait_until};

pub struct Record {
    pub partition: i32,
    pub key: String,
    /// Empty for a tombstone.
    pub value: String,
    pub headers: BTreeMap<String, String>,
}

impl Record {
    fn from_message(message: &BorrowedMessage) -> Result<Self> {
        let text = |bytes: Option<&[u8]>| str::from_utf8(bytes.unwrap_or_default()).map(str::to_owned);
        anyhow::ensure!(
            message.payload() != Some(&[]),
            "a tombstone must have no value, rather than an empty one"
        );
        let headers = message.headers().into_iter().flat_map(Headers::iter);
        Ok(Self {
            partition: message.partition(),
            key: text(message.key())?,
            value: text(message.payload())?,
            headers: headers.map(|it| Ok((it.key.to_owned(), text(it.value)?))).collect::<Result<_>>()?,
        })
    }

    pub fn event(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.value)?)
    }
}

/// A record whose key and value need not be text.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BinaryRecord {
    pub partition: i32,
    pub offset: i64,
    pub key: Vec<u8>,
    /// `None` for a tombstone.
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
    pub timestamp: Option<i64>,
}

impl BinaryRecord {
    pub fn json(&self) -> Result<Value> {
        Ok(serde_json::from_slice(self.value.as_deref().unwrap_or_default())?)
    }
}

/// Like [`read_topic`], for records in Avro, or with their offsets and timestamps.
pub fn read_binary_topic(broker: &Broker, topic: &str) -> Result<Vec<BinaryRecord>> {
    let mut records = Vec::new();
    visit_messages(broker, topic, |message| {
        let headers = message.headers().into_iter().flat_map(Headers::iter);
        records.push(BinaryRecord {
            partition: message.partition(),
            offset: message.offset(),
            key: message.key().unwrap_or_default().to_vec(),
            value: message.payload().map(<[u8]>::to_vec),
            headers: headers.map(|it| (it.key.to_owned(), it.value.map(<[u8]>::to_vec))).collect(),
            timestamp: message.timestamp().to_millis(),
        });
        Ok(())
    })?;
    Ok(records)
}

/// Every committed record of a topic, in order within each partition. A missing topic has none.
pub fn read_topic(broker: &Broker, topic: &str) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    visit_topic(broker, topic, |record| {
        records.push(record);
        Ok(())
    })?;
    Ok(records)
}

/// Returns the whole topic, so that any records beyond `count` show too.
pub fn wait_for_records(broker: &Broker, topic: &str, count: usize) -> Result<Vec<Record>> {
    let (mut consumer, mut followed, mut seen) = (None, 0, 0);
    wait_until(&format!("{count} records in {topic}"), || {
        // The topic may be created, or get more partitions, during the wait.
        let partitions = partition_count(broker, topic)?;
        if partitions != followed {
            (consumer, followed, seen) = (Some(assigned(broker, topic, partitions)?), partitions, 0);
        }
        seen += std::iter::from_fn(|| consumer.as_ref()?.poll(Duration::ZERO)).flatten().count();
        Ok(seen >= count)
    })?;
    drop(consumer);
    read_topic(broker, topic)
}

/// Like [`read_topic`], for more records than fit in memory.
pub fn visit_topic(broker: &Broker, topic: &str, mut visit: impl FnMut(Record) -> Result<()>) -> Result<()> {
    visit_messages(broker, topic, |message| visit(Record::from_message(message)?))
}

fn visit_messages(
    broker: &Broker,
    topic: &str,
    mut visit: impl FnMut(&BorrowedMessage) -> Result<()>,
) -> Result<()> {
    let mut unfinished = vec![true; partition_count(broker, topic)?];
    if unfinished.is_empty() {
        return Ok(());
    }
    let consumer = assigned(broker, topic, unfinished.len())?;
    wait_until(&format!("the end of {topic}"), || {
        while unfinished.contains(&true) {
            match consumer.poll(Duration::from_millis(100)) {
                Some(Ok(message)) => visit(&message)?,
                Some(Err(KafkaError::PartitionEOF(partition))) => {
                    unfinished[usize::try_from(partition)?] = false
                }
                // The client retries by itself while a leader is being chosen.
                Some(Err(_)) | None => return Ok(false),
            }
        }
        Ok(true)
    })
}

/// A `read_committed` consumer of all its partitions, from their start.
pub fn follow_topic(broker: &Broker, topic: &str) -> Result<BaseConsumer> {
    assigned(broker, topic, partition_count(broker, topic)?)
}

fn assigned(broker: &Broker, topic: &str, partitions: usize) -> Result<BaseConsumer> {
    let mut assignment = TopicPartitionList::new();
    for partition in 0..i32::try_from(partitions)? {
        assignment.add_partition_offset(topic, partition, Offset::Beginning)?;
    }
    let consumer = consumer(broker)?;
    consumer.assign(&assignment)?;
    Ok(consumer)
}

/// How far a topic has grown, counting uncommitted records and transaction markers.
pub fn end_offsets(broker: &Broker, topic: &str) -> Result<i64> {
    watch_end_offsets(broker, topic)?()
}

/// Like [`end_offsets`], for asking often.
pub fn watch_end_offsets(broker: &Broker, topic: &str) -> Result<impl Fn() -> Result<i64>> {
    let consumer: BaseConsumer =
        broker.client_config().set("isolation.level", "read_uncommitted").create()?;
    let partitions = i32::try_from(partition_count(broker, topic)?)?;
    Ok(move || {
        let end = |partition| Ok(consumer.fetch_watermarks(topic, partition, Duration::from_secs(2)).ok());
        (0..partitions).map(|partition| Ok(wait_for("a partition's end", || end(partition))?.1)).sum()
    })
}

/// How many committed records a topic has.
pub fn count_records(broker: &Broker, topic: &str) -> Result<i64> {
    let mut count = 0;
    visit_messages(broker, topic, |_| {
        count += 1;
        Ok(())
    })?;
    Ok(count)
}

/// The bytes of the keys and values of its committed records.
pub fn record_bytes(broker: &Broker, topic: &str) -> Result<usize> {
    let mut bytes = 0;
    visit_messages(broker, topic, |message| {
        bytes += message.key_len() + message.payload_len();
        Ok(())
    })?;
    Ok(bytes)
}

fn partition_count(broker: &Broker, topic: &str) -> Result<usize> {
    Ok(broker.topics()?.into_iter().find(|(name, _)| name == topic).map_or(0, |(_, count)| count))
}

fn consumer(broker: &Broker) -> Result<BaseConsumer> {
    Ok(broker
        .client_config()
        .set("group.id", "never-joined")
        .set("enable.auto.commit", "false")
        .set("enable.partition.eof", "true")
        .set("isolation.level", "read_committed")
        .set("fetch.wait.max.ms", "20")
        .set("fetch.queue.backoff.ms", "10")
        .create()?)
}
