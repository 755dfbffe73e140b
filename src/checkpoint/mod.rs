//! How far the stream has safely come, and in which deployment.

mod standing;
mod store;

use std::collections::BTreeMap;
use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

pub use standing::{CONFIG_SHARD, SetIdentity, ShardAddress, Standing};
pub use store::{OpenError, Store};

use crate::event::{Cut, NO_SHARD, Position, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::snapshot::Snapshots;

const FORMAT_VERSION: u64 = 1;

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

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    version: u64,
    /// When it was last set or reset by hand, in milliseconds since 1970, or zero.
    moved_at: u64,
    /// By the name of the replica set. Empty after a reset.
    sets: BTreeMap<String, SetCheckpoint>,
    /// Every cross-shard transaction that is still open was prepared at this time or later.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prepared_since: Option<Timestamp>,
    #[serde(default, skip_serializing_if = "Snapshots::is_unused")]
    pub snapshots: Snapshots,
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

impl Default for Checkpoint {
    fn default() -> Self {
        Self {
            version: FORMAT_VERSION,
            moved_at: 0,
            sets: BTreeMap::new(),
            prepared_since: None,
            snapshots: Snapshots::default(),
        }
    }
}

impl Checkpoint {
    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("a checkpoint has only string keys")
    }

    /// `place` says where the bytes were found.
    pub fn decode(bytes: &[u8], place: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let damaged = |error: serde_json::Error| {
            Failure::new(
                Severity::Damage,
                format!("the checkpoint in {place} cannot be read: {error}"),
                "restore it, or replace it with `optail checkpoint set POSITION`",
            )
        };
        match serde_json::from_slice::<Versioned>(bytes).map_err(damaged)?.version {
            FORMAT_VERSION => serde_json::from_slice(bytes).map_err(damaged),
            other => Err(Failure::lasting(
                format!(
                    "the checkpoint in {place} has format version {other}, and this optail knows {FORMAT_VERSION}"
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
        standings.iter_mut().for_each(|standing| standing.rewind_to(cut));
        self.at(&standings)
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
        Self { sets: sets.collect(), snapshots: self.snapshots.clone(), ..*self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(name: &str, id: Option<&str>) -> SetIdentity {
        SetIdentity { name: name.to_owned(), id: id.map(str::to_owned) }
    }

    fn at(set: SetIdentity, position: Position) -> [Standing; 1] {
        [Standing::new(set, None, position)]
    }

    fn after(seconds: u32) -> Position {
        Position::After { ts: Timestamp::new(seconds, 1) }
    }

    #[test]
    fn version_1_keeps_its_form() {
        let stored = r#"{"version":1,"movedAt":0,"sets":{"rs":{"replicaSetId":"ab","position":{"kind":"within","ts":{"t":5,"i":6},"index":7}}}}"#;
        let position = Position::Within { ts: Timestamp::new(5, 6), index: 7 };
        let checkpoint = Checkpoint::default().at(&at(set("rs", Some("ab")), position));
        assert_eq!(String::from_utf8(checkpoint.encode()).unwrap(), stored);
        assert_eq!(Checkpoint::decode(stored.as_bytes(), "a test"), Ok(checkpoint));
    }

    #[test]
    fn version_1_keeps_its_form_on_a_cluster() {
        let stored = r#"{"version":1,"movedAt":0,"sets":{"cfg":{"replicaSetId":null,"position":{"kind":"after","ts":{"t":5,"i":1}},"shard":{"name":"config","hosts":"cfg/h:1"}}},"preparedSince":{"t":4,"i":0}}"#;
        let config = ShardAddress { name: CONFIG_SHARD.to_owned(), hosts: "cfg/h:1".to_owned() };
        let checkpoint = Checkpoint { prepared_since: Some(Timestamp::new(4, 0)), ..Checkpoint::default() };
        let checkpoint = checkpoint.at(&[Standing::in_new_shard(config, after(5))]);
        assert_eq!(String::from_utf8(checkpoint.encode()).unwrap(), stored);
        assert_eq!(Checkpoint::decode(stored.as_bytes(), "a test").as_ref(), Ok(&checkpoint));
        assert!(
            checkpoint.check_belongs_to(&set("cfg", None), false, "").is_err(),
            "its config server alone"
        );

        let by_hand = r#"{"version":1,"movedAt":1,"sets":{"*":{"replicaSetId":null,"position":{"kind":"after","ts":{"t":5,"i":1}},"shardNumber":7}}}"#;
        let resumption = Checkpoint::decode(by_hand.as_bytes(), "a test").unwrap().resumption();
        assert_eq!(resumption, Resumption::At(Cut { shard: 7, position: after(5) }));
    }

    #[test]
    fn a_newer_format_is_refused() {
        let failure = Checkpoint::decode(br#"{"version":99,"other":[]}"#, "a test").unwrap_err();
        assert!(failure.cause.contains("format version 99"), "{failure}");
    }

    #[test]
    fn the_id_decides_where_both_are_known_and_the_name_otherwise() {
        let checkpoint = Checkpoint::default().at(&at(set("rs", Some("a")), after(1)));
        let accepts = |name, id| checkpoint.check_belongs_to(&set(name, id), false, "").is_ok();
        assert!(accepts("rs", Some("a")) && accepts("renamed", Some("a")) && accepts("rs", None));
        assert!(!accepts("rs", Some("b")) && !accepts("other", None));
        assert_eq!(checkpoint.at(&at(set("rs", None), after(1))), checkpoint);
    }

    #[test]
    fn the_copy_wins_unless_the_local_one_was_moved_by_hand() {
        let [behind, ahead] =
            [1, 2].map(|seconds| Checkpoint::default().at(&at(set("rs", None), after(seconds))));
        assert_eq!(Checkpoint::choose(Some(ahead.clone()), Some(behind.clone())), Some(behind.clone()));
        let reset = behind.moved_by_hand(None);
        let printed_since = reset.at(&at(set("rs", None), after(9)));
        assert_eq!(Checkpoint::choose(Some(reset.clone()), Some(ahead.clone())), Some(reset));
        assert_eq!(Checkpoint::choose(Some(printed_since), Some(ahead.clone())), Some(ahead));
    }
}
