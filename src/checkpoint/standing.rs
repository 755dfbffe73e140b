//! A replica set, and where the stream stands in it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::event::{Cut, NO_SHARD, Position, shard_number};

/// The config server's name as a shard. It is followed even if it is none, as its oplog tells of the others.
pub const CONFIG_SHARD: &str = "config";

/// What tells one replica set from another. Host names play no part.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SetIdentity {
    pub name: String,
    /// `replicaSetId`, if the account may read it. It changes when a set is rebuilt.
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
pub struct Standing {
    pub set: SetIdentity,
    pub shard: Option<ShardAddress>,
    /// Of its shard.
    pub number: u32,
    pub position: Position,
}

impl Standing {
    pub fn new(set: SetIdentity, shard: Option<ShardAddress>, position: Position) -> Self {
        let number = shard.as_ref().map_or(NO_SHARD, |shard| shard_number(&shard.name));
        Self { set, shard, number, position }
    }

    /// In a shard that has not been met yet.
    pub fn in_new_shard(shard: ShardAddress, position: Position) -> Self {
        Self::new(SetIdentity { name: shard.set_name().to_owned(), id: None }, Some(shard), position)
    }

    /// Whether its set is the one that tells this deployment from others: the only one, or the config server.
    pub fn is_anchor(&self) -> bool {
        self.shard.as_ref().is_none_or(ShardAddress::is_config)
    }

    pub fn shard_name(&self) -> Option<&str> {
        self.shard.as_ref().map(|shard| shard.name.as_str())
    }

    pub fn is_in(&self, shard: &str) -> bool {
        self.shard_name() == Some(shard)
    }

    pub fn cut(&self) -> Cut {
        Cut { shard: self.number, position: self.position }
    }
}
