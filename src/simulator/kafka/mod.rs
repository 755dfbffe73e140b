//! The model of Kafka: transactions, the checkpoint topic, and the consumer group.

mod broker;
mod client;
mod group;
mod published;
mod sink;
mod watcher;

pub use self::broker::{KafkaModel, TopicRecord};
pub use self::client::SimKafka;
pub use self::group::SESSION_TIMEOUT;
