//! A sharded cluster: a config server, shards named `s0`, `s1` and so on, and one `mongos`.

use std::ops::{Deref, DerefMut};
use std::panic::resume_unwind;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use bson::{Document, doc};

use super::{MongoClient, Mongod, ReplicaSet, ReplicaSetPlan, default_mongodb, start_each};
use crate::{Wait, wait_until};

pub struct ClusterPlan {
    pub version: &'static str,
    pub shards: usize,
    /// Of each shard.
    pub members: usize,
    pub election_timeout: Duration,
    pub cache_gigabytes: f64,
    pub oplog_megabytes: u32,
    /// How long a chunk's documents stay behind on the shard that it left.
    pub orphan_seconds: u32,
    /// For the members of each shard.
    pub options: Vec<String>,
}

impl ClusterPlan {
    pub fn of(shards: usize) -> Self {
        let ReplicaSetPlan { election_timeout, cache_gigabytes, oplog_megabytes, .. } = ReplicaSetPlan::of(1);
        Self {
            version: default_mongodb(),
            shards,
            members: 1,
            election_timeout,
            cache_gigabytes,
            oplog_megabytes,
            orphan_seconds: 0,
            options: Vec::new(),
        }
    }

    /// The balancer is off, so that chunks move only when they are told to.
    pub fn start(self) -> Result<Cluster> {
        let (config_and_router, shards) = thread::scope(|scope| {
            let shards = scope.spawn(|| start_each(self.shards, |number| self.start_shard(number)));
            (self.start_config_and_router(), shards.join().unwrap_or_else(|panic| resume_unwind(panic)))
        });
        let (config, router) = config_and_router?;
        let mongo = MongoClient::at(&uri_of(&router))?;
        let mut cluster = Cluster { router, shards: Vec::new(), config, mongo, plan: self };
        for shard in shards? {
            cluster.register(shard)?;
        }
        cluster.admin(doc! { "balancerStop": 1 })?;
        Ok(cluster)
    }

    fn start_config_and_router(&self) -> Result<(ReplicaSet, Mongod)> {
        let options = [
            "--configsvr",
            "--setParameter=reshardingMinimumOperationDurationMillis=0",
            // On a busy machine the default of 5 s passes, and the resharding is given up.
            "--setParameter=reshardingCriticalSectionTimeoutMillis=180000",
            // Otherwise the balancer spreads the server's own collection of sessions over a thousand chunks.
            "--setParameter=disableLogicalSessionCacheRefresh=true",
        ];
        let config =
            ReplicaSetPlan { options: options.map(str::to_owned).into(), ..self.replica_set_plan("cfg", 1) }
                .start()?;
        // Servers that have this setting would wait 30 s in each resharding.
        drop(
            config.admin(
                doc! { "setParameter": 1, "reshardingDelayBeforeRemainingOperationTimeQueryMillis": 0 },
            ),
        );
        let router = Mongod::start(self.version, vec![format!("--configdb={}", config.connection_string())])?;
        Ok((config, router))
    }

    fn start_shard(&self, number: usize) -> Result<ReplicaSet> {
        let delay = format!("--setParameter=orphanCleanupDelaySecs={}", self.orphan_seconds);
        let options = [&["--shardsvr".to_owned(), delay], &self.options[..]].concat();
        ReplicaSetPlan { options, ..self.replica_set_plan(&format!("s{number}"), self.members) }.start()
    }

    fn replica_set_plan(&self, name: &str, members: usize) -> ReplicaSetPlan {
        ReplicaSetPlan {
            name: name.to_owned(),
            version: self.version,
            election_timeout: self.election_timeout,
            cache_gigabytes: self.cache_gigabytes,
            oplog_megabytes: self.oplog_megabytes,
            ..ReplicaSetPlan::of(members)
        }
    }
}

pub struct Cluster {
    pub router: Mongod,
    /// Includes the shards that have been removed.
    pub shards: Vec<ReplicaSet>,
    pub config: ReplicaSet,
    mongo: MongoClient,
    plan: ClusterPlan,
}

impl Deref for Cluster {
    type Target = MongoClient;

    fn deref(&self) -> &MongoClient {
        &self.mongo
    }
}

impl DerefMut for Cluster {
    fn deref_mut(&mut self) -> &mut MongoClient {
        &mut self.mongo
    }
}

impl Cluster {
    pub fn uri(&self) -> String {
        uri_of(&self.router)
    }

    /// Returns its name.
    pub fn add_shard(&mut self) -> Result<String> {
        self.register(self.plan.start_shard(self.shards.len())?)
    }

    /// Adds a replica set that `prepare` has first written to. A server takes such writes only without `--shardsvr`.
    pub fn add_shard_with(&mut self, prepare: impl FnOnce(&ReplicaSet) -> Result<()>) -> Result<String> {
        let mut shard = self.plan.replica_set_plan(&format!("s{}", self.shards.len()), 1).start()?;
        prepare(&shard)?;
        shard.members[0].restart_with("--shardsvr")?;
        shard.elect_any()?;
        self.register(shard)
    }

    fn register(&mut self, shard: ReplicaSet) -> Result<String> {
        let name = shard.name.clone();
        self.admin(doc! { "addShard": shard.connection_string(), "name": &name })?;
        self.shards.push(shard);
        Ok(name)
    }

    /// Its servers keep running.
    pub fn remove_shard(&self, name: &str) -> Result<()> {
        let mut reply = Document::new();
        let removed = wait_until("a shard to be removed", || {
            reply = self.admin(doc! { "removeShard": name })?;
            Ok(reply.get_str("state")? == "completed")
        });
        removed.with_context(|| reply.to_string())
    }

    /// The first step of a removal: its chunks and databases move to `recipient`.
    pub fn drain_shard(&self, name: &str, recipient: &str) -> Result<()> {
        self.admin(doc! { "removeShard": name })?;
        wait_until("a shard to be drained", || {
            let find = |collection, filter| self.collection("config", collection).find_one(filter).wait();
            // The balancer would take ten seconds for each round.
            let step = if let Some(chunk) = find("chunks", doc! { "shard": name })? {
                let owner =
                    find("collections", doc! { "uuid": chunk.get("uuid") })?.context("no collection")?;
                doc! { "moveChunk": owner.get("_id"), "bounds": [chunk.get("min"), chunk.get("max")], "to": recipient }
            } else if let Some(database) = find("databases", doc! { "primary": name })? {
                doc! { "movePrimary": database.get("_id"), "to": recipient }
            } else {
                return Ok(true);
            };
            // It may conflict with another migration, and is then tried again.
            drop(self.admin(step));
            Ok(false)
        })
    }

    /// Shards a collection by ranges, and assigns its chunks round-robin, starting with `s0`.
    pub fn shard_by_ranges(&self, namespace: &str, key: Document, cuts: &[Document]) -> Result<()> {
        self.shard(namespace, key)?;
        cuts.iter().try_for_each(|cut| self.admin(doc! { "split": namespace, "middle": cut }).map(drop))?;
        for (cut, shard) in
            cuts.iter().zip((0..self.plan.shards).cycle().skip(1)).filter(|&(_, shard)| shard > 0)
        {
            self.move_chunk(namespace, cut.clone(), &format!("s{shard}"))?;
        }
        Ok(())
    }

    /// Its database has `s0` as its primary shard.
    pub fn shard(&self, namespace: &str, key: Document) -> Result<()> {
        self.admin(doc! { "enableSharding": namespace.split('.').next(), "primaryShard": "s0" })?;
        self.admin(doc! { "shardCollection": namespace, "key": key }).map(drop)
    }

    /// Moves the chunk that holds this shard key.
    pub fn move_chunk(&self, namespace: &str, key: Document, to: &str) -> Result<()> {
        self.admin(doc! { "moveChunk": namespace, "find": key, "to": to }).map(drop)
    }
}

fn uri_of(router: &Mongod) -> String {
    format!("mongodb://{}/?appName=cluster", router.address())
}
