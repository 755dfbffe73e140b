//! The identity of a replica set, and the stream's position in each shard.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::event::{GlobalPosition, NO_SHARD, Position, ShardId, Timestamp};
use crate::oplog::ShardChange;

/// The config server's name as a shard. Its oplog is read even if it holds no user data, because that oplog records
/// changes of shards.
pub const CONFIG_SHARD: &str = "config";

/// What tells one replica set from another. Host names play no part.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SetIdentity {
    pub name: String,
    /// `replicaSetId`, if the account may read it. It changes when a replica set is rebuilt.
    pub id: Option<String>,
}

impl SetIdentity {
    pub fn is_same_as(&self, other: &Self) -> bool {
        match (&self.id, &other.id) {
            (Some(mine), Some(theirs)) => mine == theirs,
            _ => self.name == other.name,
        }
    }
}

impl fmt::Display for SetIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "replica set {:?}", self.name)?;
        self.id.iter().try_for_each(|id| write!(f, " (id {id})"))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShardAddress {
    pub name: String,
    /// `SET/HOST:PORT,...`. A stored one is used only for a shard that the cluster no longer lists.
    pub hosts: String,
}

impl ShardAddress {
    pub fn is_config(&self) -> bool {
        self.name == CONFIG_SHARD
    }

    pub fn set_name(&self) -> &str {
        self.hosts.split('/').next().unwrap_or_default()
    }
}

impl fmt::Display for ShardAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_config() { f.write_str("the config server") } else { write!(f, "shard {:?}", self.name) }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ShardPosition {
    pub set: SetIdentity,
    pub shard: Option<ShardAddress>,
    pub shard_id: ShardId,
    pub position: Position,
}

impl ShardPosition {
    pub fn new(set: SetIdentity, shard: Option<ShardAddress>, position: Position) -> Self {
        let shard_id = shard.as_ref().map_or(NO_SHARD, |shard| ShardId::of(&shard.name));
        Self { set, shard, shard_id, position }
    }

    /// A position in a shard that no session has connected to yet, so that the id of its replica set is unknown.
    pub fn in_new_shard(shard: ShardAddress, position: Position) -> Self {
        Self::new(SetIdentity { name: shard.set_name().to_owned(), id: None }, Some(shard), position)
    }

    /// Whether this position is in the replica set that identifies the deployment: the only one, or the config server.
    pub fn identifies_deployment(&self) -> bool {
        self.shard.as_ref().is_none_or(ShardAddress::is_config)
    }

    pub fn shard_name(&self) -> Option<&str> {
        self.shard.as_ref().map(|shard| shard.name.as_str())
    }

    pub fn is_in(&self, shard: &str) -> bool {
        self.shard_name() == Some(shard)
    }

    pub fn global_position(&self) -> GlobalPosition {
        GlobalPosition { shard: self.shard_id, position: self.position }
    }
}

/// Where a source resumes. It is the part of a checkpoint that moves with every batch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResumePoint {
    pub shards: Vec<ShardPosition>,
    /// Every cross-shard transaction that is still open was prepared at this time or later.
    pub prepared_since: Option<Timestamp>,
}

impl ResumePoint {
    /// The latest time that every shard has passed.
    pub fn reached(&self) -> Timestamp {
        self.shards.iter().map(|shard| shard.position.reached()).min().unwrap_or_default()
    }

    /// The point at `place`, which must not lie before this one. A shard that is beyond it already stays where it is,
    /// as it can be after a pool's tasks have been merged.
    pub fn advanced_to(&self, place: GlobalPosition) -> Self {
        let mut advanced = self.clone();
        for ShardPosition { shard_id, position, .. } in &mut advanced.shards {
            let there = place.in_shard(*shard_id);
            // Another shard keeps a position that names an entry, which is the better proof that no history is lost.
            if *shard_id == place.shard || there.reached() > position.reached() {
                *position = position.or_later(there);
            }
        }
        advanced
    }

    /// The resume point after a shard was added or removed. This point must lie just before `time`, at which the config
    /// server logged the change.
    pub fn after_shard_change(mut self, time: Timestamp, change: ShardChange) -> Self {
        match change {
            ShardChange::Added { name, hosts } => self
                .shards
                .push(ShardPosition::in_new_shard(ShardAddress { name, hosts }, Position::Time { ts: time })),
            ShardChange::Removed { name } => self.shards.retain(|shard| !shard.is_in(&name)),
        }
        self.shards
            .iter_mut()
            .filter(|it| it.identifies_deployment())
            .for_each(|config| config.position.pass(time));
        self
    }
}
