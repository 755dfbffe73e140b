//! The sink: producing records, and handling those that Kafka rejects.

mod first_records;
mod kafka_sink;
mod producer;
mod rejection;
mod topic_cache;

pub use self::kafka_sink::{KafkaSink, SharedSinkState};
pub use self::producer::RecordProducer;
