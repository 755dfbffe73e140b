//! The transactional outbox: each document that is inserted becomes one record, whose topic, key, headers and value are
//! taken from its fields. The records are those of Debezium's `MongoEventRouter`.

mod message;
mod options;
mod topic;

pub use self::message::{Converters, Message, NotRoutable};
pub use self::options::{AdditionalField, Converter, FieldPlacement, OnUpdate, Outbox};
pub use self::topic::TopicRouter;
