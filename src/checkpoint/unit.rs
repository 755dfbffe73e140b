//! What a checkpoint holds besides its positions, once a pool has divided the stream by shard.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::CONFIG_SHARD;
use crate::event::Timestamp;
use crate::snapshot::{Arrivals, Wanted};

/// The slot of the root unit: the whole stream, or once that is divided, the config server.
pub const ROOT_SLOT: i32 = 0;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Unit {
    /// Tells the units of this division from those that an earlier one left in the topic.
    pub division: String,
    pub shard: String,
    /// Whoever the group gives this partition of the pool's topic runs the unit.
    pub slot: i32,
    /// It has taken on the snapshot requests before this offset of the checkpoint topic.
    pub heard: i64,
    /// Its latest hand-over. All before that is published, and its bequests are made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub arrived: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub bequests: Vec<Bequest>,
    /// Of the root: the shards that it has given a checkpoint, so that the loss of one is noticed.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub founded: BTreeSet<String>,
    /// Of the root: the stream is being made whole again, so no unit may start.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub closed: bool,
}

/// Documents that left a shard before it had copied them. It is kept until every heir has passed the hand-over.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bequest {
    pub at: Timestamp,
    /// `None` for every shard.
    pub heir: Option<String>,
    pub wanted: Wanted,
    pub only: Option<Arrivals>,
}

impl Unit {
    pub fn root(division: String) -> Self {
        Self {
            division,
            shard: CONFIG_SHARD.to_owned(),
            slot: ROOT_SLOT,
            heard: 0,
            arrived: None,
            bequests: Vec::new(),
            founded: BTreeSet::new(),
            closed: false,
        }
    }

    pub fn is_root(&self) -> bool {
        self.shard == CONFIG_SHARD
    }
}

impl Bequest {
    pub fn is_for(&self, shard: &str) -> bool {
        self.heir.as_ref().is_none_or(|heir| heir == shard)
    }
}
