//! Several daemons that share one stream. Each runs the tasks of whichever slots Kafka's consumer group assigns to it.
//!
//! A slot is a partition of the pool's topic. Slot 0 has the root task, which reads the whole stream or, once
//! `--pool shards` has split that, only the config server. Each shard is then a task of its own, in the slot that its
//! checkpoint names. What is stored of tasks is in `state/task.rs` and `state/table.rs`.

mod barrier;
mod coordinator;
mod daemon;
mod delivered;
mod hold;
mod member;
mod record_key;
mod requests;
mod supervisor;
mod task_output;

pub use self::daemon::{PoolDaemon, daemon_name};
pub use self::member::PoolMember;
pub use self::record_key::check_record_key;
