//! Finds out which record Kafka rejects, and why.
//!
//! A broker rejects a whole batch, and the producer then stops. What the failure shows is kept for the next session,
//! which resumes from the checkpoint and so knows the record at fault before it sends that record again.
//!
//! Invariant: a record counts as rejected only if the broker rejected it in a batch of its own. Otherwise batches are
//! made smaller, or the suspects are sent alone. The knowledge is held only in memory, and after a crash the same
//! records fail in the same way again.

use std::collections::{HashMap, HashSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use rdkafka::error::RDKafkaErrorCode as KafkaCode;

use super::batching::Batching;
use super::topic_cache::Topic;
use crate::code::Code;
use crate::event::EventId;
use crate::failure::{Failure, Result};
use crate::format::avro;
use crate::format::key::abridged;
use crate::kafka::client::Undelivered;
use crate::kafka::wire;
use crate::sink::{Record, TopicUse};

/// No broker is assumed to limit requests to less than this, so a connection that is lost with fewer bytes in flight
/// counts as an outage.
pub const MIN_REQUEST_LIMIT: usize = 64 << 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    TooLargeForClient,
    TooLargeForTopic {
        limit: Option<usize>,
    },
    TooLargeForSegment,
    TooLargeForRequest {
        limit: Option<usize>,
    },
    Invalid,
    /// The document of an outbox has chosen it.
    NoSuchPartition(i32),
    TimestampOutOfRange,
}

/// How the producer that failed had sent its records.
pub struct SendConditions {
    /// That of the producer itself. Another task of a pool may since have changed it for later producers.
    pub batching: Batching,
    /// Whether the undelivered record was a suspect, and so the only record in flight.
    pub was_suspect: bool,
    /// The events whose records the broker called invalid.
    pub invalid: Vec<EventId>,
}

/// What earlier sessions have found out about single events. The keys are ids in the form that is the same in every
/// session.
#[derive(Debug, Clone, Default)]
pub struct KnownRejections {
    /// Events that may be at fault. Each is sent alone to find out.
    suspects: HashSet<EventId>,
    rejected: HashMap<EventId, Vec<(Undelivered, Reason)>>,
}

impl KnownRejections {
    pub fn suspects(&self, record: &Record) -> bool {
        self.suspects.contains(&record.id.without_read_time())
    }

    /// A smaller record of the same event is not rejected: it is a tombstone, or a snapshot event of a document that
    /// has changed since.
    pub fn reason_to_reject(&self, record: &Record, topic: &str) -> Option<Reason> {
        let mut rejections = self.rejected.get(&record.id.without_read_time())?.iter();
        rejections
            .find(|(known, _)| known.topic == topic && known.bytes <= record.size())
            .map(|&(_, reason)| reason)
    }
}

/// The tasks of a pool share this, so each task forgets only the events that it has dealt with itself.
#[derive(Debug)]
pub struct Rejections {
    batching: Batching,
    known: KnownRejections,
}

impl Rejections {
    pub fn new(batching: Batching) -> Self {
        Self { batching, known: KnownRejections::default() }
    }

    /// For the next producer.
    pub fn batching(&self) -> Batching {
        self.batching
    }

    pub fn fit_batches_to(&mut self, limit: usize) {
        self.batching.batch_bytes = self.batching.batch_bytes.min(limit.max(1));
    }

    /// Returns whether anything was learnt that makes the next session behave differently.
    pub fn learn(&mut self, undelivered: &Undelivered, sent: SendConditions) -> bool {
        let had_own_batch = sent.was_suspect || undelivered.bytes >= sent.batching.batch_bytes;
        let reason = match undelivered.code {
            KafkaCode::MessageSizeTooLarge if had_own_batch => Reason::TooLargeForTopic { limit: None },
            KafkaCode::MessageBatchTooLarge if had_own_batch => Reason::TooLargeForSegment,
            KafkaCode::MessageSizeTooLarge | KafkaCode::MessageBatchTooLarge => {
                self.fit_batches_to(sent.batching.batch_bytes / 4);
                return true;
            }
            _ if undelivered.has_refused_codec() && sent.batching.has_default_codec => {
                self.batching.has_default_codec = false;
                return true;
            }
            KafkaCode::InvalidRecord if had_own_batch => Reason::Invalid,
            // Not every broker says which record of a batch is the invalid one.
            KafkaCode::InvalidRecord => return self.suspect(sent.invalid),
            KafkaCode::BrokerTransportFailure
                if sent.was_suspect && undelivered.bytes > MIN_REQUEST_LIMIT =>
            {
                Reason::TooLargeForRequest { limit: None }
            }
            // An outage looks the same. But the next session commits a checkpoint before it sends the suspect, and so
            // shows that smaller requests get through.
            KafkaCode::BrokerTransportFailure if had_own_batch => return self.suspect(undelivered.id),
            KafkaCode::BrokerTransportFailure => {
                self.fit_batches_to((sent.batching.batch_bytes / 4).max(MIN_REQUEST_LIMIT));
                return true;
            }
            _ => return false,
        };
        let Some(id) = undelivered.id else { return false };
        self.known.rejected.entry(id.without_read_time()).or_default().push((undelivered.clone(), reason));
        true
    }

    pub fn known(&self) -> KnownRejections {
        self.known.clone()
    }

    /// Call this when Kafka has accepted the event.
    pub fn clear_suspect(&mut self, id: EventId) {
        self.known.suspects.remove(&id.without_read_time());
    }

    /// Call this when the event's dead letter is committed, so that the event will not be sent again.
    pub fn forget(&mut self, id: EventId) {
        self.clear_suspect(id);
        self.known.rejected.remove(&id.without_read_time());
    }

    /// Returns whether `ids` had any event.
    fn suspect(&mut self, ids: impl IntoIterator<Item = EventId>) -> bool {
        let ids = Vec::from_iter(ids.into_iter().map(EventId::without_read_time));
        self.known.suspects.extend(&ids);
        !ids.is_empty()
    }
}

pub struct RejectedRecord<'a> {
    pub record: &'a Record,
    pub key: &'a [u8],
    pub value: &'a [u8],
    pub topic: &'a str,
    pub reason: Reason,
}

impl RejectedRecord<'_> {
    fn shown_key(&self) -> String {
        abridged(avro::read_key_text(self.key).map_or(self.key, str::as_bytes))
    }

    fn reason(&self) -> String {
        match self.reason {
            Reason::TooLargeForClient => "it is larger than the client's message.max.bytes".to_owned(),
            Reason::TooLargeForTopic { limit: Some(limit) } => {
                format!("it is larger than the topic's limit of {limit} bytes")
            }
            Reason::TooLargeForTopic { limit: None } => "it is larger than the topic's limit".to_owned(),
            Reason::TooLargeForSegment => "it is larger than a segment of the topic's log".to_owned(),
            Reason::TooLargeForRequest { limit: Some(limit) } => {
                format!("it is larger than the broker's limit of {limit} bytes for a request")
            }
            Reason::TooLargeForRequest { limit: None } => {
                "the broker closes the connection each time it is sent, as it does for a request above its limit".to_owned()
            }
            Reason::Invalid => "the broker found it invalid".to_owned(),
            Reason::NoSuchPartition(partition) => format!("the topic has no partition {partition}"),
            Reason::TimestampOutOfRange => "its timestamp is further from now than the topic allows".to_owned(),
        }
    }

    pub fn cause(&self) -> String {
        let Self { record, topic, .. } = self;
        format!(
            "Kafka rejects the {} of {} in {:?} (event {}, {} bytes) for topic {topic}: {}",
            record.operation,
            self.shown_key(),
            record.destination.namespace,
            record.id,
            wire::size(record),
            self.reason()
        )
    }

    fn code(&self) -> Code {
        match self.reason {
            Reason::Invalid | Reason::NoSuchPartition(_) => Code::RecordRejected,
            Reason::TimestampOutOfRange => Code::RecordTimestampRejected,
            _ => Code::RecordTooLarge,
        }
    }

    pub fn stop(&self) -> Failure {
        let needed = wire::size(self.record);
        let remedy = match self.reason {
            Reason::TooLargeForClient => {
                format!("raise --kafka-option message.max.bytes to at least {needed}")
            }
            Reason::TooLargeForTopic { .. } => format!(
                "raise max.message.bytes of topic {} to at least {needed} (for new topics: --topic-option \
                 max.message.bytes=N)",
                self.topic
            ),
            Reason::TooLargeForSegment => {
                format!("raise segment.bytes of topic {} to at least {needed}", self.topic)
            }
            Reason::TooLargeForRequest { .. } => format!(
                "raise socket.request.max.bytes on the brokers to at least {}",
                needed + wire::REQUEST_OVERHEAD
            ),
            Reason::NoSuchPartition(partition) => {
                format!("give topic {} more than {partition} partitions", self.topic)
            }
            Reason::TimestampOutOfRange => {
                format!("raise message.timestamp.after.max.ms or .before.max.ms of topic {}", self.topic)
            }
            Reason::Invalid => "find the rule that it breaks in the broker's log, relax that".to_owned(),
        };
        Failure::fatal(
            self.code(),
            self.cause(),
            format!("{remedy} and restart; or set --dead-letter-topic to note such events and go on"),
        )
        .with_ns(&*self.record.destination.namespace)
        .with_topic(self.topic)
        .with_event(self.record.id.to_string())
    }

    /// A dead letter says which event is missing, and holds nothing of the document but its key. A message of an outbox
    /// is kept whole, as its document has most likely been deleted. Fails if the letter does not fit `dead_letters`.
    pub fn dead_letter(&self, dead_letters: &Topic) -> Result<Vec<u8>> {
        let Self { record, topic, .. } = self;
        let too_large = |needed: usize| {
            let fix = format!(
                "raise max.message.bytes of topic {} to at least {needed}, and restart",
                dead_letters.name
            );
            let cause = format!("{}, and its dead letter does not fit either", self.cause());
            Failure::fatal(Code::RecordTooLarge, cause, fix).with_topic(&dead_letters.name)
        };
        // It is the dead letter of an outbox document that cannot be routed.
        if *topic == dead_letters.name {
            return Err(too_large(wire::size(record)));
        }
        let mut letter = serde_json::json!({
            "position": record.id.to_string(),
            "operationType": record.operation,
            "namespace": record.destination.namespace,
            "key": self.shown_key(),
            "topic": topic,
            "size": wire::size(record),
            "reason": self.reason(),
        });
        if let TopicUse::Outbox { .. } = record.destination.topic_use {
            let [key, value] = [self.key, self.value].map(|bytes| BASE64_STANDARD.encode(bytes));
            letter["message"] = serde_json::json!({ "key": key, "value": value });
        }
        let letter = letter.to_string().into_bytes();
        let needed = letter.len() + wire::size(record) - record.size();
        match dead_letters.record_limit {
            Some(limit) if needed > limit => Err(too_large(needed)),
            _ => Ok(letter),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::event::ShardId;
    use crate::event::Timestamp;
    use crate::route::Placement;
    use crate::sink::Destination;

    const BATCH_BYTES: usize = 1_000_000;
    const BATCHING: Batching = Batching { batch_bytes: BATCH_BYTES, has_default_codec: true };

    fn record(seconds: u32, bytes: usize) -> Record {
        let destination = Destination::other("optail", "t".to_owned());
        Record {
            id: EventId::of_change(Timestamp::new(seconds, 0), ShardId(seconds), 0),
            operation: "insert",
            destination: Arc::new(destination),
            placement: Placement::ByKey,
            is_moved: false,
            key: 0..0,
            value: 0..bytes,
            extras: None,
        }
    }

    fn fail(rejections: &mut Rejections, record: &Record, code: KafkaCode) {
        let undelivered =
            Undelivered { code, topic: "t".to_owned(), bytes: record.size(), id: Some(record.id) };
        let was_suspect = rejections.known.suspects(record);
        assert!(
            rejections
                .learn(&undelivered, SendConditions { batching: BATCHING, was_suspect, invalid: vec![] })
        );
    }

    #[test]
    fn one_tasks_dead_letter_leaves_the_rejection_of_a_task_that_is_behind() {
        let (mut rejections, behind, ahead) =
            (Rejections::new(BATCHING), record(1, 2_000_000), record(2, 2_000_000));
        fail(&mut rejections, &behind, KafkaCode::MessageSizeTooLarge);
        fail(&mut rejections, &ahead, KafkaCode::MessageSizeTooLarge);
        rejections.forget(ahead.id);
        assert_eq!(rejections.known.reason_to_reject(&ahead, "t"), None);
        assert!(rejections.known.reason_to_reject(&behind, "t").is_some());
        assert_eq!(rejections.known.reason_to_reject(&behind, "another"), None);
        assert_eq!(rejections.known.reason_to_reject(&behind.tombstone(), "t"), None);
    }

    #[test]
    fn a_record_is_not_blamed_for_its_batch_because_another_task_has_lowered_the_batch_size() {
        let (mut rejections, innocent) = (Rejections::new(BATCHING), record(1, 300_000));
        rejections.fit_batches_to(100_000);
        fail(&mut rejections, &innocent, KafkaCode::MessageSizeTooLarge);
        assert_eq!(rejections.known.reason_to_reject(&innocent, "t"), None);
    }

    #[test]
    fn a_lost_connection_is_blamed_only_on_a_large_record_and_only_the_second_time() {
        let (mut rejections, small, large) =
            (Rejections::new(BATCHING), record(1, 1000), record(2, 2_000_000));
        for expected in [None, Some(Reason::TooLargeForRequest { limit: None })] {
            fail(&mut rejections, &small, KafkaCode::BrokerTransportFailure);
            fail(&mut rejections, &large, KafkaCode::BrokerTransportFailure);
            assert_eq!(rejections.known.reason_to_reject(&small, "t"), None);
            assert_eq!(rejections.known.reason_to_reject(&large, "t"), expected);
        }
    }
}
