//! The checkpoint topic. Its first partition holds two keys: the checkpoint, and the claim of the newest daemon.
//!
//! Kafka fences by who started a producer last, and a producer must start anew after an outage. A daemon that
//! woke from a long freeze would so fence its successor. The claim prevents that: a daemon writes it once,
//! outside any transaction and before it first fences, and starts no further producer once another has.

use std::time::{Duration, Instant};

use bson::oid::ObjectId;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use rdkafka::message::{Header, Headers, OwnedHeaders, OwnedMessage};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{Message, Offset, TopicPartitionList};

use super::client::{Clients, Feedback, REQUEST_TIMEOUT};
use super::error::explain;
use super::publisher::Outgoing;
use crate::checkpoint::Checkpoint;
use crate::config::{Delivery, KafkaSettings};
use crate::failure::{Failure, Result};

const PARTITION: i32 = 0;
const CLAIM_KEY: &str = "/claim";

/// Marks a checkpoint that was written in a transaction, whose writer may have left another open.
const TRANSACTIONAL_HEADER: &str = "optail.transactional";

pub struct Claim {
    token: String,
    offset: i64,
}

/// The latest record of the checkpoint.
#[derive(Default)]
pub struct Latest {
    pub checkpoint: Option<Checkpoint>,
    pub transactional: bool,
}

pub fn checkpoint_record<'a>(settings: &'a KafkaSettings, encoded: &'a [u8]) -> Outgoing<'a> {
    let mark = || OwnedHeaders::new().insert(Header { key: TRANSACTIONAL_HEADER, value: Some("true") });
    Outgoing {
        topic: &settings.checkpoint_topic,
        partition: Some(PARTITION),
        key: settings.stream_name().as_bytes(),
        value: encoded,
        headers: (settings.delivery == Delivery::ExactlyOnce).then(mark),
    }
}

pub struct Ledger<'a> {
    clients: &'a Clients,
    topic: &'a str,
}

impl<'a> Ledger<'a> {
    pub fn new(clients: &'a Clients) -> Self {
        Self { clients, topic: &clients.settings.checkpoint_topic }
    }

    /// The last checkpoint before any open transaction, which may hide a later one.
    pub fn visible_checkpoint(&self) -> Result<Latest> {
        self.last_checkpoint(&self.reader("read_committed")?)
    }

    /// The last checkpoint, once every transaction that had begun in the topic has ended.
    pub fn settled_checkpoint(&self) -> Result<Option<Checkpoint>> {
        let (_, end) = self.watermarks(&self.reader("read_uncommitted")?)?;
        let reader = self.reader("read_committed")?;
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        while self.watermarks(&reader)?.1 < end {
            if Instant::now() > deadline {
                let cause = format!(
                    "an earlier daemon's transaction is still open in topic {} (if that outlasts its timeout, the \
                     broker has lost track of it: see `kafka-transactions.sh find-hanging`)",
                    self.topic
                );
                return Err(Failure::passing(cause, "wait for Kafka to time it out"));
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(self.last_checkpoint(&reader)?.checkpoint)
    }

    pub fn overwrite(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.append(self.clients.settings.stream_name(), &checkpoint.encode()).map(drop)
    }

    pub fn claim(&self) -> Result<Claim> {
        let token = ObjectId::new().to_hex();
        Ok(Claim { offset: self.append(CLAIM_KEY, token.as_bytes())?, token })
    }

    pub fn check_still_held(&self, claim: &Claim) -> Result<()> {
        match self.last_record(&self.reader("read_uncommitted")?, CLAIM_KEY, claim.offset)? {
            Some(last) if last.payload().is_some_and(|token| token != claim.token.as_bytes()) => {
                Err(Failure::lasting(
                    format!(
                        "fenced: a newer optail has taken over the stream {:?}",
                        self.clients.settings.stream_name()
                    ),
                    "leave this one stopped; run only one daemon for each --name",
                ))
            }
            _ => Ok(()),
        }
    }

    /// Reads ever longer stretches before the end, so that a topic that is compacted late costs no time.
    fn last_checkpoint(&self, reader: &BaseConsumer<Feedback>) -> Result<Latest> {
        let (start, end) = self.watermarks(reader)?;
        let (mut from, mut reach) = (end, 256_i64);
        while from > start {
            from = end.saturating_sub(reach).max(start);
            reach = reach.saturating_mul(32);
            if let Some(record) = self.last_record(reader, self.clients.settings.stream_name(), from)? {
                let decode = |bytes| Checkpoint::decode(bytes, &format!("topic {}", self.topic));
                let mut headers = record.headers().into_iter().flat_map(Headers::iter);
                return Ok(Latest {
                    checkpoint: record.payload().map(decode).transpose()?,
                    transactional: headers.any(|header| header.key == TRANSACTIONAL_HEADER),
                });
            }
        }
        Ok(Latest::default())
    }

    /// The last record with this key from `offset` on.
    fn last_record(
        &self,
        reader: &BaseConsumer<Feedback>,
        key: &str,
        offset: i64,
    ) -> Result<Option<OwnedMessage>> {
        let mut assignment = TopicPartitionList::new();
        let assigned = assignment.add_partition_offset(self.topic, PARTITION, Offset::Offset(offset));
        assigned
            .and_then(|()| reader.assign(&assignment))
            .map_err(|error| self.cannot_read(reader, &error))?;
        let mut last = None;
        loop {
            match reader
                .poll(REQUEST_TIMEOUT)
                .unwrap_or(Err(KafkaError::MessageConsumption(Code::OperationTimedOut)))
            {
                Ok(record) if record.key() == Some(key.as_bytes()) => last = Some(record.detach()),
                Err(KafkaError::PartitionEOF(_)) => return Ok(last),
                // The group is never joined. One broker that is down, or not in the way, is no reason to stop.
                Ok(_)
                | Err(KafkaError::MessageConsumption(
                    Code::GroupAuthorizationFailed | Code::BrokerTransportFailure | Code::Resolve,
                )) => {}
                Err(error) => return Err(self.cannot_read(reader, &error)),
            }
        }
    }

    fn watermarks(&self, reader: &BaseConsumer<Feedback>) -> Result<(i64, i64)> {
        reader
            .fetch_watermarks(self.topic, PARTITION, REQUEST_TIMEOUT)
            .map_err(|error| self.cannot_read(reader, &error))
    }

    fn reader(&self, isolation: &str) -> Result<BaseConsumer<Feedback>> {
        let mut config = self.clients.plain();
        config
            .set("group.id", format!("{}-pool", self.clients.settings.stream_name()))
            .set("enable.auto.commit", "false")
            .set("enable.partition.eof", "true")
            .set("auto.offset.reset", "earliest")
            .set("isolation.level", isolation)
            .set("fetch.wait.max.ms", "10")
            .remove("message.max.bytes");
        self.clients.create(&config)
    }

    /// Writes one record outside any transaction, and returns its offset.
    fn append(&self, key: &str, value: &[u8]) -> Result<i64> {
        let mut config = self.clients.plain();
        config
            .set("acks", "all")
            .set("linger.ms", "0")
            .set("message.timeout.ms", REQUEST_TIMEOUT.as_millis().to_string());
        let producer: FutureProducer<Feedback> = self.clients.create(&config)?;
        let record = FutureRecord::to(self.topic).partition(PARTITION).key(key).payload(value);
        let delivery = tokio::runtime::Handle::current().block_on(producer.send(record, Duration::ZERO));
        let action = format!("write to topic {}", self.topic);
        delivery
            .map(|delivery| delivery.offset)
            .map_err(|(error, _)| explain(&self.clients.settings, &action, &error, None))
    }

    fn cannot_read(&self, reader: &BaseConsumer<Feedback>, error: &KafkaError) -> Failure {
        reader.context().explain(&self.clients.settings, &format!("read topic {}", self.topic), error)
    }
}
