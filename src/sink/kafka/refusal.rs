//! Records that Kafka will not take.
//!
//! A broker refuses a whole batch, and the producer stops. What is learnt then outlives the producer: when the
//! stream is replayed from its checkpoint, the record at fault is known before it is sent again.

use std::collections::HashMap;

use rdkafka::Message;
use rdkafka::error::RDKafkaErrorCode as Code;
use rdkafka::message::Headers;

use super::wire::{self, ID_HEADER};
use crate::event::EventId;
use crate::failure::Failure;
use crate::format::key::abridged;
use crate::sink::Record;

#[derive(Debug, Clone)]
pub struct Undelivered {
    pub code: Code,
    pub topic: String,
    bytes: usize,
    /// `None` for a checkpoint or a dead letter.
    id: Option<EventId>,
}

impl Undelivered {
    pub fn new(code: Code, bytes: usize, topic: &str, message: &impl Message) -> Self {
        let header =
            message.headers().and_then(|headers| headers.iter().find(|header| header.key == ID_HEADER));
        let id = header.and_then(|header| str::from_utf8(header.value?).ok()).and_then(EventId::parse);
        Self { code, topic: topic.to_owned(), bytes, id }
    }

    /// One refusal fails many records. The largest of those refused outright is the likeliest cause.
    pub fn is_outranked_by(&self, code: Code, bytes: usize) -> bool {
        let rank = |code| match code {
            Code::MessageSizeTooLarge | Code::MessageBatchTooLarge | Code::InvalidRecord => 2,
            Code::PurgeQueue | Code::PurgeInflight | Code::InvalidDifferentRecord => 0,
            _ => 1,
        };
        (rank(code), bytes) > (rank(self.code), self.bytes)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Reason {
    TooLargeForClient,
    TooLargeForTopic { limit: Option<usize> },
    Invalid,
}

#[derive(Debug)]
pub struct Refusals {
    batch_bytes: usize,
    refused: HashMap<EventId, Reason>,
}

impl Refusals {
    pub fn new(batch_bytes: usize) -> Self {
        Self { batch_bytes, refused: HashMap::new() }
    }

    /// The size of the producer's batches. A record at least this large travels alone.
    pub fn batch_bytes(&self) -> usize {
        self.batch_bytes
    }

    /// Returns whether the batches were too large for a topic with this limit.
    pub fn fit_batches_to(&mut self, limit: usize) -> bool {
        let shrunk = limit < self.batch_bytes;
        self.batch_bytes = self.batch_bytes.min(limit.max(1));
        shrunk
    }

    /// Returns whether another attempt will fare differently.
    pub fn learn(&mut self, undelivered: &Undelivered) -> bool {
        let reason = match undelivered.code {
            Code::MessageSizeTooLarge | Code::MessageBatchTooLarge
                if undelivered.bytes < self.batch_bytes =>
            {
                return self.fit_batches_to(self.batch_bytes / 4);
            }
            Code::MessageSizeTooLarge | Code::MessageBatchTooLarge => {
                Reason::TooLargeForTopic { limit: None }
            }
            Code::InvalidRecord => Reason::Invalid,
            _ => return false,
        };
        undelivered.id.is_some_and(|id| self.refused.insert(id.on_any_attempt(), reason).is_none())
    }

    pub fn known(&self) -> HashMap<EventId, Reason> {
        self.refused.clone()
    }

    /// Events up to `id` are committed, and will not be replayed.
    pub fn forget_through(&mut self, id: EventId) {
        self.refused.retain(|refused, _| *refused > id);
    }
}

pub struct Refused<'a> {
    pub record: &'a Record,
    pub key: &'a [u8],
    pub topic: &'a str,
    pub reason: Reason,
}

impl Refused<'_> {
    fn reason(&self) -> String {
        match self.reason {
            Reason::TooLargeForClient => "it is larger than the client's message.max.bytes".to_owned(),
            Reason::TooLargeForTopic { limit: Some(limit) } => {
                format!("it is larger than the topic's limit of {limit} bytes")
            }
            Reason::TooLargeForTopic { limit: None } => "it is larger than the topic's limit".to_owned(),
            Reason::Invalid => "the broker found it invalid".to_owned(),
        }
    }

    pub fn cause(&self) -> String {
        let Self { record, topic, .. } = self;
        format!(
            "Kafka refuses the {} of {} in {:?} (event {}, {} bytes) for topic {topic}: {}",
            record.operation,
            abridged(self.key),
            record.destination.namespace,
            record.id,
            wire::size(record),
            self.reason()
        )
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
            Reason::Invalid => "find the rule that it breaks in the broker's log, relax that".to_owned(),
        };
        Failure::lasting(
            self.cause(),
            format!("{remedy} and restart; or set --dead-letter-topic to note such events and go on"),
        )
    }

    /// It says which event is missing, and holds nothing of the document but its key.
    pub fn dead_letter(&self) -> Vec<u8> {
        let Self { record, topic, .. } = self;
        let letter = serde_json::json!({
            "position": record.id.to_string(),
            "operationType": record.operation,
            "namespace": record.destination.namespace,
            "key": abridged(self.key),
            "topic": topic,
            "size": wire::size(record),
            "reason": self.reason(),
        });
        letter.to_string().into_bytes()
    }
}
