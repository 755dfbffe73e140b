//! Kafka: the output, the checkpoint topic, fencing, and the consumer group of a pool.
//!
//! Records go out through one idempotent producer that never gives up on a record and stops at the first one that is
//! rejected, so each partition holds a prefix of the stream. The checkpoint follows its records into a compacted topic:
//! after they are confirmed, or for exactly-once delivery in the same transaction.

mod background_drop;
mod broker_reason;
mod brokers;
mod checkpoint_records;
mod checkpoint_topic;
mod checkpoint_watcher;
mod claim;
mod client;
mod cluster;
mod connectivity;
mod creation;
mod dry_run;
mod error;
mod fencing;
mod group;
mod group_members;
mod librdkafka;
mod output;
mod produce_retries;
mod producer;
mod reader;
mod rejection;
mod sink;
mod topic_cache;
mod topic_owners;
mod topics;
mod wire;

pub use self::brokers::Brokers;
pub use self::checkpoint_watcher::CheckpointWatcher;
pub use self::cluster::{GroupEvent, GroupEvents, KafkaCluster, TableWatcher, transaction_still_open};
pub use self::dry_run::{DryRun, TopicFacts};
pub use self::fencing::{fence_tasks, merge_tasks};
pub use self::group_members::GroupMember;
pub use self::output::KafkaOutput;
pub use self::reader::{Consumed, Extent, TopicReader};
