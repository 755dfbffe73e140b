//! Faults of a pool of three daemons on three shards. One shard's owner is held far behind for four faults in seven.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use bson::{Bson, Document, doc};
use futures_util::TryStreamExt;
use mongodb::Collection;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use serde_json::Value;

use super::{DATABASE, Plan, Report, let_time_pass, metadata};
use crate::daemon::Optail;
use crate::oracle::{ServerTraits, change_stream, ensure_same_per_key};
use crate::pool::{Pool, ROOT, hold_back};
use crate::records::read_topic;
use crate::servers::{Broker, Cluster, ClusterPlan};
use crate::workload::{Writers, sharded};
use crate::{Wait, wait_until};

const SHARDS: usize = 3;
const DAEMONS: usize = 3;
const FEWEST_MIGRATIONS: u64 = 11;

#[derive(Debug, Clone, Copy)]
enum Fault {
    KillOwner,
    FreezeOwner,
    DrainOwner,
    KillPool,
    RestartBroker,
    RestartShard,
    /// The pool stops, one daemon runs the stream alone, and the pool starts again.
    RunAlone,
}

struct World {
    cluster: Cluster,
    broker: Broker,
    pool: Pool,
    rng: StdRng,
    is_split: bool,
    is_holding: bool,
}

pub fn run(optail: &Optail, plan: &Plan, mode: &str) -> Result<Report> {
    let (cluster, broker) = (ClusterPlan::of(SHARDS).start()?, Broker::start()?);
    let [accounts, counters] = ["accounts", "counters"].map(|name| cluster.collection(DATABASE, name));
    let mut rng = StdRng::seed_from_u64(plan.seed);
    for collection in [&accounts, &counters] {
        sharded::open_accounts(&cluster, collection, doc! { "k": 1 }, 200, &mut rng)?;
    }
    let optail =
        optail.clone().with(&["--kafka", &broker.address(), "--include", DATABASE, "--key", "document-key"]);
    let optail = optail.with(&["--topic", "events", "--partitions", "6", "--json", "canonical"]);
    let optail = optail.with(if plan.metadata { &metadata::FLAGS } else { &[] });
    let mut pool = Pool::new(&optail, &cluster.uri(), mode).with_short_session_timeout();
    (0..DAEMONS).try_for_each(|_| pool.add(&[]).map(drop))?;
    let mut world = World { cluster, broker, pool, rng, is_split: mode == "shards", is_holding: false };
    world.catch_up()?;

    let from = world.cluster.mark()?;
    // A chunk migration and an open transaction can block each other for seconds, so most migrations are of another
    // collection.
    let writers = [
        Writers::start(&accounts, &[&sharded::WRITES[..], &[move_now_and_then]].concat(), plan.seed),
        Writers::start(&counters, &[sharded::single_write, sharded::move_a_chunk], plan.seed),
    ];
    let faults = world.inject_faults(plan.faults)?;
    // A busy machine makes few migrations in the time that the faults take.
    wait_until("enough chunks to move", || Ok(chunk_migrations(&world.cluster)? >= FEWEST_MIGRATIONS))?;
    // It stops under writes, so the last daemon finds each shard at a time of its own.
    world.pool.stop()?;
    drop(writers);
    world.pool.outsider()?.catch_up(&["--pool", "off"])?;

    let World { cluster, broker, .. } = &world;
    let (server, expected) = (ServerTraits::of(cluster, false)?, change_stream(cluster, from, doc! {})?);
    let published: Vec<_> = read_topic(broker, "events")?
        .iter()
        .map(|it| it.event().map(metadata::without_place))
        .collect::<Result<_>>()?;
    ensure_live_keys_are_current(&published, &accounts)?;
    // The server has no event for the repair of a key whose shard key was updated, nor for a snapshot in its place.
    let is_change =
        |event: &Value| event["_id"].as_str().and_then(|id| id.split('-').nth(1)) != Some("ffffffff");
    let changes = Vec::from_iter(published.into_iter().filter(is_change));
    let comparison = ensure_same_per_key(&changes, &expected, server, true)?;
    let chunk_migrations = chunk_migrations(cluster)?;
    Ok(Report {
        faults,
        changes: expected.len(),
        moved: comparison.moved,
        chunk_migrations,
        metadata: plan.metadata.then(|| metadata::check(broker, "optail", "events", true)).transpose()?,
        ..Report::default()
    })
}

/// Each document that has had an event must be live under its present shard key, and under no other.
fn ensure_live_keys_are_current(published: &[Value], accounts: &Collection<Document>) -> Result<()> {
    let key_of = |document: &Value| (document["_id"].to_string(), document["k"].to_string());
    let (mut changed, mut live) = (BTreeSet::new(), BTreeSet::new());
    for event in published.iter().filter(|event| event["ns"]["coll"] == accounts.name()) {
        let key = key_of(&event["documentKey"]);
        changed.insert(key.0.clone());
        _ = if event["operationType"] == "delete" { live.remove(&key) } else { live.insert(key) };
    }
    let documents: Vec<_> = accounts.find(doc! {}).wait()?.try_collect().wait()?;
    let keys = documents.into_iter().map(|it| key_of(&Bson::from(it).into_canonical_extjson()));
    let current = BTreeSet::from_iter(keys.filter(|(id, _)| changed.contains(id)));
    let (stale, missing) =
        (Vec::from_iter(live.difference(&current)), Vec::from_iter(current.difference(&live)));
    ensure!(stale.is_empty() && missing.is_empty(), "stale keys: {stale:?}; missing keys: {missing:?}");
    Ok(())
}

fn chunk_migrations(cluster: &Cluster) -> Result<u64> {
    let moves = doc! { "what": "moveChunk.commit" };
    Ok(cluster.collection("config", "changelog").count_documents(moves).wait()?)
}

fn move_now_and_then(accounts: &Collection<Document>, rng: &mut StdRng) -> Result<()> {
    if rng.random_ratio(1, 500) { sharded::move_a_chunk(accounts, rng) } else { Ok(()) }
}

impl World {
    fn inject_faults(&mut self, count: usize) -> Result<BTreeMap<String, usize>> {
        use Fault::*;
        let mut tally = BTreeMap::new();
        let mut deck = [KillOwner, FreezeOwner, DrainOwner, KillPool, RestartBroker, RestartShard, RunAlone];
        for number in 0..count {
            if number % deck.len() == 0 {
                deck.shuffle(&mut self.rng);
                self.hold(true)?;
            }
            if number % deck.len() == deck.len() / 2 + 1 {
                self.hold(false)?;
            }
            let fault = deck[number % deck.len()];
            eprintln!("fault {} of {count}: {fault:?}", number + 1);
            self.inject(fault).with_context(|| format!("in {fault:?}"))?;
            *tally.entry(format!("{fault:?}")).or_default() += 1;
            let_time_pass(&mut self.rng);
        }
        self.hold(false)?;
        self.catch_up().map(|()| tally)
    }

    fn hold(&mut self, is_held: bool) -> Result<()> {
        // A pool does not split the stream while it has a snapshot to finish, which a shard that is held back prevents.
        if is_held && self.is_split {
            self.pool.owner("s0")?;
        }
        self.is_holding = is_held;
        hold_back(&self.cluster.shards[0], is_held)
    }

    fn catch_up(&mut self) -> Result<()> {
        self.pool.wait_until_past(self.cluster.mark()?)
    }

    fn inject(&mut self, fault: Fault) -> Result<()> {
        let shard = self.rng.random_range(..SHARDS);
        let task = if self.is_split { format!("s{shard}") } else { ROOT.to_owned() };
        let owner = self.pool.owner(&task)?;
        match fault {
            Fault::KillOwner | Fault::DrainOwner => {
                if matches!(fault, Fault::KillOwner) {
                    self.pool.kill(owner)
                } else {
                    self.pool.drain(owner)
                }?;
                self.pool.owner(&task)?;
                let_time_pass(&mut self.rng);
                self.pool.revive(owner)
            }
            Fault::FreezeOwner => {
                self.pool.run(owner)?.freeze()?;
                self.pool.owner_besides(&task, owner)?;
                let_time_pass(&mut self.rng);
                self.pool.run(owner)?.thaw()
            }
            Fault::KillPool => {
                (0..DAEMONS).try_for_each(|daemon| self.pool.kill(daemon).map(drop))?;
                (0..DAEMONS).try_for_each(|daemon| self.pool.revive(daemon))
            }
            Fault::RestartBroker => {
                self.broker.kill();
                let_time_pass(&mut self.rng);
                self.broker.revive()
            }
            Fault::RestartShard => {
                // A restart would let go of the one that is held back.
                let index = shard.max(1);
                self.cluster.shards[index].members[0].kill();
                let_time_pass(&mut self.rng);
                self.cluster.shards[index].members[0].revive()?;
                self.cluster.shards[index].primary().map(drop)
            }
            Fault::RunAlone => self.run_alone(),
        }
    }

    /// The shard that is held back is let go only once the pool has stopped, so the shards stand far apart.
    fn run_alone(&mut self) -> Result<()> {
        (0..DAEMONS).try_for_each(|daemon| self.pool.drain(daemon).map(drop))?;
        hold_back(&self.cluster.shards[0], false)?;
        let optail = self.pool.outsider()?.with(&["--pool", "off", "--delivery", "exactly-once"]);
        // Members that were killed count as running until the group's timeout.
        let alone = crate::wait_for("the group to be empty", || {
            let mut run = optail.spawn(&[])?;
            let started = run.wait_until_streaming();
            ensure!(started.is_ok() || run.has_reported("pool-running")?, "{started:?}");
            Ok(started.is_ok().then_some(run))
        })?;
        let_time_pass(&mut self.rng);
        alone.kill()?;
        (0..DAEMONS).try_for_each(|daemon| self.pool.revive(daemon))?;
        self.catch_up()?;
        self.hold(self.is_holding)
    }
}
