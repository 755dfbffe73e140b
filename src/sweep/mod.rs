//! Keeps each topic equal to its collection where the oplog has no deletes to publish: after a drop, a rename, a
//! snapshot, or a change of the topic. It also carries out the repairs of `verify --repair`.
//!
//! A sweep reads a topic for the keys that may be stale, on a thread of its own. The stream then looks those up in
//! MongoDB a page at a time, as of its watermark, and deletes the keys that have no document. What is stored of sweeps
//! is in `state/sweep.rs`, and how a pool's tasks share them is in `state/table_sweeps.rs`.

mod context;
mod earlier_topics;
mod empty_topics;
mod first_start;
mod live_keys;
mod lookup;
mod lost_checkpoint_topic;
mod ownership;
mod page;
mod progress;
mod repair;
mod round;
mod search;
mod stale_keys;
mod sweeper;
mod tail;
mod topic_ages;
mod topic_watch;
mod topics;
mod triggers;

pub use self::context::SweepContext;
pub use self::first_start::{find_lost_checkpoint, seems_first_start};
pub use self::live_keys::{Effect, LastRecord, Put, RecordSorter};
pub use self::lookup::Lookup;
pub use self::lost_checkpoint_topic::{CheckpointTopicAge, FormerTopic, collections_to_refill};
pub use self::ownership::{Ownership, Writer, rename_target};
pub use self::page::SweepPage;
pub use self::sweeper::Sweeper;
pub use self::topic_watch::{OutdatedPlacement, TopicChange, outdated_placements};
pub use self::topics::topics_of;
pub use self::triggers::{owe_for_changes, request_repair, waits_for_snapshots};
