//! Kafka: the output, the checkpoint topic, fencing, and the consumer group of a pool.
//!
//! Records go out through one idempotent producer that never gives up on a record and stops at the first one that is
//! rejected, so each partition holds a prefix of the stream. The checkpoint follows its records into a compacted topic:
//! after they are confirmed, or for exactly-once delivery in the same transaction.

mod brokers;
mod checkpoint;
mod claim;
mod client;
mod cluster;
mod dry_run;
mod fencing;
mod group;
mod librdkafka;
mod output;
mod sink;
mod topics;
mod wire;

pub use self::brokers::Brokers;
pub use self::checkpoint::CheckpointWatcher;
pub use self::claim::MAX_TIME_UNCHECKED;
pub use self::cluster::{GroupEvent, GroupEvents, KafkaCluster, TableWatcher, transaction_still_open};
pub use self::dry_run::{DryRun, TopicFacts};
pub use self::fencing::{fence_tasks, merge_tasks};
pub use self::group::GroupMember;
pub use self::output::KafkaOutput;
pub use self::topics::{KafkaReadBack, KafkaTopics, Retention};

// For the models in the simulator.
#[cfg(test)]
pub use self::cluster::{CheckpointTopicSink, Claim, ClaimStatus, LatestCheckpoint, View};
