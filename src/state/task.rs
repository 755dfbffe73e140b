//! What a checkpoint holds besides its positions, once a pool has split the stream by shard.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::CONFIG_SHARD;
use super::snapshot::{CollectionSelector, MigratedChunks, SnapshotPurpose};
use crate::event::Timestamp;

/// The slot of the root task. That task reads all shards until the stream is split, and afterwards only the config
/// server.
pub const ROOT_SLOT: i32 = 0;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    /// Distinguishes the tasks of this split from those that an earlier split left in the topic.
    #[serde(rename = "division")]
    pub epoch: String,
    pub shard: String,
    /// The daemon to which the consumer group assigns this partition of the pool's topic runs the task.
    pub slot: i32,
    /// The task has made jobs of the snapshot requests before this offset of the checkpoint topic.
    #[serde(rename = "heard")]
    pub request_offset: i64,
    /// The latest migration barrier that the task has reached. It has published all changes before that time, and
    /// recorded its snapshot handoffs.
    #[serde(rename = "arrived", default, skip_serializing_if = "Option::is_none")]
    pub barrier: Option<Timestamp>,
    #[serde(rename = "bequests", default, skip_serializing_if = "Vec::is_empty")]
    pub handoffs: Vec<SnapshotHandoff>,
    /// In the root task, the shards for which it has written a first checkpoint, so that the loss of one is noticed.
    #[serde(rename = "founded", default, skip_serializing_if = "BTreeSet::is_empty")]
    pub spawned: BTreeSet<String>,
    /// In the root task, whether the tasks are being merged, so that none may start.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub closed: bool,
    /// In the root task, the hold that it asks for. In any other, its answer to that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub hold: Option<Hold>,
    /// In the root task, the shard and number of each sweep that it has taken on, until that shard's task forgets it.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub taken_sweeps: BTreeSet<(String, u32)>,
    /// A topic has got more partitions, of which only a new session's producer is sure to know.
    #[serde(skip)]
    pub needs_new_session: bool,
}

/// While it lasts, only the root task publishes anything of this collection.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    pub number: u32,
    pub collection: String,
    /// The task has published no change of the collection that is later.
    pub at: Timestamp,
}

/// Documents that migrated away from a shard before its task had snapshotted them, so that the recipient must do so.
/// The donor keeps the handoff until every recipient has passed the migration barrier.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotHandoff {
    pub at: Timestamp,
    /// `None` for every shard.
    #[serde(rename = "heir")]
    pub recipient: Option<String>,
    #[serde(rename = "wanted")]
    pub selector: CollectionSelector,
    pub only: Option<MigratedChunks>,
    #[serde(default, skip_serializing_if = "SnapshotPurpose::is_default")]
    pub purpose: SnapshotPurpose,
}

impl Task {
    pub fn root(epoch: String) -> Self {
        Self {
            epoch,
            shard: CONFIG_SHARD.to_owned(),
            slot: ROOT_SLOT,
            request_offset: 0,
            barrier: None,
            handoffs: Vec::new(),
            spawned: BTreeSet::new(),
            closed: false,
            hold: None,
            taken_sweeps: BTreeSet::new(),
            needs_new_session: false,
        }
    }

    pub fn is_root(&self) -> bool {
        self.shard == CONFIG_SHARD
    }
}

impl SnapshotHandoff {
    pub fn is_for(&self, shard: &str) -> bool {
        self.recipient.as_ref().is_none_or(|recipient| recipient == shard)
    }
}
