//! The baseline for Kafka: a producer that sends optail's records from memory.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use rdkafka::error::RDKafkaErrorCode;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, DefaultProducerContext, Producer, ThreadedProducer};
use xtask::records::visit_topic;
use xtask::servers::Broker;

use super::race::Sample;
use super::topics::COMPRESSION;

/// The baseline is the faster of these two queues, in kilobytes: as much as optail leaves unconfirmed, and librdkafka's
/// default.
pub const SHORT_QUEUE: u32 = 8 << 10;
pub const LONG_QUEUE: u32 = 1 << 20;

const HEADERS: [&str; 4] = ["optail.id", "optail.op", "optail.ns", "optail.stream"];

/// Records that optail has written, in stream order and end to end in memory.
pub struct Recording {
    text: String,
    /// Of each record's headers, key and value.
    lengths: Vec<[usize; 6]>,
}

impl Recording {
    pub fn of(broker: &Broker, topic: &str) -> Result<Self> {
        let mut records = Vec::new();
        visit_topic(broker, topic, |mut record| {
            let [id, operation, namespace, stream] =
                HEADERS.map(|name| record.headers.remove(name).context(name));
            records.push([id?, operation?, namespace?, stream?, record.key, record.value]);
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
        config.set("compression.type", COMPRESSION);
        let producer: ThreadedProducer<DefaultProducerContext> = config.create()?;
        // The second answer has it ask for its producer id.
        for _ in 0..2 {
            producer.client().fetch_metadata(Some(topic), Duration::from_secs(10))?;
        }
        Sample::of(self.lengths.len().try_into()?, || {
            let mut rest = self.text.as_str();
            for lengths in &self.lengths {
                let [headers @ .., key, value] = lengths.map(|length| {
                    let part;
                    (part, rest) = rest.split_at(length);
                    part
                });
                let add = |all: OwnedHeaders, (key, value)| all.insert(Header { key, value: Some(value) });
                let headers = HEADERS.into_iter().zip(headers).fold(OwnedHeaders::new_with_capacity(4), add);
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
