//! The checkpoint: how far the stream has durably published, in which deployment, and for which output and collections.
//!
//! Its JSON is stored in the state directory and in Kafka, and other releases read it. So a field that is renamed in
//! Rust keeps its stored name.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use super::position::{
    CONFIG_SHARD, LastEvent, RemovedPart, ResumePoint, SetIdentity, ShardAddress, ShardPosition,
};
use super::printed::PrintedCollections;
use super::scope::Scopes;
use super::shapes::Shapes;
use super::snapshot::Snapshots;
use super::sweep::Sweeps;
use super::task::{Hold, Task};
use super::transaction::TransactionCounts;
use crate::code::Code;
use crate::event::{GlobalPosition, MONGOS, NO_SHARD, Position, ShardId, Timestamp};
use crate::failure::{Failure, Result, Severity};

const PLAIN_VERSION: u64 = 1;
/// Written only when the checkpoint has a task or merge positions. A release that knows only the plain version would
/// misread those, and so must refuse the checkpoint.
const SPLIT_VERSION: u64 = 2;
/// Written only when the position is that of a change stream through `mongos`, which an earlier release would take for
/// the config server's alone.
const MONGOS_VERSION: u64 = 3;

/// Takes the place of a replica set's name in a position that was set by hand. Such a position applies to whichever
/// deployment the next session connects to.
const ANY_REPLICA_SET: &str = "*";

pub const WAYS_OUT_OF_ANOTHER_DEPLOYMENT: &str = "point --uri at the original deployment; or give this one its own --name; \
     or, accepting the gap, run `optail checkpoint reset` or `optail checkpoint set POSITION`";

/// Where a stream resumes from a checkpoint.
#[derive(Debug, PartialEq, Eq)]
pub enum Resumption {
    /// The checkpoint was reset.
    Unset,
    /// The checkpoint was set by hand, and no session has tied it to a deployment yet.
    At(GlobalPosition),
    From(Vec<ShardPosition>),
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    /// When the checkpoint was last set or reset by hand, in milliseconds since 1970, or zero.
    pub moved_at: u64,
    /// By the name of the replica set. Empty after a reset.
    #[serde(rename = "sets")]
    pub(super) replica_sets: BTreeMap<String, StoredPosition>,
    /// Every cross-shard transaction that is still open was prepared at this time or later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prepared_since: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub removed_parts: Vec<RemovedPart>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_event: Option<LastEvent>,
    /// The shards that a position through `mongos` stands for.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub shards_behind_mongos: BTreeSet<String>,
    /// Up to this time, events may be those of a shard from before it joined the cluster.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shard_added_by: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Snapshots::is_unused")]
    pub snapshots: Snapshots,
    #[serde(default, skip_serializing_if = "Sweeps::is_unused")]
    pub sweeps: Sweeps,
    #[serde(default, skip_serializing_if = "PrintedCollections::is_unused")]
    pub printed: PrintedCollections,
    #[serde(default, skip_serializing_if = "Shapes::is_empty")]
    pub shapes: Shapes,
    #[serde(default, skip_serializing_if = "TransactionCounts::is_empty")]
    pub transactions: TransactionCounts,
    /// The checkpoint topic had a record before this time, in milliseconds since 1970. A topic of which that is untrue has
    /// been created again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub topic_existed_at: Option<u64>,
    /// Present while a pool has the stream split by shard.
    #[serde(rename = "unit", default, skip_serializing_if = "Option::is_none")]
    pub task: Option<Task>,
    /// The position in each replica set when a pool's tasks were merged. They are kept until every shard has passed the
    /// latest of them.
    #[serde(rename = "floors", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) merge_positions: BTreeMap<String, Position>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) scopes: Option<Scopes>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct StoredPosition {
    replica_set_id: Option<String>,
    pub(super) position: Position,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shard: Option<ShardAddress>,
    /// For a position that was set by hand, the shard that it lies in. For one through `mongos`, [`MONGOS`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shard_number: Option<ShardId>,
}

impl Checkpoint {
    pub fn encode(&self) -> Vec<u8> {
        #[derive(Serialize)]
        struct Versioned<'a> {
            version: u64,
            #[serde(flatten)]
            checkpoint: &'a Checkpoint,
        }
        let version = if self.is_through_mongos() {
            MONGOS_VERSION
        } else if self.task.is_none() && self.merge_positions.is_empty() {
            PLAIN_VERSION
        } else {
            SPLIT_VERSION
        };
        serde_json::to_vec(&Versioned { version, checkpoint: self })
            .expect("a checkpoint has only string keys")
    }

    /// `place` says where the bytes were found.
    pub fn decode(bytes: &[u8], place: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let damaged = |error: serde_json::Error| {
            Failure::new(
                Code::CheckpointCorrupt,
                Severity::Corrupt,
                format!("the checkpoint in {place} cannot be read: {error}"),
                "restore it, or replace it with `optail checkpoint set POSITION`",
            )
        };
        match serde_json::from_slice::<Versioned>(bytes).map_err(damaged)?.version {
            PLAIN_VERSION | SPLIT_VERSION | MONGOS_VERSION => serde_json::from_slice(bytes).map_err(damaged),
            other => Err(Failure::fatal(
                Code::CheckpointTooNew,
                format!(
                    "the checkpoint in {place} has format version {other}, and this optail knows up to {MONGOS_VERSION}"
                ),
                "run the newer optail that wrote it",
            )),
        }
    }

    /// Chooses between the checkpoint in the state directory and the checkpoint in Kafka. The one in Kafka is written
    /// first and matches the records that Kafka holds, so it normally wins. The local one wins only if it was moved by
    /// hand more recently and no session has resumed from it. Such a session must have written to stdout, or the
    /// checkpoint in Kafka would show the move.
    pub fn choose(local: Option<Self>, in_kafka: Option<Self>) -> Option<Self> {
        match (local, in_kafka) {
            (Some(local), Some(in_kafka)) => {
                let as_moved = local.replica_sets.keys().all(|name| name == ANY_REPLICA_SET);
                Some(if as_moved && local.moved_at > in_kafka.moved_at { local } else { in_kafka })
            }
            (local, in_kafka) => local.or(in_kafka),
        }
    }

    /// The successor of this checkpoint after `checkpoint set`, or with no position after `checkpoint reset`.
    pub fn moved_by_hand(&self, start: Option<GlobalPosition>, now_millis: u64) -> Self {
        let stored = start.map(|GlobalPosition { shard, position }| {
            let shard_number = (shard != NO_SHARD).then_some(shard);
            (
                ANY_REPLICA_SET.to_owned(),
                StoredPosition { replica_set_id: None, position, shard: None, shard_number },
            )
        });
        Self {
            moved_at: now_millis.max(self.moved_at + 1),
            replica_sets: stored.into_iter().collect(),
            snapshots: start.map(|_| self.snapshots.clone()).unwrap_or_default(),
            sweeps: self.sweeps.clone(),
            printed: self.printed.clone(),
            shapes: self.shapes.clone(),
            topic_existed_at: start.and(self.topic_existed_at),
            scopes: self.scope().cloned().map(Scopes::new),
            ..Self::default()
        }
    }

    pub fn resumption(&self) -> Resumption {
        let position = |(name, stored): (&String, &StoredPosition)| {
            let identity = SetIdentity { name: name.clone(), id: stored.replica_set_id.clone() };
            match stored.shard_number {
                Some(MONGOS) => ShardPosition::through_mongos(identity, stored.position),
                _ => ShardPosition::new(identity, stored.shard.clone(), stored.position),
            }
        };
        match self.replica_sets.get(ANY_REPLICA_SET) {
            Some(stored) => Resumption::At(GlobalPosition {
                shard: stored.shard_number.unwrap_or(NO_SHARD),
                position: stored.position,
            }),
            None if self.replica_sets.is_empty() => Resumption::Unset,
            None => Resumption::From(self.replica_sets.iter().map(position).collect()),
        }
    }

    /// Empty until a session has connected to the deployment.
    pub fn positions(&self) -> Vec<ShardPosition> {
        if let Resumption::From(positions) = self.resumption() { positions } else { Vec::new() }
    }

    /// The latest time that every replica set has passed.
    pub fn reached(&self) -> Timestamp {
        self.replica_sets.values().map(|stored| stored.position.reached()).min().unwrap_or_default()
    }

    /// The latest time of which any change may have been published.
    pub fn touched(&self) -> Timestamp {
        self.replica_sets.values().map(|stored| stored.position.touched()).max().unwrap_or_default()
    }

    pub fn hold(&self) -> Option<&Hold> {
        self.task.as_ref()?.hold.as_ref()
    }

    /// The replica set that identifies the deployment. `None` until a session has connected to that.
    pub fn deployment(&self) -> Option<SetIdentity> {
        let position = self.positions().into_iter().find(ShardPosition::identifies_deployment);
        position.map(|position| position.set).filter(SetIdentity::is_known)
    }

    /// Whether it has one position for a whole cluster, in place of one in each shard.
    pub fn is_through_mongos(&self) -> bool {
        self.replica_sets.values().any(|stored| stored.shard.is_some() && stored.shard_number == Some(MONGOS))
    }

    /// The shards besides the config server. `None` if the position is through `mongos`, and they have not been listed.
    pub fn shard_names(&self) -> Option<BTreeSet<String>> {
        let mut names = self.shards_behind_mongos.clone();
        if names.is_empty() {
            let positions = Some(&self.replica_sets).filter(|_| !self.is_through_mongos())?;
            names.extend(positions.values().filter_map(|it| Some(it.shard.as_ref()?.name.clone())));
        }
        names.remove(CONFIG_SHARD);
        Some(names)
    }

    /// Its shards that are not among those that a change stream has `listed`, unless that could list none.
    pub fn shards_missing_from(&self, listed: &BTreeSet<String>) -> Vec<String> {
        let known = self.shard_names().filter(|_| !listed.is_empty()).unwrap_or_default();
        known.difference(listed).cloned().collect()
    }

    /// Whether it was reached by reading the oplogs of a cluster.
    pub fn is_in_shards(&self) -> bool {
        !self.is_through_mongos() && self.replica_sets.values().any(|stored| stored.shard.is_some())
    }

    /// Whether this is the final checkpoint of a task whose shard has been removed.
    pub fn is_finished(&self) -> bool {
        let shards = || self.replica_sets.values().flat_map(|stored| &stored.shard);
        self.task.as_ref().is_some_and(|task| shards().all(|shard| shard.name != task.shard))
    }

    /// Up to this time the stream was split, so each shard may have published its part of a transaction independently
    /// of the others.
    pub fn split_through(&self) -> Option<Timestamp> {
        self.merge_positions.values().map(|position| position.touched()).max()
    }

    /// The latest position that every shard has passed.
    pub fn global_position(&self) -> Option<GlobalPosition> {
        match self.resumption() {
            Resumption::Unset => None,
            Resumption::At(start) => Some(start),
            Resumption::From(positions) => positions
                .iter()
                .map(ShardPosition::global_position)
                .min_by_key(|start| (start.position.reached(), start.shard)),
        }
    }

    /// Fails if the checkpoint belongs to another deployment. `live` is the deployment's replica set, or a cluster's
    /// config server. `now` is the time of its last write, for the message.
    pub fn check_belongs_to(
        &self,
        live: &SetIdentity,
        is_cluster: bool,
        now: impl fmt::Display,
    ) -> Result<()> {
        let Resumption::From(positions) = self.resumption() else { return Ok(()) };
        let kind = |is_cluster| if is_cluster { "the sharded cluster whose config server is " } else { "" };
        match positions.iter().find(|stored| stored.identifies_deployment()) {
            Some(ShardPosition { set, shard, position, .. })
                if (set.is_known() && live.is_known() && !set.is_same_as(live))
                    || shard.is_some() != is_cluster =>
            {
                Err(Failure::new(
                    Code::DeploymentMismatch,
                    Severity::Gap,
                    format!(
                        "the checkpoint belongs to another deployment, or the replica set was rebuilt: it is {position} \
                         in {}{set}, but --uri leads to {}{live}, whose last write is {now}",
                        kind(shard.is_some()),
                        kind(is_cluster)
                    ),
                    WAYS_OUT_OF_ANOTHER_DEPLOYMENT,
                ))
            }
            _ => Ok(()),
        }
    }

    pub fn with_snapshots(self, snapshots: Snapshots) -> Self {
        Self { snapshots, ..self }
    }

    pub fn resume_point(&self) -> ResumePoint {
        ResumePoint {
            shards: self.positions(),
            prepared_since: self.prepared_since,
            last_event: self.last_event.clone(),
        }
    }

    pub fn move_to(&mut self, point: &ResumePoint) {
        (self.replica_sets, self.prepared_since) =
            (self.replica_sets_at(&point.shards), point.prepared_since);
        self.last_event.clone_from(&point.last_event);
        self.removed_parts.retain(|part| Some(part.prepared) >= point.prepared_since);
    }

    /// Drops the merge positions once every shard, and every open transaction, is later than all of them.
    pub fn forget_passed_split(&mut self) {
        if !self.merge_positions.is_empty()
            && self.prepared_since.min(Some(self.reached())) > self.split_through()
        {
            self.merge_positions.clear();
        }
    }

    /// This checkpoint at new positions.
    pub fn at(&self, positions: &[ShardPosition]) -> Self {
        Self { replica_sets: self.replica_sets_at(positions), ..self.clone() }
    }

    /// A replica set's id is kept once it is known, even if it can no longer be read.
    fn replica_sets_at(&self, positions: &[ShardPosition]) -> BTreeMap<String, StoredPosition> {
        let replica_sets = positions.iter().map(|ShardPosition { set, shard, shard_id, position }| {
            let replica_set_id =
                set.id.clone().or_else(|| self.replica_sets.get(&set.name)?.replica_set_id.clone());
            (
                set.name.clone(),
                StoredPosition {
                    replica_set_id,
                    position: *position,
                    shard: shard.clone(),
                    shard_number: Some(MONGOS).filter(|mongos| mongos == shard_id),
                },
            )
        });
        replica_sets.collect()
    }
}
