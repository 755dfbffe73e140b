//! The latest checkpoints in a stream's topic: the root's, and while the stream is divided, one for each shard.
//!
//! The root reads the config server's oplog, so it is the first to learn of a shard. It stands in a new one for a
//! moment, and then sheds it as a unit, in the same commit as it lets go of it. So no shard is ever in two
//! checkpoints, or in none.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Bequest, CONFIG_SHARD, Checkpoint, Standing, Unit};
use crate::event::{Pattern, Position, Timestamp};
use crate::snapshot::{Snapshots, Wanted};

/// For every unit of a division to copy its part of these collections.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CopyRequest {
    pub division: String,
    pub patterns: Vec<Pattern>,
}

#[derive(Debug, Clone, Default)]
pub struct Register {
    pub root: Option<Checkpoint>,
    /// Those of earlier divisions too.
    pub shards: BTreeMap<String, Checkpoint>,
    /// By their offset in the topic.
    pub requests: BTreeMap<i64, CopyRequest>,
}

impl Register {
    /// The root's part in the division, if the stream is divided.
    pub fn division(&self) -> Option<&Unit> {
        self.root.as_ref()?.unit.as_ref()
    }

    /// The root comes first. Retired units are among them.
    pub fn units(&self) -> impl Iterator<Item = (&Unit, &Checkpoint)> {
        let all = self.root.iter().chain(self.shards.values());
        all.filter_map(|checkpoint| Some((checkpoint.unit.as_ref()?, checkpoint)))
            .filter(|(unit, _)| self.division().is_some_and(|root| root.division == unit.division))
    }

    pub fn live_units(&self) -> impl Iterator<Item = (&Unit, &Checkpoint)> {
        self.units().filter(|(_, checkpoint)| !checkpoint.is_retired())
    }

    pub fn live_unit(&self, shard: &str) -> Option<&Checkpoint> {
        self.live_units().find(|(unit, _)| unit.shard == shard).map(|(_, checkpoint)| checkpoint)
    }

    /// A shard whose unit should be here.
    pub fn missing_unit(&self) -> Option<&str> {
        let root = self.division()?;
        let is_here = |shard: &&String| {
            self.shards
                .get(*shard)
                .and_then(|it| it.unit.as_ref())
                .is_some_and(|unit| unit.division == root.division)
        };
        root.founded.iter().find(|shard| !is_here(shard)).map(String::as_str)
    }

    /// How many partitions the pool's topic needs.
    pub fn slots(&self) -> i32 {
        self.live_units().map(|(unit, _)| unit.slot + 1).max().unwrap_or(1)
    }

    /// A shard that has yet to arrive at the hand-over at `time`: `donor`, or if that is unknown, any.
    pub fn awaited(&self, donor: Option<&str>, time: Timestamp) -> Option<&str> {
        self.straggler(donor, |unit, checkpoint| checkpoint.reached() >= time || unit.arrived >= Some(time))
    }

    pub fn is_taken_up(&self, bequest: &Bequest) -> bool {
        self.straggler(bequest.heir.as_deref(), |_, heir| heir.reached() >= bequest.at).is_none()
    }

    /// A unit that has yet to pass `test`: that of `shard`, or with no shard, any. For a shard without a unit the
    /// root is asked instead: once that has passed, the shard has either got one or has nothing more to publish.
    fn straggler(&self, shard: Option<&str>, test: impl Fn(&Unit, &Checkpoint) -> bool) -> Option<&str> {
        let has_unit = shard.is_some_and(|shard| self.live_unit(shard).is_some());
        let mut asked = self.live_units().filter(|(unit, _)| match shard {
            Some(shard) if has_unit => unit.shard == shard,
            Some(_) => unit.is_root(),
            None => true,
        });
        let is_shedding = |unit: &Unit, checkpoint: &Checkpoint| unit.is_root() && checkpoint.sets.len() > 1;
        let failing =
            asked.find(|&(unit, checkpoint)| !test(unit, checkpoint) || is_shedding(unit, checkpoint));
        failing.map(|(unit, _)| unit.shard.as_str()).or(self.division().is_none().then_some(CONFIG_SHARD))
    }

    pub fn bequests(&self) -> impl Iterator<Item = &Bequest> {
        self.units().flat_map(|(unit, _)| &unit.bequests)
    }

    pub fn requests_from(&self, offset: i64) -> impl Iterator<Item = (i64, &CopyRequest)> {
        let requests = self.requests.range(offset..).map(|(&offset, request)| (offset, request));
        requests.filter(|(_, request)| self.division().is_some_and(|root| root.division == request.division))
    }

    /// Whether every unit has taken on the request at this offset, or its division is over.
    pub fn has_served(&self, request: i64) -> bool {
        self.requests_from(self.heard_by_all()).all(|(pending, _)| pending != request)
    }

    fn heard_by_all(&self) -> i64 {
        self.live_units().map(|(unit, _)| unit.heard).min().unwrap_or_default()
    }

    /// Takes the shards out of the root's checkpoint. Returns the first checkpoint of each that has no unit yet.
    pub fn shed(&self, root: &mut Checkpoint) -> Vec<Checkpoint> {
        let Some(mut root_unit) = root.unit.clone() else { return Vec::new() };
        let (config, shards): (Vec<_>, Vec<_>) = root.standings().into_iter().partition(Standing::is_anchor);
        let named = shards.into_iter().filter_map(|own| Some((own.shard_name()?.to_owned(), own)));
        // The config server is light work, so the first shard shares its slot.
        let is_free = |slot: &i32| self.live_units().all(|(unit, _)| unit.is_root() || unit.slot != *slot);

        let mut founded = Vec::new();
        for ((shard, own), slot) in
            named.filter(|(shard, _)| self.live_unit(shard).is_none()).zip((0..).filter(is_free))
        {
            let retired = self.units().find(|(former, _)| former.shard == shard);
            let bequests = retired.map(|(former, _)| former.bequests.clone()).unwrap_or_default();
            let position = Position::Time { ts: own.position.reached().next() };
            let standings = config.iter().map(|config| Standing { position, ..config.clone() }).chain([own]);
            root_unit.founded.insert(shard.clone());
            let unit = Unit {
                shard,
                slot,
                bequests,
                heard: root_unit.heard,
                ..Unit::root(root_unit.division.clone())
            };
            founded.push(Checkpoint {
                unit: Some(unit),
                ..root.at(&Vec::from_iter(standings)).owing(root.snapshots.without_copies())
            });
        }
        *root = Checkpoint { unit: Some(root_unit), ..root.at(&config) };
        founded
    }

    /// The checkpoint from which one daemon goes on with the whole stream.
    pub fn whole(&self) -> Option<Checkpoint> {
        let root = self.root.as_ref()?;
        if root.unit.is_none() {
            return Some(root.clone());
        }
        let mut standings = root.standings();
        for (unit, checkpoint) in self.live_units().filter(|(unit, _)| !unit.is_root()) {
            standings.retain(|standing| !standing.is_in(&unit.shard));
            standings.extend(checkpoint.standings().into_iter().filter(|own| own.is_in(&unit.shard)));
        }

        let parts = || self.live_units().map(|(_, checkpoint)| checkpoint);
        let mut snapshots = Snapshots::joined(parts().map(|part| &part.snapshots));
        let requested = self
            .requests_from(self.heard_by_all())
            .map(|(_, request)| Wanted::Matching(request.patterns.clone()));
        let bequeathed = self.bequests().filter(|it| !self.is_taken_up(it)).map(|it| it.wanted.clone());
        requested.chain(bequeathed).for_each(|wanted| snapshots.add_once(wanted, None));
        // After a change of settings, some units may have yet to run with the new scope.
        let mut root = root.clone();
        for scope in parts().filter_map(Checkpoint::scope) {
            root.enter_scope(scope.clone(), None);
        }
        Some(Checkpoint {
            unit: None,
            floors: standings.iter().map(|standing| (standing.set.name.clone(), standing.position)).collect(),
            prepared_since: parts().filter_map(|part| part.prepared_since).min(),
            ..root.at(&standings).owing(snapshots)
        })
    }
}
