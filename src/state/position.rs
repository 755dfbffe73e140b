//! The identity of a replica set, and the stream's position in each shard.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::event::{GlobalPosition, MONGOS, NO_SHARD, Position, ShardId, Timestamp};
use crate::oplog::ShardChange;
use crate::order::Write;

/// The config server's name as a shard. Its oplog is read even if it holds no user data, because that oplog records
/// changes of shards.
pub const CONFIG_SHARD: &str = "config";

/// No replica set's name has a slash.
const BEHIND_MONGOS: &str = "/mongos";

/// What tells one replica set from another. Host names play no part.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SetIdentity {
    pub name: String,
    /// `replicaSetId`, if the account may read it. It changes when a replica set is rebuilt.
    pub id: Option<String>,
}

impl SetIdentity {
    /// Stands for the config server of a cluster that has been reached through `mongos` alone.
    pub fn behind_mongos() -> Self {
        Self { name: BEHIND_MONGOS.to_owned(), id: None }
    }

    pub fn is_known(&self) -> bool {
        self.name != BEHIND_MONGOS
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        match (&self.id, &other.id) {
            (Some(mine), Some(theirs)) => mine == theirs,
            _ => self.name == other.name,
        }
    }
}

impl fmt::Display for SetIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.is_known() {
            return f.write_str("unknown");
        }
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

    /// The position of a change stream in all shards at once. `config_server` keeps the cluster's identity for a later
    /// return to the oplog.
    pub fn through_mongos(config_server: SetIdentity, position: Position) -> Self {
        let shard = ShardAddress { name: CONFIG_SHARD.to_owned(), hosts: String::new() };
        Self { set: config_server, shard: Some(shard), shard_id: MONGOS, position }
    }

    pub fn is_through_mongos(&self) -> bool {
        self.shard_id == MONGOS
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

/// An event that a change stream has given. A server accepts any time to start from, even one of another deployment, so
/// only finding this event again shows that the history is still the same.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LastEvent {
    pub ts: Timestamp,
    /// The collection's full name.
    pub ns: String,
}

/// What a shard has committed of a transaction that was still open on another when the shard was removed. It shows which
/// of the other's writes have been published with it, and can no longer be read from an oplog.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct RemovedPart {
    /// The session's BSON, in hex.
    pub session: String,
    pub number: i64,
    pub prepared: Timestamp,
    pub committed: Timestamp,
    /// Only those to documents that another part writes too.
    pub writes: Vec<Write>,
}

/// Where a source resumes. It is the part of a checkpoint that moves with every batch.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ResumePoint {
    pub shards: Vec<ShardPosition>,
    /// Every cross-shard transaction that is still open was prepared at this time or later.
    pub prepared_since: Option<Timestamp>,
    pub last_event: Option<LastEvent>,
}

impl ResumePoint {
    pub fn new(shards: Vec<ShardPosition>, prepared_since: Option<Timestamp>) -> Self {
        Self { shards, prepared_since, last_event: None }
    }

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

    /// This point, which must lie at the `watermark`, with no shard of a cluster beyond that. A shard can be ahead when
    /// it is known to have nothing there.
    pub fn at_watermark(&self, watermark: Timestamp) -> Self {
        let mut level = self.clone();
        let of_cluster = level.shards.iter_mut().filter(|it| it.shard.is_some());
        of_cluster.for_each(|shard| shard.position = Position::Time { ts: watermark.next() });
        level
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
