//! How far the stream has safely come, and in which deployment.

mod store;

use std::collections::BTreeMap;
use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

pub use store::{OpenError, Store};

use crate::event::Position;
use crate::failure::{Failure, Result, Severity};
use crate::snapshot::Snapshots;

const FORMAT_VERSION: u64 = 1;

/// In place of a set's name: a position set by hand belongs to whichever set is met next.
const ANY_SET: &str = "*";

pub const WAYS_OUT_OF_ANOTHER_DEPLOYMENT: &str = "point --uri at the original deployment; or give this one its own --name; \
     or, accepting the gap, run `optail checkpoint reset` or `optail checkpoint set POSITION`";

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
#[serde(rename_all = "camelCase")]
pub struct Checkpoint {
    version: u64,
    /// When it was last set or reset by hand, in milliseconds since 1970, or zero.
    moved_at: u64,
    /// By the name of the replica set. Empty after a reset.
    sets: BTreeMap<String, SetCheckpoint>,
    #[serde(default, skip_serializing_if = "Snapshots::is_unused")]
    pub snapshots: Snapshots,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SetCheckpoint {
    replica_set_id: Option<String>,
    position: Position,
}

impl Default for Checkpoint {
    fn default() -> Self {
        Self { version: FORMAT_VERSION, moved_at: 0, sets: BTreeMap::new(), snapshots: Snapshots::default() }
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
    pub fn moved_by_hand(&self, position: Option<Position>) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64);
        let set =
            position.map(|position| (ANY_SET.to_owned(), SetCheckpoint { replica_set_id: None, position }));
        Self {
            version: FORMAT_VERSION,
            moved_at: now.max(self.moved_at + 1),
            sets: set.into_iter().collect(),
            snapshots: position.map(|_| self.snapshots.clone()).unwrap_or_default(),
        }
    }

    /// Each position with its set, which is `None` until a run has met one.
    pub fn positions(&self) -> impl Iterator<Item = (Option<SetIdentity>, Position)> {
        self.sets.iter().map(|(name, set)| {
            let identity = SetIdentity { name: name.clone(), id: set.replica_set_id.clone() };
            ((name != ANY_SET).then_some(identity), set.position)
        })
    }

    /// Where to resume in `live`, or `None` after a reset. `now` describes the live oplog, for the error.
    pub fn position_in(&self, live: &SetIdentity, now: impl fmt::Display) -> Result<Option<Position>> {
        match self.positions().next() {
            Some((Some(stored), position)) if !stored.is_same_as(live) => Err(Failure::new(
                Severity::Gap,
                format!(
                    "the checkpoint belongs to another deployment, or the set was rebuilt: it stands {position} in \
                     {stored}, but --uri leads to {live}, whose last write is {now}"
                ),
                WAYS_OUT_OF_ANOTHER_DEPLOYMENT,
            )),
            found => Ok(found.map(|(_, position)| position)),
        }
    }

    pub fn owing(self, snapshots: Snapshots) -> Self {
        Self { snapshots, ..self }
    }

    /// This checkpoint, of one replica set, at an earlier position.
    pub fn rewound_to(mut self, position: Position) -> Self {
        self.sets.values_mut().for_each(|set| set.position = position);
        self
    }

    /// This checkpoint at a new position. An id once known is kept, even if it can no longer be read.
    pub fn at(&self, live: &SetIdentity, position: Position) -> Self {
        let known_id = || self.sets.get(&live.name)?.replica_set_id.clone();
        let set = SetCheckpoint { replica_set_id: live.id.clone().or_else(known_id), position };
        Self { sets: BTreeMap::from([(live.name.clone(), set)]), snapshots: self.snapshots.clone(), ..*self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::event::Timestamp;

    fn set(name: &str, id: Option<&str>) -> SetIdentity {
        SetIdentity { name: name.to_owned(), id: id.map(str::to_owned) }
    }

    fn after(seconds: u32) -> Position {
        Position::After { ts: Timestamp::new(seconds, 1) }
    }

    #[test]
    fn version_1_keeps_its_form() {
        let stored = r#"{"version":1,"movedAt":0,"sets":{"rs":{"replicaSetId":"ab","position":{"kind":"within","ts":{"t":5,"i":6},"index":7}}}}"#;
        let position = Position::Within { ts: Timestamp::new(5, 6), index: 7 };
        let checkpoint = Checkpoint::default().at(&set("rs", Some("ab")), position);
        assert_eq!(String::from_utf8(checkpoint.encode()).unwrap(), stored);
        assert_eq!(Checkpoint::decode(stored.as_bytes(), "a test"), Ok(checkpoint));
    }

    #[test]
    fn a_newer_format_is_refused() {
        let failure = Checkpoint::decode(br#"{"version":99,"other":[]}"#, "a test").unwrap_err();
        assert!(failure.cause.contains("format version 99"), "{failure}");
    }

    #[test]
    fn the_id_decides_where_both_are_known_and_the_name_otherwise() {
        let checkpoint = Checkpoint::default().at(&set("rs", Some("a")), after(1));
        let accepts = |name, id| checkpoint.position_in(&set(name, id), "").is_ok();
        assert!(accepts("rs", Some("a")) && accepts("renamed", Some("a")) && accepts("rs", None));
        assert!(!accepts("rs", Some("b")) && !accepts("other", None));
        assert_eq!(checkpoint.at(&set("rs", None), after(1)), checkpoint);
    }

    #[test]
    fn the_copy_wins_unless_the_local_one_was_moved_by_hand() {
        let [behind, ahead] =
            [1, 2].map(|seconds| Checkpoint::default().at(&set("rs", None), after(seconds)));
        assert_eq!(Checkpoint::choose(Some(ahead.clone()), Some(behind.clone())), Some(behind.clone()));
        let reset = behind.moved_by_hand(None);
        let printed_since = reset.at(&set("rs", None), after(9));
        assert_eq!(Checkpoint::choose(Some(reset.clone()), Some(ahead.clone())), Some(reset));
        assert_eq!(Checkpoint::choose(Some(printed_since), Some(ahead.clone())), Some(ahead));
    }
}
