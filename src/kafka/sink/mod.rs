//! The sink: producing records, and handling those that Kafka rejects.

mod batching;
mod first_records;
mod kafka_sink;
mod producer;
mod rejection;
mod topic_cache;

pub use self::batching::Batching;
pub use self::kafka_sink::{KafkaSink, SharedSinkState};
pub use self::producer::RecordProducer;
