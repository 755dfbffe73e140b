//! Finds the stream's position in each shard, and measures its lag and oplog headroom there.

use std::collections::BTreeMap;
use std::time::Duration;

use bson::Document;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::model::{Kind, Member, Problem, StreamPosition};
use crate::code::Code;
use crate::config::Settings;
use crate::event::{GlobalPosition, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::{Deployment, LagPosition, LagProbe, LagSample, Shard, watched_entries};
use crate::order::Role;
use crate::source::change_stream::StreamLagProbe;
use crate::state::{Checkpoint, CheckpointTable, ROOT_SLOT, ShardAddress, ShardPosition};

/// Enough for one member to be given up on, and for the next to answer.
const SHARD_LIMIT: Duration = Duration::from_secs(8);

/// Takes the place of the shards' names where a change stream has one position for them all.
const WHOLE_CLUSTER: &str = "mongos";

/// The stream's position in one replica set, and what has been measured there.
pub struct ShardSample {
    /// The name of the shard, or else of the replica set.
    pub name: String,
    address: Option<ShardAddress>,
    pub slot: i32,
    global: Option<GlobalPosition>,
    prepared_since: Option<Timestamp>,
    pub members: Vec<Member>,
    pub reading: LagSample,
    pub problem: Option<Problem>,
}

impl ShardSample {
    fn new(set: &str, address: Option<ShardAddress>, global: Option<GlobalPosition>) -> Self {
        Self {
            name: address.as_ref().map_or(set, |address| &address.name).to_owned(),
            address,
            slot: ROOT_SLOT,
            global,
            prepared_since: None,
            members: Vec::new(),
            reading: LagSample::default(),
            problem: None,
        }
    }

    /// Whether every task needs this replica set: it is the only one, or the config server.
    pub fn identifies_deployment(&self) -> bool {
        self.address.as_ref().is_none_or(ShardAddress::is_config)
    }

    fn mark(&self) -> Option<LagPosition> {
        let position = self.global?.position;
        let needed = self.prepared_since.map_or(position.ts(), |since| since.min(position.ts()));
        Some(LagPosition { reached: position.reached(), needed })
    }

    pub fn stream_position(&self) -> StreamPosition {
        StreamPosition {
            position: self.global.map(|global| global.argument()),
            time: self.global.map(|global| global.position.ts().date()),
            lag_seconds: self.reading.lag_seconds,
            headroom_seconds: self.reading.headroom_seconds,
        }
    }

    fn note(&mut self, shard: Option<&Shard>, outcome: Result<LagSample>) {
        let members = shard.map(|shard| shard.replica_set.members()).unwrap_or_default();
        self.members.extend(members.iter().map(|server| Member {
            address: server.member.address().to_owned(),
            role: role_name(server.role).to_owned(),
        }));
        let name = &self.name;
        self.problem = match &outcome {
            Err(failure) => Some(Problem::new(Kind::MongoDb, format!("{name:?}: {}", failure.cause))),
            Ok(LagSample { lacks_majority: Some(why), .. }) => {
                Some(Problem::new(Kind::Majority, format!("{name:?}: waiting for a majority: {why}")))
            }
            Ok(_) => None,
        };
        self.reading = outcome.unwrap_or_default();
    }
}

/// Keeps connections and lag probes from one sample to the next.
pub struct ShardSampler {
    watched: Document,
    probes: BTreeMap<String, ShardProbe>,
    stream_probe: StreamLagProbe,
}

#[derive(Default)]
struct ShardProbe {
    /// A connection of its own, for a shard that this process does not stream.
    shard: Option<Shard>,
    lag: LagProbe,
}

impl ShardSampler {
    pub fn new(settings: &Settings) -> Self {
        Self {
            watched: watched_entries(&settings.decoder.filter),
            probes: BTreeMap::new(),
            stream_probe: StreamLagProbe::default(),
        }
    }

    pub fn disconnect(&mut self) {
        self.probes.clear();
    }

    /// `streamed` are the shards that are connected already. A change stream is measured only with the `settings`.
    pub async fn sample(
        &mut self,
        table: &CheckpointTable,
        deployment: Option<&Deployment>,
        settings: Option<&Settings>,
        streamed: &[Shard],
    ) -> Vec<ShardSample> {
        if let Some(deployment) = deployment.filter(|deployment| !deployment.reads_oplog()) {
            return vec![self.sample_change_stream(table, deployment, settings).await];
        }
        let mut samples = from_checkpoints(table);
        if let Some(deployment) = deployment {
            if samples.is_empty() || table.root.as_ref().is_some_and(Checkpoint::is_through_mongos) {
                samples = from_deployment(table, deployment).await;
            }
            let (mut former, watched) = (std::mem::take(&mut self.probes), &self.watched);
            let mut measurements = Vec::new();
            for shard_sample in &mut samples {
                let mut probe = former.remove(&shard_sample.name).unwrap_or_default();
                measurements.push(async move {
                    probe.measure(shard_sample, deployment, streamed, watched).await;
                    (shard_sample.name.clone(), probe)
                });
            }
            self.probes = join_all(measurements).await.into_iter().collect();
        }
        samples.sort_by(|one, other| one.name.cmp(&other.name));
        samples
    }

    async fn sample_change_stream(
        &mut self,
        table: &CheckpointTable,
        deployment: &Deployment,
        settings: Option<&Settings>,
    ) -> ShardSample {
        let name =
            if deployment.is_cluster() { WHOLE_CLUSTER.to_owned() } else { deployment.identity().name };
        let mut sample = ShardSample::new(&name, None, table.merged().and_then(|it| it.global_position()));
        if let Some(settings) = settings {
            let reading =
                timeout(SHARD_LIMIT, self.stream_probe.read(deployment, settings, sample.mark())).await;
            sample.note(deployment.identity_shard(), reading.unwrap_or_else(|_| Err(no_answer())));
        }
        sample
    }
}

impl ShardProbe {
    async fn measure(
        &mut self,
        shard_sample: &mut ShardSample,
        deployment: &Deployment,
        streamed: &[Shard],
        watched: &Document,
    ) {
        let shared = match shard_sample.identifies_deployment() {
            true => deployment.identity_shard(),
            false => streamed.iter().find(|shard| shard.name() == Some(&shard_sample.name)),
        };
        let mut shard = shared.cloned().or(self.shard.take());
        let reading = async {
            let shard = match (&mut shard, &shard_sample.address) {
                (Some(shard), _) => &*shard,
                (unreached, Some(stored)) => unreached.insert(connect(deployment, stored).await?),
                (None, None) => return Err(no_answer()),
            };
            self.lag.read(&shard.replica_set, shard_sample.mark(), watched).await
        };
        let outcome = timeout(SHARD_LIMIT, reading).await.unwrap_or_else(|_| Err(no_answer()));
        // The connection to a shard that fails is not kept, as the shard may have moved to other hosts.
        self.shard = shard.clone().filter(|_| shared.is_none() && outcome.is_ok());
        shard_sample.note(shard.as_ref(), outcome);
    }
}

fn no_answer() -> Failure {
    let cause = "cannot reach MongoDB: no member answers in time";
    Failure::transient(Code::MongodbUnreachable, cause, "check the members")
}

async fn connect(deployment: &Deployment, stored: &ShardAddress) -> Result<Shard> {
    let listed = listed_shards(deployment).await.into_iter().find(|listed| listed.name == stored.name);
    deployment.shard(listed.unwrap_or_else(|| stored.clone())).await
}

/// The shards can be measured without `mongos`, so the listing gets little time.
async fn listed_shards(deployment: &Deployment) -> Vec<ShardAddress> {
    timeout(SHARD_LIMIT / 4, deployment.listed_shards()).await.ok().and_then(Result::ok).unwrap_or_default()
}

/// The checkpoint of each running task, or else the only one.
pub fn live_checkpoints(table: &CheckpointTable) -> Vec<&Checkpoint> {
    match table.root_task() {
        Some(_) => table.live_tasks().map(|(_, checkpoint)| checkpoint).collect(),
        None => table.root.iter().collect(),
    }
}

fn from_checkpoints(table: &CheckpointTable) -> Vec<ShardSample> {
    let mut samples = BTreeMap::new();
    for checkpoint in live_checkpoints(table) {
        // The root task comes first, and during a split may still have a position in a shard. That shard's own task
        // then replaces the entry.
        let task = checkpoint.task.as_ref().filter(|task| !task.is_root());
        let is_own = |position: &ShardPosition| task.is_none_or(|task| position.is_in(&task.shard));
        for position in checkpoint.positions().into_iter().filter(is_own) {
            let (name, address) = match position.is_through_mongos() {
                true => (WHOLE_CLUSTER, None),
                false => (&*position.set.name, position.shard.clone()),
            };
            let shard_sample = ShardSample {
                slot: task.map_or(ROOT_SLOT, |task| task.slot),
                prepared_since: checkpoint.prepared_since,
                ..ShardSample::new(name, address, Some(position.global_position()))
            };
            samples.insert(shard_sample.name.clone(), shard_sample);
        }
    }
    samples.into_values().collect()
}

/// The shards of a stream whose checkpoint names none: it has never run, or its position was set by hand or
/// reached through `mongos`.
async fn from_deployment(table: &CheckpointTable, deployment: &Deployment) -> Vec<ShardSample> {
    let global = table.root.as_ref().and_then(Checkpoint::global_position);
    let shards = listed_shards(deployment).await.into_iter().map(Some);
    let addresses = shards.chain(deployment.identity_shard().map(|shard| shard.address.clone()));
    addresses.map(|address| ShardSample::new(&deployment.identity().name, address, global)).collect()
}

pub const ROLES: [&str; 4] = ["primary", "secondary", "delayed", "unavailable"];

fn role_name(role: Option<Role>) -> &'static str {
    let [primary, secondary, delayed, unavailable] = ROLES;
    match role {
        Some(Role::Primary) => primary,
        Some(Role::Secondary) => secondary,
        Some(Role::Delayed) => delayed,
        Some(Role::Unavailable) | None => unavailable,
    }
}
