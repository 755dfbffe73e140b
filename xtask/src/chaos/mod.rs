//! Faults under writes. Two daemons, one for each delivery mode, publish the same changes, and what they leave in
//! Kafka is checked against the server's change stream.

mod daemon;
mod faults;
mod metadata;
mod network;
mod pool;
mod writes;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use anyhow::{Context, Result};
use bson::doc;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use self::daemon::Daemon;
use self::faults::World;
use self::network::Network;
use crate::daemon::Optail;
use crate::oracle::{ServerTraits, change_stream, ensure_same_per_document};
use crate::records::read_topic;
use crate::servers::{Cluster, ClusterPlan, MongoClient, ReplicaSetPlan};
use crate::workload::{Job, Writers, sharded};
use crate::{Wait, wait_until};

const DATABASE: &str = "chaos";

#[derive(clap::Args, Debug, Default)]
pub struct Plan {
    /// Chooses the faults and the writes; their timing still varies
    #[arg(long)]
    pub seed: u64,
    #[arg(long, default_value_t = 32)]
    pub faults: usize,
    /// On two shards, with chunks that keep moving and shard keys that change
    #[arg(long)]
    pub sharded: bool,
    /// A pool of three daemons on three shards, with faults of its own
    #[arg(long, value_parser = ["standby", "shards"], conflicts_with_all = ["sharded", "save_checkpoint_early"])]
    pub pool: Option<String>,
    /// Restart the daemons more often, each time with a random `--source`
    #[arg(long, conflicts_with = "pool")]
    pub change_source: bool,
    /// Also publish the ends of transactions and heartbeats, and check that no transaction is torn and no heartbeat early
    #[arg(long)]
    pub metadata: bool,
    /// Save one checkpoint ahead of what Kafka holds, to see the check fail
    #[arg(long)]
    pub save_checkpoint_early: bool,
}

#[derive(Default)]
pub struct Report {
    pub faults: BTreeMap<String, usize>,
    /// Writes that a primary acknowledged and the replica set then undid, counting only those made for the purpose.
    pub rolled_back: usize,
    pub changes: usize,
    /// Documents that changed shards with their key.
    pub moved: usize,
    /// Restarts with another source, of both daemons together.
    pub source_changes: usize,
    /// Counted only for a pool.
    pub chunk_migrations: u64,
    /// With `--metadata`, what has been checked of the exactly-once stream.
    pub metadata: Option<metadata::Checked>,
    /// `None` for a pool.
    pub repeats_at_least_once: Option<usize>,
}

pub fn run(optail: &Optail, plan: &Plan) -> Result<Report> {
    if let Some(mode) = &plan.pool {
        return pool::run(optail, plan, mode);
    }
    let (election_timeout, mut rng) = (Duration::from_secs(3), StdRng::seed_from_u64(plan.seed));
    let mut cluster = plan
        .sharded
        .then(|| ClusterPlan { members: 3, election_timeout, ..ClusterPlan::of(2) }.start())
        .transpose()?;
    let (mut network, broker) = Network::with_broker()?;
    let (uri, proxied_uri, replica_sets, jobs) = match &mut cluster {
        Some(cluster) => {
            let router = put_behind_proxies(cluster, &mut network)?;
            sharded::open_accounts(
                cluster,
                &cluster.collection(DATABASE, "accounts"),
                doc! { "k": 1 },
                200,
                &mut rng,
            )?;
            cluster.command(DATABASE, doc! { "create": "receipts" })?;
            cluster.admin(doc! { "balancerStart": 1 })?;
            (
                cluster.uri(),
                format!("mongodb://{router}"),
                std::mem::take(&mut cluster.shards),
                [&sharded::WRITES[..], &[sharded::move_a_chunk]].concat(),
            )
        }
        None => {
            let replica_set = ReplicaSetPlan { election_timeout, ..ReplicaSetPlan::of(3) }.start()?;
            let uri = format!(
                "mongodb://{}/?replicaSet={}",
                network.add_replica_set(&replica_set)?.join(","),
                replica_set.name
            );
            let large = plan.metadata.then_some(writes::large_transaction as Job);
            (uri.clone(), uri, vec![replica_set], writes::WRITES.into_iter().chain(large).collect())
        }
    };
    let (mongo, kafka) = (MongoClient::at(&uri)?, network.kafka_address());
    let optail = optail.clone().with(&["--uri", &proxied_uri, "--kafka", &kafka, "--include", DATABASE]);
    let optail = optail.with(&["--topic", "{name}.events", "--partitions", "6", "--json", "canonical"]);
    let optail = optail.with(if plan.metadata { &metadata::FLAGS } else { &[] });
    let mut sources = || plan.change_source.then(|| StdRng::from_rng(&mut rng));
    let daemons = [Daemon::start(&optail, false, sources())?, Daemon::start(&optail, true, sources())?];
    let from = mongo.mark()?;
    let writers = Writers::start(&mongo.collection(DATABASE, "accounts"), &jobs, plan.seed);
    let mut world = World { replica_sets, cluster, broker, network, daemons, rng, doomed: Vec::new() };

    if plan.save_checkpoint_early {
        world.save_checkpoints_early()?;
    }
    let faults = world.inject_faults(plan)?;
    drop(writers);
    world.daemons.iter_mut().try_for_each(Daemon::finish)?;

    let (server, expected) = (ServerTraits::of(&mongo, false)?, change_stream(&mongo, from, doc! {})?);
    let [at_least_once, exactly_once] = world.daemons.each_ref().map(|daemon| {
        let records = read_topic(&world.broker, &format!("{}.events", daemon.name()))?;
        let published: Vec<_> = records
            .iter()
            .map(|record| record.event().map(metadata::without_place))
            .collect::<Result<_>>()?;
        ensure_same_per_document(&published, &expected, server, daemon.exactly_once)
            .with_context(|| format!("the {} stream is wrong", daemon.name()))
    });
    let (repeats_at_least_once, moved) = (at_least_once?.repeats, exactly_once?.moved);
    let mut checked = None;
    for daemon in world.daemons.iter().filter(|_| plan.metadata) {
        let (name, topic) = (daemon.name(), format!("{}.events", daemon.name()));
        let outcome = metadata::check(&world.broker, name, &topic, daemon.exactly_once);
        checked = Some(outcome.with_context(|| format!("the {name} stream is wrong"))?);
    }
    Ok(Report {
        metadata: checked,
        faults,
        rolled_back: world.rolled_back()?,
        changes: expected.len(),
        moved,
        source_changes: world.daemons.iter().map(|daemon| daemon.source_changes).sum(),
        chunk_migrations: 0,
        repeats_at_least_once: Some(repeats_at_least_once),
    })
}

/// Returns the address of the proxy of `mongos`.
fn put_behind_proxies(cluster: &Cluster, network: &mut Network) -> Result<String> {
    let (config_hosts, mut hosts) = (network.add_replica_set(&cluster.config)?, Vec::new());
    for shard in &cluster.shards {
        hosts.extend(network.add_replica_set(shard)?);
    }
    wait_until("the cluster to know its members by their proxies", || {
        let map = cluster.admin(doc! { "getShardMap": 1 })?.get_document("map")?.to_string();
        let stored =
            format!("{:?}", cluster.collection("config", "shards").distinct("host", doc! {}).wait()?);
        Ok(config_hosts.iter().all(|host| map.contains(host))
            && hosts.iter().all(|host| stored.contains(host)))
    })?;
    network.add_server(&cluster.router.address())
}

/// Not a wait for anything: it sets how long a fault, or the pause after it, lasts.
fn let_time_pass(rng: &mut StdRng) {
    std::thread::sleep(Duration::from_millis(rng.random_range(0..2000)));
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{} faults: {:?}", self.faults.values().sum::<usize>(), self.faults)?;
        writeln!(out, "{} changes; none lost, none out of order", self.changes)?;
        if self.moved > 0 {
            writeln!(out, "{} documents changed shards with their key", self.moved)?;
        }
        if self.source_changes > 0 {
            writeln!(out, "{} restarts changed the source", self.source_changes)?;
        }
        if let Some(metadata::Checked { transactions, heartbeats }) = self.metadata {
            writeln!(
                out,
                "{transactions} transactions, none torn; {heartbeats} heartbeats, none ahead of its events"
            )?;
        }
        let Some(repeats) = self.repeats_at_least_once else {
            return write!(out, "{} chunks moved; nothing was repeated", self.chunk_migrations);
        };
        writeln!(out, "{} marked writes were rolled back, and none was published", self.rolled_back)?;
        write!(out, "repeats: {repeats} at least once, none exactly once")
    }
}
