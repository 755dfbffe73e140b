//! A deployment, and the record of what has been written to it.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::collection::CollectionModel;
use super::replica_set::{EntryKind, LogEntry, ReplicaSetModel};
use crate::event::Timestamp;
use crate::state::{CONFIG_SHARD, ShardAddress};

/// A cluster has servers for this many shards. It starts without the last.
pub const MAX_SHARDS: usize = 3;

pub struct MongoModel {
    /// The shards, and then the config server. A replica set is the only one.
    pub sets: Vec<ReplicaSetModel>,
    /// The shards that are part of the cluster.
    pub shards: Vec<usize>,
    pub collections: Vec<CollectionModel>,
    /// The oracle: the events that each document must get, by `_id` and in order.
    pub changes: BTreeMap<i32, Vec<ExpectedChange>>,
    /// The operation and the former name of each rename and drop.
    pub collection_changes: Vec<(&'static str, String)>,
    pub prepared: Vec<PreparedPart>,
    /// It is notified when there is something to replicate.
    pub written: Arc<Notify>,
    serial: i32,
}

#[derive(Debug)]
pub struct ExpectedChange {
    pub operation: &'static str,
    pub collection: String,
    /// `None` for a delete.
    pub serial: Option<i32>,
    /// The replica set and the time of the entry that commits it. `None` while its transaction is open.
    pub commit: Option<(usize, Timestamp)>,
}

/// One shard's part of a cross-shard transaction, until it logs the decision.
pub struct PreparedPart {
    pub set: usize,
    pub collection: usize,
    pub document: i32,
    /// The place of its change among those of the document. `None` if the transaction aborts.
    pub change: Option<usize>,
    pub decision: bson::Document,
    /// Each part's replica set and prepare entry. The decision is logged once all of them are committed, and it is `due`.
    pub prepares: [(usize, Timestamp); 2],
    pub due: Instant,
}

impl MongoModel {
    pub fn new(is_sharded: bool) -> Self {
        let names: &[&str] = if is_sharded { &["s0", "s1", "s2", CONFIG_SHARD] } else { &["rs0"] };
        let (collections, changes, collection_changes, prepared, written) = Default::default();
        Self {
            sets: names.iter().map(|name| ReplicaSetModel::new(name)).collect(),
            shards: Vec::from_iter(0..if is_sharded { MAX_SHARDS - 1 } else { 1 }),
            collections,
            changes,
            collection_changes,
            prepared,
            written,
            serial: 0,
        }
    }

    pub fn config_server(&self) -> Option<usize> {
        (self.sets.len() > 1).then_some(MAX_SHARDS)
    }

    pub fn address(&self, set: usize) -> ShardAddress {
        let name = self.sets[set].name.clone();
        ShardAddress { hosts: format!("{name}/{name}-0"), name }
    }

    pub fn set_named(&self, name: &str) -> usize {
        self.sets.iter().position(|set| set.name == name).unwrap()
    }

    pub fn collection_named(&self, name: &str) -> Option<&CollectionModel> {
        self.collections.iter().find(|collection| collection.name() == Some(name))
    }

    pub fn last_write(&self) -> Timestamp {
        self.sets.iter().map(ReplicaSetModel::last_write).max().unwrap_or_default()
    }

    pub fn next_serial(&mut self) -> i32 {
        self.serial += 1;
        self.serial
    }

    pub fn live_collection(&self, rng: &mut Rng) -> Option<usize> {
        rng.choice(Vec::from_iter(
            (0..self.collections.len()).filter(|&it| self.collections[it].name().is_some()),
        ))
    }

    /// One round of replication in each replica set. Returns whether another round would do more.
    pub fn replicate(&mut self, rng: &mut Rng) -> bool {
        let sets = &self.sets;
        let is_decided = |part: &mut PreparedPart| {
            part.due <= Instant::now()
                && sets[part.set].is_writable()
                && part.prepares.iter().all(|&(set, ts)| sets[set].has_committed(ts))
        };
        for part in Vec::from_iter(self.prepared.extract_if(.., is_decided)) {
            let set = &mut self.sets[part.set];
            part.prepares.iter().for_each(|&(_, ts)| set.advance_clock(ts));
            let ts = set.append(EntryKind::TransactionStep, part.decision);
            if let Some(change) = part.change {
                self.changes.get_mut(&part.document).unwrap()[change].commit = Some((part.set, ts));
            }
        }
        self.sets.iter_mut().fold(false, |is_behind, set| set.replicate(rng) | is_behind)
    }

    /// The entry that commits the change.
    pub fn entry_of(&self, change: &ExpectedChange) -> Option<&LogEntry> {
        let (set, ts) = change.commit?;
        let log = &self.sets[set].log;
        log.get(log.partition_point(|entry| entry.ts < ts))
    }
}
