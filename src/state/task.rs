//! What a checkpoint holds besides its positions, once a pool has divided the stream by shard.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::CONFIG_SHARD;
use super::snapshot::{CollectionSelector, MigratedChunks};
use crate::event::Timestamp;

/// The slot of the root unit: the whole stream, or once that is divided, the config server.
pub const ROOT_SLOT: i32 = 0;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Task {
    /// Tells the units of this division from those that an earlier one left in the topic.
    #[serde(rename = "division")]
    pub epoch: String,
    pub shard: String,
    /// Whoever the group gives this partition of the pool's topic runs the unit.
    pub slot: i32,
    /// It has taken on the snapshot requests before this offset of the checkpoint topic.
    #[serde(rename = "heard")]
    pub request_offset: i64,
    /// Its latest hand-over. All before that is published, and its bequests are made.
    #[serde(rename = "arrived", default, skip_serializing_if = "Option::is_none")]
    pub barrier: Option<Timestamp>,
    #[serde(rename = "bequests", default, skip_serializing_if = "Vec::is_empty")]
    pub handoffs: Vec<SnapshotHandoff>,
    /// Of the root: the shards that it has given a checkpoint, so that the loss of one is noticed.
    #[serde(rename = "founded", default, skip_serializing_if = "BTreeSet::is_empty")]
    pub spawned: BTreeSet<String>,
    /// Of the root: the stream is being made whole again, so no unit may start.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub closed: bool,
}

/// Documents that left a shard before it had copied them. It is kept until every heir has passed the hand-over.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotHandoff {
    pub at: Timestamp,
    /// `None` for every shard.
    #[serde(rename = "heir")]
    pub recipient: Option<String>,
    #[serde(rename = "wanted")]
    pub selector: CollectionSelector,
    pub only: Option<MigratedChunks>,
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
