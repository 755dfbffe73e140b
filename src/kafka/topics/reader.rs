//! Reads a topic of events back, as a `read_committed` consumer does. It joins no group and stores no offset.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::ops::ControlFlow;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as KafkaCode};
use rdkafka::message::BorrowedMessage;
use rdkafka::{Message, Offset, TopicPartitionList};
use tokio::time::Instant;
use tracing::info;

use super::admin::TopicAdmin;
use super::owners::TopicOwners;
use crate::code::Code;
use crate::config::KafkaSettings;
use crate::failure::{Failure, Result};
use crate::kafka::checkpoint::{Isolation, TopicConsumer};
use crate::kafka::client::{BackgroundDrop, ClientEvents, Clients, Polled, REQUEST_TIMEOUT, Retry, poll};
use crate::kafka::wire::consumed_record;
use crate::runtime::LogThrottle;
use crate::sink::{Destination, EndOffsets, TopicState, Visit};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The transactions of a healthy daemon end sooner than this.
const LONG_TRANSACTION: Duration = Duration::from_secs(1);
const PREFETCH_KILOBYTES: &str = "8192";
const FETCH_BYTES: &str = "8388608";
/// How much of a partition's end is sampled. The very last offset may be a transaction's marker.
const LAST_OFFSETS: i64 = 16;

/// While a compacted topic is read, a new record can displace an older one that is still to be read. So the records
/// that arrive meanwhile are read too, until a pass is this short or there have been `MAX_PASSES`.
const SHORT_PASS: Duration = Duration::from_secs(1);
const MAX_PASSES: usize = 8;

/// What Kafka may have removed from a topic by compaction or retention.
#[derive(Debug, Clone, Copy, Default)]
pub struct Retention {
    /// Zero if there is no such topic.
    pub partitions: i32,
    /// This is also set if the topic's settings cannot be read.
    pub may_be_compacted: bool,
    /// Set if records have been deleted from the start of the topic. None of them was published later than this.
    pub trimmed_until_millis: Option<i64>,
}

/// Its methods block.
pub struct TopicReader {
    settings: KafkaSettings,
    pub(super) admin: TopicAdmin,
    owners: RefCell<TopicOwners>,
    /// They are created on first use, as a reader that only watches for changed topics needs none.
    consumers: OnceCell<Consumers>,
    timeout: Duration,
}

struct Consumers {
    committed: TopicConsumer,
    /// Only a `read_uncommitted` consumer sees past an open transaction.
    uncommitted: TopicConsumer,
}

impl TopicReader {
    /// `timeout` is how long Kafka may deliver nothing before a read fails.
    pub fn new(settings: KafkaSettings, timeout: Duration) -> Result<Self> {
        Ok(Self {
            admin: TopicAdmin::new(&Clients::new(settings.clone()), tokio::runtime::Handle::current())?,
            owners: RefCell::new(TopicOwners::read_only()),
            consumers: OnceCell::new(),
            settings,
            timeout,
        })
    }

    fn consumers(&self) -> Result<&Consumers> {
        if let Some(consumers) = self.consumers.get() {
            return Ok(consumers);
        }
        let consumer = |isolation| {
            let mut config = self.admin.clients.plain();
            config
                .set("group.id", self.settings.pool_name())
                .set("enable.auto.commit", "false")
                .set("enable.partition.eof", "true")
                .set("auto.offset.reset", "error")
                .set("isolation.level", isolation)
                .set("fetch.wait.max.ms", "10")
                .set("fetch.queue.backoff.ms", "10")
                .set("fetch.max.bytes", FETCH_BYTES)
                .set("receive.message.max.bytes", i32::MAX.to_string())
                .set("queued.max.messages.kbytes", PREFETCH_KILOBYTES)
                .remove("message.max.bytes");
            self.admin.clients.create(&config).map(BackgroundDrop::new)
        };
        let (committed, uncommitted) = (consumer("read_committed")?, consumer("read_uncommitted")?);
        Ok(self.consumers.get_or_init(|| Consumers { committed, uncommitted }))
    }

    /// The name that the sink would ask for.
    pub fn topic_of(&self, destination: &Destination) -> Result<String> {
        self.with_retries(|| self.owners.borrow_mut().topic_of(&self.admin, destination))
    }

    /// The name under which a topic from [`topic_of`](Self::topic_of) exists, and its number of partitions.
    pub fn find(&self, wanted: &str) -> Result<Option<(String, i32)>> {
        self.with_retries(|| self.admin.find(wanted))
    }

    pub fn describe(&self, topic: &str) -> Result<Option<TopicState>> {
        let Some(partitions) = self.with_retries(|| self.admin.partitions(topic))? else { return Ok(None) };
        let config = self.with_retries(|| self.admin.config(topic))?;
        Ok(Some(TopicState {
            partitions,
            may_be_compacted: config.is_none_or(|config| config.is_compacted()),
        }))
    }

    pub fn is_empty(&self, topic: &str) -> Result<bool> {
        Ok(self.offsets(topic)?.iter().all(|(start, end)| start >= end))
    }

    /// Fetches from the end of a partition, which needs the ACL for reading even if the topic is empty.
    pub fn try_to_read(&self, topic: &str) -> Result<()> {
        let reader = &self.consumers()?.uncommitted;
        let cannot_read = |error| self.cannot_read(reader, topic, &error);
        let mut assignment = TopicPartitionList::new();
        let end = Offset::Offset(self.watermarks(reader, topic, 0)?.1);
        assignment.add_partition_offset(topic, 0, end).map_err(cannot_read)?;
        reader.assign(&assignment).map_err(cannot_read)?;
        let began = Instant::now();
        while began.elapsed() < REQUEST_TIMEOUT {
            let polled =
                poll(reader, POLL_INTERVAL, Retry::Transient(&self.settings)).map_err(cannot_read)?;
            if matches!(polled, Polled::Record(_) | Polled::EndOfPartition(_)) {
                return Ok(());
            }
        }
        Err(cannot_read(KafkaError::MessageConsumption(KafkaCode::OperationTimedOut)))
    }

    /// Visits the first record of each partition.
    pub fn read_first(&self, topic: &str, visit: Visit<'_>) -> Result<()> {
        self.pass(topic, &mut self.starts(topic)?, Isolation::Committed, |message| {
            visit(consumed_record(message)).map(ControlFlow::Break)
        })
    }

    pub fn read_ends(&self, topic: &str, visit: Visit<'_>) -> Result<()> {
        let offsets = self.offsets(topic)?.into_iter();
        let (mut starts, mut tails): (Vec<_>, Vec<_>) =
            offsets.map(|(start, end)| (start, start.max(end - LAST_OFFSETS))).unzip();
        self.pass(topic, &mut starts, Isolation::Uncommitted, |message| {
            visit(consumed_record(message)).map(ControlFlow::Break)
        })?;
        self.read_tail(topic, &mut tails, visit)
    }

    /// Visits every record that was committed before this call, unless compaction replaces it with a later one meanwhile.
    pub fn read_once(&self, topic: &str, visit: Visit<'_>) -> Result<EndOffsets> {
        let mut next = self.starts(topic)?;
        self.pass(topic, &mut next, Isolation::Committed, |message| {
            visit(consumed_record(message)).map(ControlFlow::Continue)
        })?;
        Ok(next)
    }

    /// It waits for no transaction, and visits the records of open and aborted ones too.
    pub fn read_tail(&self, topic: &str, next: &mut EndOffsets, visit: Visit<'_>) -> Result<()> {
        self.pass(topic, next, Isolation::Uncommitted, |message| {
            visit(consumed_record(message)).map(ControlFlow::Continue)
        })
    }

    /// Visits at least every record that was committed before this call, in order within each partition.
    pub fn read(&self, topic: &str, visit: Visit<'_>) -> Result<(Retention, EndOffsets)> {
        let Some(TopicState { partitions, may_be_compacted }) = self.describe(topic)? else {
            return Ok(Default::default());
        };
        let mut next = self.starts(topic)?;
        let trimmed = (0..).zip(&next).filter(|&(_, &start)| start > 0);
        let mut first_published = BTreeMap::from_iter(trimmed.map(|(partition, _)| (partition, None)));

        for _ in 0..if may_be_compacted { MAX_PASSES } else { 1 } {
            let began = Instant::now();
            self.pass(topic, &mut next, Isolation::Committed, |message| {
                if let Some(first @ None) = first_published.get_mut(&message.partition()) {
                    *first = message.timestamp().to_millis();
                }
                visit(consumed_record(message)).map(ControlFlow::Continue)
            })?;
            if began.elapsed() < SHORT_PASS {
                break;
            }
        }
        let trimmed_until_millis = first_published.into_values().map(|first| first.unwrap_or(i64::MAX)).max();
        Ok((Retention { partitions, may_be_compacted, trimmed_until_millis }, next))
    }

    fn starts(&self, topic: &str) -> Result<Vec<i64>> {
        Ok(self.offsets(topic)?.into_iter().map(|(start, _)| start).collect())
    }

    /// The start and the end of each partition.
    fn offsets(&self, topic: &str) -> Result<Vec<(i64, i64)>> {
        let partitions = self.with_retries(|| self.admin.partitions(topic))?.unwrap_or(0);
        (0..partitions)
            .map(|partition| self.watermarks(&self.consumers()?.uncommitted, topic, partition))
            .collect()
    }

    /// Reads from the `next` offset of each partition to its present end, or until `visit` breaks for that partition.
    fn pass(
        &self,
        topic: &str,
        next: &mut [i64],
        isolation: Isolation,
        mut visit: impl FnMut(&BorrowedMessage<'_>) -> Result<ControlFlow<()>>,
    ) -> Result<()> {
        let reader = match isolation {
            Isolation::Committed => &self.consumers()?.committed,
            Isolation::Uncommitted => &self.consumers()?.uncommitted,
        };
        let cannot_read = |error| self.cannot_read(reader, topic, &error);
        let (mut ends, mut assignment) = (BTreeMap::new(), TopicPartitionList::new());
        for (partition, from) in (0..).zip(next) {
            let end = match isolation {
                Isolation::Committed => self.settled_end(topic, partition)?,
                Isolation::Uncommitted => self.watermarks(reader, topic, partition)?.1,
            };
            if *from < end {
                let from = Offset::Offset(std::mem::replace(from, end));
                assignment.add_partition_offset(topic, partition, from).map_err(cannot_read)?;
                ends.insert(partition, end);
            }
        }
        reader.assign(&assignment).map_err(cannot_read)?;

        let (mut last_record_at, mut last_error) = (Instant::now(), KafkaCode::OperationTimedOut);
        while !ends.is_empty() {
            match poll(reader, POLL_INTERVAL, Retry::Transient(&self.settings)) {
                Ok(Polled::Record(message)) => match ends.get(&message.partition()) {
                    Some(&end) if message.offset() < end => {
                        if visit(&message)?.is_break() {
                            ends.remove(&message.partition());
                        }
                        last_record_at = Instant::now();
                    }
                    _ => drop(ends.remove(&message.partition())),
                },
                Ok(Polled::EndOfPartition(partition)) => drop(ends.remove(&partition)),
                Err(KafkaError::MessageConsumption(KafkaCode::AutoOffsetReset)) => {
                    return Err(Failure::transient(
                        Code::TopicTruncated,
                        format!("Kafka deleted records of topic {topic} while they were being read"),
                        "try again",
                    )
                    .with_topic(topic));
                }
                Ok(Polled::TimedOut | Polled::Ignored) => {}
                Ok(Polled::Retrying(error)) => last_error = error.rdkafka_error_code().unwrap_or(last_error),
                Err(error) => return Err(cannot_read(error)),
            }
            if last_record_at.elapsed() > self.timeout.max(REQUEST_TIMEOUT) {
                return Err(cannot_read(KafkaError::MessageConsumption(last_error)));
            }
        }
        reader.unassign().map_err(cannot_read)
    }

    /// Waits until every transaction before a partition's present end has ended, and returns that end. An open
    /// transaction hides all records after its first.
    fn settled_end(&self, topic: &str, partition: i32) -> Result<i64> {
        let Consumers { committed, uncommitted } = self.consumers()?;
        let (_, end) = self.watermarks(uncommitted, topic, partition)?;
        let (began, mut throttle) = (Instant::now(), LogThrottle::default());
        while self.watermarks(committed, topic, partition)?.1 < end {
            let cause = format!("a transaction is still open in partition {partition} of topic {topic}");
            if began.elapsed() > self.timeout {
                let fix =
                    "wait for Kafka to time it out; if it stays, see `kafka-transactions.sh find-hanging`";
                return Err(Failure::transient(Code::KafkaTransactionOpen, cause, fix).with_topic(topic));
            }
            if began.elapsed() > LONG_TRANSACTION && throttle.is_due() {
                info!(code = %Code::KafkaTransactionOpen, topic, partition, "{cause}; waiting for it to end");
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(end)
    }

    fn watermarks(
        &self,
        reader: &BaseConsumer<ClientEvents>,
        topic: &str,
        partition: i32,
    ) -> Result<(i64, i64)> {
        self.with_retries(|| {
            let watermarks = reader.fetch_watermarks(topic, partition, REQUEST_TIMEOUT);
            watermarks.map_err(|error| self.cannot_read(reader, topic, &error))
        })
    }

    /// Retries transient failures, because a change of leader must not undo hours of scanning.
    fn with_retries<T>(&self, request: impl Fn() -> Result<T>) -> Result<T> {
        let began = Instant::now();
        loop {
            match request() {
                Err(failure) if failure.is_transient() && began.elapsed() < self.timeout => {
                    std::thread::sleep(POLL_INTERVAL)
                }
                outcome => return outcome,
            }
        }
    }

    fn cannot_read(&self, reader: &BaseConsumer<ClientEvents>, topic: &str, error: &KafkaError) -> Failure {
        reader.context().explain(&self.settings, &format!("read topic {topic}"), error)
    }
}
