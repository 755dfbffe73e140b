//! The checkpoint topic: its records, and reading, writing and watching it.

mod ages;
mod claims;
mod placements;
mod records;
mod schemas;
mod topic;
mod watcher;

pub use self::ages::{age_key, apply_age};
pub use self::placements::{NewPlacements, apply_placement, placement_key};
pub use self::records::{NOTE_VALUE, apply_note, checkpoint_headers, checkpoint_key};
pub use self::schemas::{apply_schema, schema_record};
pub use self::topic::{CHECKPOINT_PARTITION, CheckpointTopic, Isolation, POOL_SETTINGS_KEY, TopicConsumer};
pub use self::watcher::{CheckpointWatcher, topic_deleted};
