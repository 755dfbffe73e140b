//! The checkpoint topic. Its first partition holds the checkpoint, the claim of the newest daemon, and what a pool adds.

use std::time::{Duration, Instant};

use bson::oid::ObjectId;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as KafkaCode};
use rdkafka::message::{BorrowedMessage, OwnedMessage};
use rdkafka::producer::{FutureProducer, FutureRecord};
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use super::client::{Clients, Feedback, REQUEST_TIMEOUT};
use super::closing::ClosedAside;
use super::contents::{
    Contents, POOL_HEADER, REQUEST_PREFIX, TRANSACTIONAL_HEADER, checkpoint_in, has_header,
};
use super::error::explain;
use crate::checkpoint::{Checkpoint, CopyRequest, Register};
use crate::code::Code;
use crate::failure::{Failure, Result};

pub const PARTITION: i32 = 0;
pub const TERMS_KEY: &str = "/terms";

pub type Reader = ClosedAside<BaseConsumer<Feedback>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Isolation {
    Committed,
    Uncommitted,
}

/// The latest record of the checkpoint.
#[derive(Default)]
pub struct Latest {
    pub checkpoint: Option<Checkpoint>,
    pub transactional: bool,
    pub pooled: bool,
}

impl Latest {
    pub fn is_divided(&self) -> bool {
        self.checkpoint.as_ref().is_some_and(|root| root.unit.is_some())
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
        self.last_checkpoint(&self.reader(Isolation::Committed)?)
    }

    /// The last checkpoint, once every transaction that had begun in the topic has ended.
    pub fn settled_checkpoint(&self) -> Result<Latest> {
        self.last_checkpoint(&self.settled_reader()?)
    }

    pub fn visible_register(&self) -> Result<Register> {
        self.register(&self.reader(Isolation::Committed)?)
    }

    pub fn settled_register(&self) -> Result<Register> {
        self.register(&self.settled_reader()?)
    }

    /// For a key that is written outside transactions. With its offset.
    pub fn last_value(&self, key: &str) -> Result<Option<(i64, Vec<u8>)>> {
        let last = self.last_record(&self.reader(Isolation::Uncommitted)?, key, Offset::Beginning)?;
        Ok(last.and_then(|record| Some((record.offset(), record.payload()?.to_vec()))))
    }

    /// A reader from the start, whose requests wait at the end for more.
    pub fn follower(&self) -> Result<BaseConsumer<Feedback>> {
        let mut config = self.reader_config(Isolation::Committed);
        config
            .set("fetch.wait.max.ms", "500")
            .set("enable.partition.eof", "false")
            .set("fetch.queue.backoff.ms", "10");
        let reader = self.clients.create(&config)?;
        self.assign(&reader, Offset::Beginning).map(|()| reader)
    }

    pub fn still_open(&self) -> Failure {
        let cause = format!(
            "an earlier daemon's transaction is still open in topic {} (if that outlasts its timeout, the broker has \
             lost track of it: see `kafka-transactions.sh find-hanging`)",
            self.topic
        );
        Failure::transient(Code::KafkaTransactionOpen, cause, "wait for Kafka to time it out")
            .with_topic(self.topic)
    }

    pub fn append_request(&self, request: &CopyRequest) -> Result<()> {
        let value = serde_json::to_vec(request).expect("a request has only string keys");
        self.append(&format!("{REQUEST_PREFIX}{}", ObjectId::new()), &value).map(drop)
    }

    pub fn overwrite(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.append(self.clients.settings.stream_name(), &checkpoint.encode()).map(drop)
    }

    pub fn remove(&self, key: &str) -> Result<()> {
        self.write(FutureRecord::to(self.topic).key(key)).map(drop)
    }

    /// Empty for a service that gives none.
    pub fn cluster_id(&self) -> Result<String> {
        let reader = self.reader(Isolation::Uncommitted)?;
        let metadata = reader.fetch_metadata(Some(self.topic), REQUEST_TIMEOUT);
        metadata.map_err(|error| self.cannot_read(&reader, &error))?;
        Ok(reader.client().fetch_cluster_id(REQUEST_TIMEOUT).unwrap_or_default())
    }

    fn settled_reader(&self) -> Result<Reader> {
        let (_, end) = self.watermarks(&*self.reader(Isolation::Uncommitted)?)?;
        let reader = self.reader(Isolation::Committed)?;
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        while self.watermarks(&reader)?.1 < end {
            if Instant::now() > deadline {
                return Err(self.still_open());
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(reader)
    }

    fn register(&self, reader: &Reader) -> Result<Register> {
        let mut contents = Contents::default();
        self.read(reader, Offset::Beginning, |record| contents.absorb(&self.clients.settings, record))?;
        contents.register().cloned()
    }

    /// Reads ever longer stretches before the end, so that a topic that is compacted late costs no time.
    fn last_checkpoint(&self, reader: &Reader) -> Result<Latest> {
        let (start, end) = self.watermarks(reader)?;
        let (mut from, mut reach) = (end, 256_i64);
        while from > start {
            from = end.saturating_sub(reach).max(start);
            reach = reach.saturating_mul(32);
            if let Some(record) =
                self.last_record(reader, self.clients.settings.stream_name(), Offset::Offset(from))?
            {
                return Ok(Latest {
                    checkpoint: checkpoint_in(&self.clients.settings, &record)?,
                    transactional: has_header(&record, TRANSACTIONAL_HEADER),
                    pooled: has_header(&record, POOL_HEADER),
                });
            }
        }
        Ok(Latest::default())
    }

    /// The last record with this key from `offset` on.
    pub fn last_record(&self, reader: &Reader, key: &str, offset: Offset) -> Result<Option<OwnedMessage>> {
        let mut last = None;
        self.read(reader, offset, |record| {
            if record.key() == Some(key.as_bytes()) {
                last = Some(record.detach());
            }
        })?;
        Ok(last)
    }

    fn assign(&self, reader: &BaseConsumer<Feedback>, offset: Offset) -> Result<()> {
        let mut assignment = TopicPartitionList::new();
        let assigned = assignment.add_partition_offset(self.topic, PARTITION, offset);
        assigned.and_then(|()| reader.assign(&assignment)).map_err(|error| self.cannot_read(reader, &error))
    }

    /// To the end that the topic had at the call, as a busy pool keeps moving it.
    fn read(&self, reader: &Reader, from: Offset, mut visit: impl FnMut(&BorrowedMessage<'_>)) -> Result<()> {
        let (_, end) = self.watermarks(reader)?;
        self.assign(reader, from)?;
        loop {
            match reader
                .poll(REQUEST_TIMEOUT)
                .unwrap_or(Err(KafkaError::MessageConsumption(KafkaCode::OperationTimedOut)))
            {
                Ok(record) if record.offset() < end => visit(&record),
                Ok(_) | Err(KafkaError::PartitionEOF(_)) => return Ok(()),
                // The group is never joined. One broker that is down, or not in the way, is no reason to stop.
                Err(KafkaError::MessageConsumption(
                    KafkaCode::GroupAuthorizationFailed
                    | KafkaCode::BrokerTransportFailure
                    | KafkaCode::Resolve,
                )) => {}
                Err(error) => return Err(self.cannot_read(reader, &error)),
            }
        }
    }

    pub fn watermarks(&self, reader: &BaseConsumer<Feedback>) -> Result<(i64, i64)> {
        reader
            .fetch_watermarks(self.topic, PARTITION, REQUEST_TIMEOUT)
            .map_err(|error| self.cannot_read(reader, &error))
    }

    pub fn reader(&self, isolation: Isolation) -> Result<Reader> {
        self.clients.create(&self.reader_config(isolation)).map(ClosedAside::new)
    }

    fn reader_config(&self, isolation: Isolation) -> ClientConfig {
        let mut config = self.clients.plain();
        config
            .set("group.id", self.clients.settings.pool_name())
            .set("enable.auto.commit", "false")
            .set("enable.partition.eof", "true")
            .set("auto.offset.reset", "earliest")
            .set(
                "isolation.level",
                if isolation == Isolation::Committed { "read_committed" } else { "read_uncommitted" },
            )
            .set("fetch.wait.max.ms", "10")
            .remove("message.max.bytes");
        config
    }

    /// Writes one record outside any transaction, and returns its offset.
    pub fn append(&self, key: &str, value: &[u8]) -> Result<i64> {
        self.write(FutureRecord::to(self.topic).key(key).payload(value))
    }

    fn write(&self, record: FutureRecord<'_, str, [u8]>) -> Result<i64> {
        let mut config = self.clients.plain();
        config
            .set("acks", "all")
            .set("linger.ms", "0")
            .set("message.timeout.ms", REQUEST_TIMEOUT.as_millis().to_string());
        let producer = ClosedAside::<FutureProducer<Feedback>>::new(self.clients.create(&config)?);
        let record = record.partition(PARTITION);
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
