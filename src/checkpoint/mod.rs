//! How far the stream has safely come, in which deployment, and for which output and collections.

mod register;
mod scope;
mod standing;
mod store;
#[cfg(test)]
mod tests;
mod unit;

use std::collections::BTreeMap;
use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};
use tracing::warn;

pub use register::{CopyRequest, Register};
use scope::Scopes;
pub use scope::{OutputName, Scope, ScopeChange};
pub use standing::{CONFIG_SHARD, SetIdentity, ShardAddress, Standing};
pub use store::{OpenError, Store};
pub use unit::{Bequest, ROOT_SLOT, Unit};

use crate::code::Code;
use crate::event::{Cut, NO_SHARD, Position, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::snapshot::Snapshots;

const PLAIN_VERSION: u64 = 1;
/// Only for what a reader of the plain version would take for something else, so that it refuses.
const DIVIDED_VERSION: u64 = 2;

/// In place of a set's name: a position set by hand belongs to whichever set is met next.
const ANY_SET: &str = "*";

pub const WAYS_OUT_OF_ANOTHER_DEPLOYMENT: &str = "point --uri at the original deployment; or give this one its own --name; \
     or, accepting the gap, run `optail checkpoint reset` or `optail checkpoint set POSITION`";

/// Where a checkpoint has a stream go on.
#[derive(Debug, PartialEq, Eq)]
pub enum Resumption {
    /// It was reset.
    Nowhere,
    /// It was set by hand, for whichever deployment is met next.
    At(Cut),
    From(Vec<Standing>),
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    /// When it was last set or reset by hand, in milliseconds since 1970, or zero.
    moved_at: u64,
    /// By the name of the replica set. Empty after a reset.
    sets: BTreeMap<String, SetCheckpoint>,
    /// Every cross-shard transaction that is still open was prepared at this time or later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prepared_since: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Snapshots::is_unused")]
    pub snapshots: Snapshots,
    /// While a pool has the stream divided by shard.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<Unit>,
    /// How far each set had come when the stream was made whole again. They are kept until all have come further.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    floors: BTreeMap<String, Position>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    scopes: Option<Scopes>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SetCheckpoint {
    replica_set_id: Option<String>,
    position: Position,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shard: Option<ShardAddress>,
    /// Of the shard that a position set by hand lies in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    shard_number: Option<u32>,
}

impl Checkpoint {
    pub fn encode(&self) -> Vec<u8> {
        #[derive(Serialize)]
        struct Versioned<'a> {
            version: u64,
            #[serde(flatten)]
            checkpoint: &'a Checkpoint,
        }
        let version =
            if self.unit.is_none() && self.floors.is_empty() { PLAIN_VERSION } else { DIVIDED_VERSION };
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
            PLAIN_VERSION | DIVIDED_VERSION => serde_json::from_slice(bytes).map_err(damaged),
            other => Err(Failure::fatal(
                Code::CheckpointTooNew,
                format!(
                    "the checkpoint in {place} has format version {other}, and this optail knows up to {DIVIDED_VERSION}"
                ),
                "run the newer optail that wrote it",
            )),
        }
    }

    /// Kafka's copy is written first and says what Kafka really holds. Only a later move by hand beats it, and not
    /// once a run has gone on from there: that run went to stdout, or the copy would show it.
    pub fn choose(local: Option<Self>, copy: Option<Self>) -> Option<Self> {
        match (local, copy) {
            (Some(local), Some(copy)) => {
                let as_moved = local.sets.keys().all(|name| name == ANY_SET);
                Some(if as_moved && local.moved_at > copy.moved_at { local } else { copy })
            }
            (local, copy) => local.or(copy),
        }
    }

    /// What was loaded from the state folder. Damage there does no harm if Kafka has a copy.
    pub fn unless_damaged(local: Result<Option<Self>>, copy: Option<&Self>) -> Result<Option<Self>> {
        match local {
            Err(damage) if damage.severity == Severity::Corrupt && copy.is_some() => {
                warn!(code = %Code::CheckpointRestored, "{}; Kafka's copy takes its place", damage.cause);
                Ok(None)
            }
            local => local,
        }
    }

    /// The successor of this checkpoint after `checkpoint set`, or with no position after `checkpoint reset`.
    pub fn moved_by_hand(&self, cut: Option<Cut>) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64);
        let set = cut.map(|Cut { shard, position }| {
            let shard_number = (shard != NO_SHARD).then_some(shard);
            (ANY_SET.to_owned(), SetCheckpoint { replica_set_id: None, position, shard: None, shard_number })
        });
        Self {
            moved_at: now.max(self.moved_at + 1),
            sets: set.into_iter().collect(),
            snapshots: cut.map(|_| self.snapshots.clone()).unwrap_or_default(),
            scopes: self.scope().cloned().map(Scopes::new),
            ..Self::default()
        }
    }

    pub fn resumption(&self) -> Resumption {
        let standing = |(name, set): (&String, &SetCheckpoint)| {
            let identity = SetIdentity { name: name.clone(), id: set.replica_set_id.clone() };
            Standing::new(identity, set.shard.clone(), set.position)
        };
        match self.sets.get(ANY_SET) {
            Some(set) => {
                Resumption::At(Cut { shard: set.shard_number.unwrap_or(NO_SHARD), position: set.position })
            }
            None if self.sets.is_empty() => Resumption::Nowhere,
            None => Resumption::From(self.sets.iter().map(standing).collect()),
        }
    }

    /// None unless a run has met the deployment.
    pub fn standings(&self) -> Vec<Standing> {
        if let Resumption::From(standings) = self.resumption() { standings } else { Vec::new() }
    }

    /// The latest time that every set has passed.
    pub fn reached(&self) -> Timestamp {
        self.sets.values().map(|set| set.position.reached()).min().unwrap_or_default()
    }

    /// Whether it is the final checkpoint of a unit whose shard has been removed.
    pub fn is_retired(&self) -> bool {
        let shards = || self.sets.values().flat_map(|set| &set.shard);
        self.unit.as_ref().is_some_and(|unit| shards().all(|shard| shard.name != unit.shard))
    }

    /// Up to this time, shards may have published their parts of a transaction without regard to one another.
    pub fn divided_through(&self) -> Option<Timestamp> {
        self.floors.values().map(|floor| floor.touched()).max()
    }

    pub fn with_prepared_since(mut self, prepared_since: Option<Timestamp>) -> Self {
        self.prepared_since = prepared_since;
        if prepared_since.min(Some(self.reached())) > self.divided_through() {
            self.floors.clear();
        }
        self
    }

    /// The latest place that every shard has passed.
    pub fn cut(&self) -> Option<Cut> {
        match self.resumption() {
            Resumption::Nowhere => None,
            Resumption::At(cut) => Some(cut),
            Resumption::From(standings) => {
                standings.iter().map(Standing::cut).min_by_key(|cut| (cut.position.reached(), cut.shard))
            }
        }
    }

    /// `live` is the deployment's replica set, or a cluster's config server. `now` describes its oplog.
    pub fn check_belongs_to(
        &self,
        live: &SetIdentity,
        is_cluster: bool,
        now: impl fmt::Display,
    ) -> Result<()> {
        let Resumption::From(standings) = self.resumption() else { return Ok(()) };
        let kind = |is_cluster| if is_cluster { "the sharded cluster whose config server is " } else { "" };
        match standings.iter().find(|standing| standing.is_anchor()) {
            Some(Standing { set, shard, position, .. })
                if !set.is_same_as(live) || shard.is_some() != is_cluster =>
            {
                Err(Failure::new(
                    Code::DeploymentMismatch,
                    Severity::Gap,
                    format!(
                        "the checkpoint belongs to another deployment, or the set was rebuilt: it stands {position} \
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

    pub fn owing(self, snapshots: Snapshots) -> Self {
        Self { snapshots, ..self }
    }

    /// This checkpoint, with no shard beyond `cut`.
    pub fn rewound_to(self, cut: Cut) -> Self {
        let Resumption::From(mut standings) = self.resumption() else { return self };
        self.rewind(&mut standings, cut);
        self.at(&standings)
    }

    /// No shard goes back below its floor, since its unit has published that far.
    pub fn rewind(&self, standings: &mut [Standing], cut: Cut) {
        for Standing { set, number, position, .. } in standings {
            let rewound = position.or_earlier(cut.in_shard(*number));
            *position = self.floors.get(&set.name).map_or(rewound, |floor| floor.or_later(rewound));
        }
    }

    /// This checkpoint at new positions. An id once known is kept, even if it can no longer be read.
    pub fn at(&self, standings: &[Standing]) -> Self {
        let sets = standings.iter().map(|Standing { set, shard, position, .. }| {
            let replica_set_id = set.id.clone().or_else(|| self.sets.get(&set.name)?.replica_set_id.clone());
            (
                set.name.clone(),
                SetCheckpoint {
                    replica_set_id,
                    position: *position,
                    shard: shard.clone(),
                    shard_number: None,
                },
            )
        });
        Self { sets: sets.collect(), ..self.clone() }
    }
}
