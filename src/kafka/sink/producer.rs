//! A producer that bounds its unconfirmed bytes, and knows when all of them are confirmed.
//!
//! Invariant: no record lands in a partition after an earlier record for that partition has failed. The producer is
//! idempotent, never times a record out, and stops at the first rejection; see also `first_records.rs`. A
//! transactional producer aborts instead.

use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as KafkaCode};
use rdkafka::message::OwnedHeaders;
use rdkafka::producer::{BaseRecord, Producer, PurgeConfig, ThreadedProducer};
use tokio::time::Instant;
use tracing::{info, warn};

use super::batching::{Batching, window_bytes};
use super::first_records::FirstRecords;
use super::rejection::MIN_REQUEST_LIMIT;
use crate::code::Code;
use crate::event::EventId;
use crate::failure::{Failure, Result};
use crate::kafka::client::{
    BackgroundDrop, ClientEvents, Clients, ConnectionError, ProduceRetries, REQUEST_TIMEOUT, SignedIn,
    Undelivered,
};
use crate::route::KeyHash;
use crate::runtime::LogThrottle;
use crate::sink::AgeNote;

const STALL_WARNING_TIME: Duration = Duration::from_secs(5);
/// A quick commit can be followed by slower writes, and librdkafka's own backoff is 20 ms.
const MIN_PAUSE_AFTER_COMMIT: Duration = Duration::from_millis(2);
const MAX_PAUSE_AFTER_COMMIT: Duration = Duration::from_millis(10);

pub struct Outgoing<'a> {
    pub topic: &'a str,
    pub partition: Partition,
    pub key: Option<&'a [u8]>,
    /// `None` for a tombstone.
    pub value: Option<&'a [u8]>,
    pub headers: Option<OwnedHeaders>,
    /// `None` for now.
    pub timestamp: Option<i64>,
}

impl<'a> Outgoing<'a> {
    pub fn new(topic: &'a str, partition: Partition, key: &'a [u8], value: &'a [u8]) -> Self {
        Self { topic, partition, key: Some(key), value: Some(value), headers: None, timestamp: None }
    }
}

#[derive(Clone, Copy)]
pub enum Partition {
    Given(i32),
    /// The producer lets the key decide. `count` is how many partitions the topic was last seen to have.
    ByKey {
        count: i32,
    },
}

pub enum ProduceError {
    /// Nothing was sent, and the producer can still be used.
    TooLargeForClient,
    Undelivered(Box<Undelivered>),
    Failed(Failure),
}

impl From<Failure> for ProduceError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub struct RecordProducer {
    clients: Clients,
    producer: BackgroundDrop<SignedIn<ThreadedProducer<ClientEvents>>>,
    pub batching: Batching,
    /// A sender that reaches this many unconfirmed bytes waits until a quarter of them is confirmed.
    window_bytes: usize,
    transactional: bool,
    /// By then the last transaction's markers are likely to have been written.
    next_transaction_at: Instant,
    in_transaction: bool,
    /// Nothing has been sent since the last successful commit.
    is_committed: bool,
    first_records: FirstRecords,
    /// As of the last [`note_time`](Self::note_time) or wait. To read the clock for each record would be slow.
    now: Instant,
}

impl RecordProducer {
    pub fn new(clients: &Clients, transactional_id: Option<&str>, batching: Batching) -> Result<Self> {
        let mut config = clients.plain();
        config.set("enable.idempotence", "true").set("acks", "all").set("partitioner", "murmur2_random");
        batching.apply(clients, &mut config);
        let debug_contexts =
            Vec::from_iter(clients.debug_contexts().into_iter().chain([ProduceRetries::DEBUG_CONTEXT]));
        config.set("debug", debug_contexts.join(",")).set_log_level(RDKafkaLogLevel::Debug);
        if let Some(id) = transactional_id {
            config.set("transactional.id", id);
        } else {
            // Without these, a record could time out or be rejected while later records land.
            config.set("message.timeout.ms", "0").set("enable.gapless.guarantee", "true");
        }
        let producer = clients.create::<ThreadedProducer<_>>(&config)?;
        // librdkafka asks for a producer id every half second, or as soon as a broker that it knows from metadata
        // answers. The first request reaches only the bootstrap address, so a second one is needed to save that wait.
        let ask =
            || producer.client().fetch_metadata(Some(&clients.settings.checkpoint_topic), REQUEST_TIMEOUT);
        drop(ask().and_then(|_| ask()));
        Ok(Self {
            clients: clients.clone(),
            producer: BackgroundDrop::new(producer),
            batching,
            window_bytes: window_bytes(clients),
            next_transaction_at: Instant::now(),
            now: Instant::now(),
            transactional: transactional_id.is_some(),
            in_transaction: false,
            is_committed: false,
            first_records: FirstRecords::default(),
        })
    }

    /// Call this before each run of records.
    pub fn note_time(&mut self, now: Instant) {
        self.now = now;
    }

    /// The events whose records the broker has called invalid.
    pub fn invalid_events(&self) -> Vec<EventId> {
        self.producer.context().reports().invalid.clone()
    }

    /// The ages of the partitions that have got their very first record since the last call.
    pub fn take_ages(&self) -> Vec<AgeNote> {
        std::mem::take(&mut self.producer.context().reports().ages)
    }

    pub fn is_transactional(&self) -> bool {
        self.transactional
    }

    /// Ends any transaction that an earlier producer of this stream left open, and shuts that producer out.
    pub fn fence_others(&self) -> Result<()> {
        self.producer
            .init_transactions(3 * REQUEST_TIMEOUT)
            .map_err(|error| self.explain("start transactions", &error))
    }

    pub fn send(&mut self, outgoing: Outgoing<'_>) -> Result<(), ProduceError> {
        self.is_committed = false;
        if self.transactional && !self.in_transaction {
            std::thread::sleep(self.next_transaction_at.saturating_duration_since(Instant::now()));
            self.producer.begin_transaction().map_err(|error| self.explain("begin a transaction", &error))?;
            self.in_transaction = true;
        }
        if !self.transactional {
            self.await_first_record(&outgoing)?;
        }
        if self.producer.context().unconfirmed_bytes() > self.window_bytes {
            self.wait_until_at_most(self.window_bytes / 4 * 3)?;
        }
        let Outgoing { topic, partition, key, value, headers, timestamp } = outgoing;
        let bytes = key.unwrap_or_default().len() + value.unwrap_or_default().len();
        let mut record = BaseRecord {
            topic,
            partition: match partition {
                Partition::Given(partition) => Some(partition),
                Partition::ByKey { .. } => None,
            },
            key,
            payload: value,
            timestamp,
            headers,
            delivery_opaque: bytes,
        };
        let mut has_flushed = false;
        loop {
            let context = self.producer.context();
            context.add_unconfirmed(bytes);
            let Err((error, returned)) = self.producer.send(record) else { return Ok(()) };
            context.remove_unconfirmed(bytes);
            match error.rdkafka_error_code() {
                Some(KafkaCode::MessageSizeTooLarge) => return Err(ProduceError::TooLargeForClient),
                Some(KafkaCode::QueueFull) if has_flushed => return Err(queue_too_small(bytes).into()),
                // The flush also reports the failed record that stopped the producer, if there is one.
                code => {
                    self.flush()?;
                    if code != Some(KafkaCode::QueueFull) {
                        return Err(self.explain(&format!("write to topic {topic}"), &error).into());
                    }
                }
            }
            (record, has_flushed) = (returned, true);
        }
    }

    fn await_first_record(&mut self, outgoing: &Outgoing<'_>) -> Result<(), ProduceError> {
        let partition = match outgoing.partition {
            Partition::Given(partition) => partition,
            Partition::ByKey { count } => KeyHash::of(outgoing.key.unwrap_or_default()).partition(count),
        };
        if self.first_records.note_record(outgoing.topic, partition, self.now) {
            self.flush()?;
        }
        Ok(())
    }

    /// Returns once every record sent is confirmed, however long the brokers are away.
    pub fn flush(&mut self) -> Result<(), ProduceError> {
        self.wait_until_at_most(0)?;
        self.first_records.note_flush();
        // A record keeps its place in librdkafka's queue until its delivery report is freed, just after the callback. A
        // commit that finds a record there flushes in steps of 100 ms.
        let deadline = Instant::now() + Duration::from_millis(50);
        while self.producer.in_flight_count() > 0 && Instant::now() < deadline {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Makes all that was sent durable and visible.
    pub fn commit(&mut self) -> Result<(), ProduceError> {
        self.flush()?;
        if std::mem::take(&mut self.in_transaction) {
            // If the outcome is unknown, the checkpoint topic tells it once the next producer has started.
            let (began, committed) = (Instant::now(), self.producer.commit_transaction(3 * REQUEST_TIMEOUT));
            committed.map_err(|error| self.explain("commit a transaction", &error))?;
            // The coordinator answers after one write, and has two more to make: the markers, and the end of the
            // transaction. It refuses a new one until then, which librdkafka tries again only after a long backoff.
            let one_write = began.elapsed().saturating_sub(self.clients.round_trip.0);
            self.next_transaction_at =
                Instant::now() + (2 * one_write).clamp(MIN_PAUSE_AFTER_COMMIT, MAX_PAUSE_AFTER_COMMIT);
        }
        self.is_committed = true;
        Ok(())
    }

    pub fn explain(&self, action: &str, error: &KafkaError) -> Failure {
        self.producer.context().explain(&self.clients.settings, action, error)
    }

    fn wait_until_at_most(&mut self, bytes: usize) -> Result<(), ProduceError> {
        let context = self.producer.context();
        let (began, mut throttle) = (Instant::now(), LogThrottle::default());
        let mut has_failed = false;
        loop {
            context.wait_until_at_most(bytes, Duration::from_millis(200));
            let settled = context.unconfirmed_bytes() <= bytes;
            if let Some(topic) = &context.reports().implicitly_confirmed {
                return Err(not_confirmed(topic).into());
            }
            let failed =
                context.reports().undelivered.is_some() || self.producer.client().fatal_error().is_some();
            // One more turn lets the report of the record at fault arrive, after the reports of the records that failed
            // with it.
            if failed && (has_failed || context.unconfirmed_bytes() == 0) {
                return Err(self.failure());
            }
            has_failed = failed;
            if settled && !failed {
                if throttle.clear() {
                    info!(code = %Code::KafkaRecovered, "Kafka confirms records again");
                }
                self.now = Instant::now();
                return Ok(());
            }
            if !failed && self.may_exceed_request_limit() {
                return Err(self.fail_largest_record());
            }
            if began.elapsed() >= STALL_WARNING_TIME {
                self.check_authenticated()?;
                if throttle.is_due() {
                    let cause = self.cause_of_stall().map(|cause| format!(" ({cause})")).unwrap_or_default();
                    warn!(
                        code = %Code::KafkaStalled,
                        "waiting for Kafka to confirm records{cause}; the checkpoint stands still and nothing is lost"
                    );
                }
            }
        }
    }

    /// A broker answers a request above its limit by closing the connection, and librdkafka would resend it for ever.
    fn may_exceed_request_limit(&self) -> bool {
        let context = self.producer.context();
        context.unconfirmed_bytes() > MIN_REQUEST_LIMIT && context.reports().retries.keeps_losing_connection()
    }

    /// A purge fails every unconfirmed record, and the largest of them outranks the others as the cause.
    fn fail_largest_record(&self) -> ProduceError {
        self.producer.purge(PurgeConfig::default().queue().inflight());
        self.producer.context().wait_until_at_most(0, REQUEST_TIMEOUT);
        let mut error = self.failure();
        if let ProduceError::Undelivered(largest) = &mut error
            && largest.is_purged()
        {
            largest.code = KafkaCode::BrokerTransportFailure;
        }
        error
    }

    /// librdkafka would retry a wrong password for ever. The failure is transient, because the next session connects
    /// anew and finds out whether it is fatal.
    fn check_authenticated(&self) -> Result<()> {
        if !self
            .producer
            .context()
            .reports()
            .connection_error
            .as_ref()
            .is_some_and(ConnectionError::is_authentication_error)
        {
            return Ok(());
        }
        let failure = self.explain("write to Kafka", &KafkaError::Global(KafkaCode::Authentication));
        Err(Failure::transient(failure.code, failure.cause, failure.fix))
    }

    fn cause_of_stall(&self) -> Option<String> {
        let reports = self.producer.context().reports();
        reports
            .connection_error
            .as_ref()
            .map(|connection_error| connection_error.reason.clone())
            .or_else(|| reports.retries.cause())
    }

    fn failure(&self) -> ProduceError {
        // The records of a fenced producer are only purged, which would not name the cause.
        let is_fenced =
            self.producer.client().fatal_error().is_some_and(|(code, _)| code == KafkaCode::Fenced);
        let undelivered = self.producer.context().reports().undelivered.clone().filter(|_| !is_fenced);
        undelivered.map(|undelivered| ProduceError::Undelivered(Box::new(undelivered))).unwrap_or_else(|| {
            let code = self.producer.client().fatal_error().map_or(KafkaCode::Fatal, |(code, _)| code);
            self.explain("write to Kafka", &KafkaError::MessageProduction(code)).into()
        })
    }
}

impl Drop for RecordProducer {
    fn drop(&mut self) {
        // An open transaction would hold up every `read_committed` consumer until it timed out.
        if self.in_transaction {
            drop(self.producer.abort_transaction(Duration::from_secs(2)));
        }
        // A producer that is closed in the background could still send records, which would land after those of the
        // next producer.
        if !self.is_committed {
            self.producer.close_now();
        }
    }
}

fn not_confirmed(topic: &str) -> Failure {
    Failure::transient(
        Code::KafkaRequestFailed,
        format!("Kafka has refused records for topic {topic} and then taken later ones, so it may lack them"),
        "nothing is needed: they are sent again from the checkpoint",
    )
    .with_topic(topic)
}

fn queue_too_small(bytes: usize) -> Failure {
    Failure::fatal(
        Code::RecordTooLarge,
        format!("a record of {bytes} bytes does not fit the Kafka client's empty queue"),
        "raise or remove --kafka-option queue.buffering.max.kbytes",
    )
}
