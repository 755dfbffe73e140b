//! Reads a topic of events back, as a `read_committed` consumer does. It joins no group and stores no offset.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as KafkaCode};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{Message, Offset, TopicPartitionList};
use tracing::info;

use super::client::{Clients, Feedback, REQUEST_TIMEOUT};
use super::topic_owners::TopicOwners;
use super::topics::TopicAdmin;
use super::wire::{ID_HEADER, NAMESPACE_HEADER, OPERATION_HEADER};
use crate::code::Code;
use crate::config::KafkaSettings;
use crate::event::EventId;
use crate::failure::{Failure, Result};
use crate::retry::LogThrottle;
use crate::sink::Destination;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Those of a daemon that is well end sooner.
const LONG_TRANSACTION: Duration = Duration::from_secs(1);
const PREFETCH_KILOBYTES: &str = "8192";
const FETCH_BYTES: &str = "8388608";

/// While a compacted topic is read, a record that has just come can displace one that is still to be read. So what has
/// come meanwhile is read too, until a pass is this short or there have been this many.
const SHORT_PASS: Duration = Duration::from_secs(1);
const MAX_PASSES: usize = 8;

/// A record. Those that optail wrote have all three headers.
pub struct Consumed<'a> {
    pub partition: i32,
    pub offset: i64,
    pub key: &'a [u8],
    /// Empty for a tombstone.
    pub value: &'a [u8],
    pub id: Option<EventId>,
    pub operation: Option<&'a [u8]>,
    pub namespace: Option<&'a [u8]>,
}

/// What a topic may have lost by itself.
#[derive(Debug, Clone, Copy, Default)]
pub struct Extent {
    /// Zero if there is no such topic.
    pub partitions: i32,
    /// Also if its settings cannot be read.
    pub may_be_compacted: bool,
    /// If records have been deleted from its beginning: they were published no later than this.
    pub trimmed_until_millis: Option<i64>,
}

/// Its methods block.
pub struct TopicReader {
    settings: KafkaSettings,
    admin: TopicAdmin,
    owners: RefCell<TopicOwners>,
    committed: BaseConsumer<Feedback>,
    /// Only it sees past an open transaction.
    uncommitted: BaseConsumer<Feedback>,
    patience: Duration,
}

impl TopicReader {
    /// `patience` is how long Kafka may give nothing new.
    pub fn new(settings: KafkaSettings, patience: Duration) -> Result<Self> {
        let clients = Clients::new(settings.clone());
        let consumer = |isolation| {
            let mut config = clients.plain();
            config
                .set("group.id", settings.pool_name())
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
            clients.create(&config)
        };
        Ok(Self {
            admin: TopicAdmin::new(&clients, tokio::runtime::Handle::current())?,
            owners: RefCell::new(TopicOwners::read_only()),
            committed: consumer("read_committed")?,
            uncommitted: consumer("read_uncommitted")?,
            settings,
            patience,
        })
    }

    /// The name that the sink would ask for.
    pub fn topic_of(&self, destination: &Destination) -> Result<String> {
        self.patiently(|| self.owners.borrow_mut().topic_of(&self.admin, destination))
    }

    /// Visits at least every record that was committed before this call, in order within each partition.
    /// `wanted` is from [`topic_of`](Self::topic_of).
    pub fn read(&self, wanted: &str, mut visit: impl FnMut(Consumed<'_>) -> Result<()>) -> Result<Extent> {
        let Some((topic, partitions)) = self.patiently(|| self.admin.find(wanted))? else {
            return Ok(Extent::default());
        };
        let config = self.patiently(|| self.admin.config(&topic))?;
        let may_be_compacted = config.is_none_or(|config| config.is_compacted());
        let mut next = BTreeMap::new();
        for partition in 0..partitions {
            next.insert(partition, self.watermarks(&self.uncommitted, &topic, partition)?.0);
        }
        let trimmed = next.iter().filter(|&(_, &start)| start > 0);
        let mut first_published = BTreeMap::from_iter(trimmed.map(|(&partition, _)| (partition, None)));

        for _ in 0..if may_be_compacted { MAX_PASSES } else { 1 } {
            let began = Instant::now();
            self.pass(&topic, &mut next, |message| {
                if let Some(first @ None) = first_published.get_mut(&message.partition()) {
                    *first = message.timestamp().to_millis();
                }
                visit(consumed(message))
            })?;
            if began.elapsed() < SHORT_PASS {
                break;
            }
        }
        let trimmed_until_millis = first_published.into_values().map(|first| first.unwrap_or(i64::MAX)).max();
        Ok(Extent { partitions, may_be_compacted, trimmed_until_millis })
    }

    /// From the `next` offset of each partition to where it now ends.
    fn pass(
        &self,
        topic: &str,
        next: &mut BTreeMap<i32, i64>,
        mut visit: impl FnMut(&BorrowedMessage<'_>) -> Result<()>,
    ) -> Result<()> {
        let cannot_read = |error| self.cannot_read(&self.committed, topic, &error);
        let (mut ends, mut assignment) = (BTreeMap::new(), TopicPartitionList::new());
        for (&partition, from) in next {
            let end = self.settled_end(topic, partition)?;
            if *from < end {
                let from = Offset::Offset(std::mem::replace(from, end));
                assignment.add_partition_offset(topic, partition, from).map_err(cannot_read)?;
                ends.insert(partition, end);
            }
        }
        self.committed.assign(&assignment).map_err(cannot_read)?;

        let (mut heard_at, mut trouble) = (Instant::now(), KafkaCode::OperationTimedOut);
        while !ends.is_empty() {
            match self.committed.poll(POLL_INTERVAL) {
                Some(Ok(message)) => match ends.get(&message.partition()) {
                    Some(&end) if message.offset() < end => {
                        visit(&message)?;
                        heard_at = Instant::now();
                    }
                    _ => drop(ends.remove(&message.partition())),
                },
                Some(Err(KafkaError::PartitionEOF(partition))) => drop(ends.remove(&partition)),
                Some(Err(KafkaError::MessageConsumption(KafkaCode::AutoOffsetReset))) => {
                    return Err(Failure::transient(
                        Code::TopicTruncated,
                        format!("Kafka deleted records of topic {topic} while they were being read"),
                        "try again",
                    )
                    .with_topic(topic));
                }
                // The group is never joined.
                None | Some(Err(KafkaError::MessageConsumption(KafkaCode::GroupAuthorizationFailed))) => {}
                Some(Err(error)) => match cannot_read(error.clone()) {
                    failure if failure.is_transient() => {
                        trouble = error.rdkafka_error_code().unwrap_or(trouble)
                    }
                    failure => return Err(failure),
                },
            }
            if heard_at.elapsed() > self.patience.max(REQUEST_TIMEOUT) {
                return Err(cannot_read(KafkaError::MessageConsumption(trouble)));
            }
        }
        self.committed.unassign().map_err(cannot_read)
    }

    /// Where a partition now ends, once every transaction before that has ended: an open one hides all after it.
    fn settled_end(&self, topic: &str, partition: i32) -> Result<i64> {
        let (_, end) = self.watermarks(&self.uncommitted, topic, partition)?;
        let (began, mut reminder) = (Instant::now(), LogThrottle::default());
        while self.watermarks(&self.committed, topic, partition)?.1 < end {
            let cause = format!("a transaction is still open in partition {partition} of topic {topic}");
            if began.elapsed() > self.patience {
                let fix =
                    "wait for Kafka to time it out; if it stays, see `kafka-transactions.sh find-hanging`";
                return Err(Failure::transient(Code::KafkaTransactionOpen, cause, fix).with_topic(topic));
            }
            if began.elapsed() > LONG_TRANSACTION && reminder.is_due() {
                info!(code = %Code::KafkaTransactionOpen, topic, partition, "{cause}; waiting for it to end");
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(end)
    }

    fn watermarks(&self, reader: &BaseConsumer<Feedback>, topic: &str, partition: i32) -> Result<(i64, i64)> {
        self.patiently(|| {
            let watermarks = reader.fetch_watermarks(topic, partition, REQUEST_TIMEOUT);
            watermarks.map_err(|error| self.cannot_read(reader, topic, &error))
        })
    }

    /// A change of leader must not undo hours of scanning.
    fn patiently<T>(&self, request: impl Fn() -> Result<T>) -> Result<T> {
        let began = Instant::now();
        loop {
            match request() {
                Err(failure) if failure.is_transient() && began.elapsed() < self.patience => {
                    std::thread::sleep(POLL_INTERVAL)
                }
                outcome => return outcome,
            }
        }
    }

    fn cannot_read(&self, reader: &BaseConsumer<Feedback>, topic: &str, error: &KafkaError) -> Failure {
        reader.context().explain(&self.settings, &format!("read topic {topic}"), error)
    }
}

pub(super) fn consumed<'a>(message: &'a BorrowedMessage<'_>) -> Consumed<'a> {
    let header = |name| message.headers()?.iter().find(|header| header.key == name)?.value;
    Consumed {
        partition: message.partition(),
        offset: message.offset(),
        key: message.key().unwrap_or_default(),
        value: message.payload().unwrap_or_default(),
        id: header(ID_HEADER).and_then(|id| EventId::parse(str::from_utf8(id).ok()?)),
        operation: header(OPERATION_HEADER),
        namespace: header(NAMESPACE_HEADER),
    }
}
