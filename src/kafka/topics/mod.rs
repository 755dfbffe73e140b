//! Finding, creating and naming topics, and reading their events back.

mod admin;
mod ages;
mod broker_reason;
mod creation;
mod outbox;
mod owners;
mod published;
mod reader;
mod schema_log;
mod spec;

pub use self::admin::{REQUEST_LIMIT, TopicAdmin, TopicConfig, topic_gone};
pub use self::outbox::OutboxTopics;
pub use self::owners::TopicOwners;
pub use self::published::{KafkaReadBack, KafkaTopics};
pub use self::reader::Retention;
pub use self::spec::TopicSpec;
