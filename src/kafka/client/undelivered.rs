//! A record whose delivery has failed.

use rdkafka::Message;
use rdkafka::error::RDKafkaErrorCode as KafkaCode;
use rdkafka::message::Headers;

use crate::event::EventId;
use crate::kafka::wire::ID_HEADER;

#[derive(Debug, Clone)]
pub struct Undelivered {
    pub code: KafkaCode,
    pub topic: String,
    /// The size of the record's key and value.
    pub bytes: usize,
    /// `None` for a checkpoint or a dead letter.
    pub id: Option<EventId>,
}

impl Undelivered {
    pub fn new(code: KafkaCode, bytes: usize, message: &impl Message) -> Self {
        let header =
            message.headers().and_then(|headers| headers.iter().find(|header| header.key == ID_HEADER));
        let id = header.and_then(|header| str::from_utf8(header.value?).ok()).and_then(EventId::parse);
        Self { code, topic: message.topic().to_owned(), bytes, id }
    }

    /// Whether the producer discarded the record without any answer from a broker.
    pub fn is_purged(&self) -> bool {
        matches!(self.code, KafkaCode::PurgeQueue | KafkaCode::PurgeInflight)
    }

    /// Not every service that speaks Kafka's protocol takes every codec.
    pub fn has_refused_codec(&self) -> bool {
        matches!(self.code, KafkaCode::UnsupportedCompressionType | KafkaCode::UnsupportedForMessageFormat)
    }

    /// One rejection fails many records. The largest of those that the broker itself rejected is the likeliest cause.
    pub fn outranks(&self, other: &Self) -> bool {
        let rank = |code| match code {
            KafkaCode::MessageSizeTooLarge | KafkaCode::MessageBatchTooLarge | KafkaCode::InvalidRecord => 2,
            KafkaCode::PurgeQueue | KafkaCode::PurgeInflight | KafkaCode::InvalidDifferentRecord => 0,
            _ => 1,
        };
        (rank(self.code), self.bytes) > (rank(other.code), other.bytes)
    }
}
