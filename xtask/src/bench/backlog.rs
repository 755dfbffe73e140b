//! A span of oplog for the contenders to catch up on.

use std::ops::Range;

use anyhow::Result;
use bson::{Timestamp, doc};
use xtask::daemon::{Optail, time_flag};
use xtask::servers::{Cluster, MongoClient, ReplicaSet, ReplicaSetPlan};

use super::mix::Mix;
use super::race::Sample;

const WRITERS: usize = 2;

/// It holds the last writes, so a reader that knows no end gets exactly its changes.
#[derive(Clone, Copy)]
pub struct Backlog {
    pub changes: i64,
    pub from: Timestamp,
    pub until: Timestamp,
    /// The changes and the start of its last quarter.
    ending: (i64, Timestamp),
}

impl Backlog {
    /// The member's cache holds all of it.
    pub fn on_one_member(mix: Mix, changes: i64) -> Result<(ReplicaSet, Self)> {
        let replica_set = ReplicaSetPlan { cache_gigabytes: 8.0, ..ReplicaSetPlan::of(1) }.start()?;
        Self::load(&replica_set, mix, changes).map(|backlog| (replica_set, backlog))
    }

    pub fn load(replica_set: &ReplicaSet, mix: Mix, changes: i64) -> Result<Self> {
        replica_set.command("shop", doc! { "create": "orders" })?;
        Self::write(replica_set, std::slice::from_ref(replica_set), mix, changes)
    }

    /// Spread by the hash of `_id`.
    pub fn load_sharded(cluster: &Cluster, changes: i64) -> Result<Self> {
        cluster.shard("shop.orders", doc! { "_id": "hashed" })?;
        Self::write(cluster, &cluster.shards, Mix::ORDERS, changes)
    }

    fn write(mongo: &MongoClient, replica_sets: &[ReplicaSet], mix: Mix, changes: i64) -> Result<Self> {
        let groups = (changes / mix.group).max(1);
        eprintln!("loading {} changes", groups * mix.group);
        let from = mongo.mark()?;
        for replica_set in replica_sets {
            if mix.has_an_entry_for_each_insert() {
                // Single writes would give the same entries, and take ten times as long to load.
                replica_set.admin(doc! { "setParameter": 1, "internalInsertMaxBatchSize": 1 })?;
            }
            // Secondaries take a backlog much faster than a trickle.
            replica_set.admin(doc! { "setParameter": 1, "enableFlowControl": false })?;
        }
        let write = |groups: Range<i64>| {
            let secondaries = || replica_sets.iter().flat_map(|replica_set| &replica_set.members[1..]);
            secondaries().try_for_each(|member| member.set_replicating(false))?;
            write_groups(mongo, mix, groups)?;
            secondaries().try_for_each(|member| member.set_replicating(true))?;
            replica_sets.iter().try_for_each(|replica_set| replica_set.mark_on_all().map(drop))?;
            mongo.mark()
        };
        let early = groups * 3 / 4;
        let ending = ((groups - early) * mix.group, write(0..early)?);
        let backlog = Self { changes: groups * mix.group, from, until: write(early..groups)?, ending };
        for member in replica_sets.iter().flat_map(|replica_set| &replica_set.members) {
            // Otherwise a storage checkpoint takes a core in the middle of some run.
            member.admin(doc! { "fsync": 1 })?;
        }
        Ok(backlog)
    }

    /// For a slow contender whose time does not include its start.
    pub fn last_quarter(self) -> Self {
        let (changes, from) = self.ending;
        Self { changes, from, ..self }
    }

    /// No changes, for a run that only starts and stops.
    pub fn after_its_end(self) -> Self {
        Self { changes: 0, from: self.until, ..self }
    }

    /// The last quarter is enough to warm up on.
    pub fn in_round(self, round: usize) -> Self {
        if round == 0 { self.last_quarter() } else { self }
    }

    /// Those of the changes, and a tombstone for each delete.
    pub fn records_with_tombstones(self) -> i64 {
        self.changes + self.changes / 10
    }

    /// Has a new stream deliver exactly this backlog.
    pub fn deliver(self, optail: &Optail, round: usize, flags: &[&str]) -> Result<Sample> {
        Sample::of_run(&self.new_stream(optail)?, round, flags, self.changes)
    }

    pub fn new_stream(self, optail: &Optail) -> Result<Optail> {
        let (from, until) = (time_flag(self.from), time_flag(self.until));
        Ok(optail.on_another_host()?.with(&["--include", "shop", "--from", &from, "--until", &until]))
    }
}

fn write_groups(mongo: &MongoClient, mix: Mix, groups: Range<i64>) -> Result<()> {
    std::thread::scope(|scope| {
        let writers: [_; WRITERS] = std::array::from_fn(|writer| {
            let mut share = groups.clone().skip(writer).step_by(WRITERS);
            scope.spawn(move || share.try_for_each(|group| mix.write(mongo, group)))
        });
        writers.into_iter().try_for_each(|writer| writer.join().expect("a writer does not panic"))
    })
}
