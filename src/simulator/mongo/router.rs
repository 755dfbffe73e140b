//! How a daemon finds the servers: the `mongos`, and the monitor of each replica set.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::time::sleep;

use super::member::{SimMember, find_by_ids};
use super::model::MAX_SHARDS;
use super::replica_set::MemberStatus;
use crate::event::Timestamp;
use crate::failure::Result;
use crate::mongo::{Deployment, Found, Query, ReplicaSet, Router, ServerDescription, Shard};
use crate::order::Role;
use crate::raw::{DocumentBuf, Value};
use crate::runtime::RoundTrip;
use crate::simulator::link::{Link, Reachability, no_answer};
use crate::simulator::world::{Service, WorldState};
use crate::state::ShardAddress;

const MONITOR_INTERVAL: Duration = Duration::from_secs(1);
/// A member that has been silent for this long counts as unavailable.
const SILENCE_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct SimMongos {
    link: Link,
    cluster_time: Arc<Mutex<Timestamp>>,
}

pub async fn discover(link: Link) -> Result<Deployment<SimMember>> {
    let config_server = link.world.with(|world| Some(world.mongo.address(world.mongo.config_server()?)));
    let mongos = SimMongos { link, cluster_time: Arc::default() };
    let replica_set = mongos.monitor(if config_server.is_some() { MAX_SHARDS } else { 0 }).await?;
    let router = config_server.is_some().then_some(mongos);
    Ok(Deployment::new(Shard::new(config_server, replica_set), router))
}

impl SimMongos {
    /// A `mongos` answers while the config server has a primary.
    pub async fn ask<T>(&self, serve: impl FnOnce(&mut WorldState) -> T) -> Result<T> {
        let reachability = |world: &WorldState| match world.mongo.sets[MAX_SHARDS].is_writable() {
            true => Reachability::Answers,
            false => Reachability::Silent,
        };
        self.link.call(Service::Mongo, Duration::from_secs(10), reachability, serve).await
    }

    async fn monitor(&self, set: usize) -> Result<ReplicaSet<SimMember>> {
        let members = [0, 1, 2]
            .map(|place| SimMember::new(self.link.clone(), set, place, Arc::clone(&self.cluster_time)));
        let any_answers = |world: &WorldState| match members
            .iter()
            .any(|it| it.reachability(world) == Reachability::Answers)
        {
            true => Reachability::Answers,
            false => Reachability::RefusesConnections,
        };
        let first = |world: &mut WorldState| {
            (world.mongo.sets[set].identity(), members.each_ref().map(|member| describe(member, world, None)))
        };
        let (identity, mut described) =
            self.link.call(Service::Mongo, SILENCE_LIMIT, any_answers, first).await?;
        let (replica_set, updater) = ReplicaSet::new(identity, described.clone().into());
        let link = self.link.clone();
        tokio::spawn(async move {
            while updater.report(None, described.clone().into()) {
                sleep(MONITOR_INTERVAL).await;
                link.travel().await;
                described = link
                    .world
                    .with(|world| described.map(|last| describe(&last.member.clone(), world, Some(last))));
            }
        });
        Ok(replica_set)
    }
}

impl Router<SimMember> for SimMongos {
    async fn shards(&self, _: Option<Timestamp>) -> Result<Vec<ShardAddress>> {
        self.ask(|world| world.mongo.shards.iter().map(|&set| world.mongo.address(set)).collect()).await
    }

    async fn connect(&self, shard: &ShardAddress) -> Result<ReplicaSet<SimMember>> {
        self.monitor(self.link.world.with(|world| world.mongo.set_named(&shard.name))).await
    }

    async fn find(&self, query: Query<'_>) -> Result<Found> {
        self.ask(|world| find_by_ids(&world.mongo, query)).await
    }

    async fn sharded_beyond_id(&self) -> Result<Vec<String>> {
        self.ask(|world| {
            let sharded = world.mongo.collections.iter().filter(|collection| collection.is_sharded());
            sharded.filter_map(|collection| collection.name().map(str::to_owned)).collect()
        })
        .await
    }

    async fn collection_name(&self, uuid: &DocumentBuf, time: Timestamp) -> Result<Option<String>> {
        let uuid = uuid.view().at(b"uuid").and_then(Value::as_integer);
        self.ask(|world| {
            world.mongo.collections.iter().find(|it| Some(it.uuid.into()) == uuid)?.name_at(time)
        })
        .await
    }

    fn round_trip(&self) -> RoundTrip {
        self.link.round_trip()
    }

    fn known_cluster_time(&self) -> Timestamp {
        *self.cluster_time.lock().unwrap()
    }

    async fn fresh_cluster_time(&self) -> Result<Timestamp> {
        self.ask(|world| world.mongo.last_write()).await
    }

    fn logs_moves_as_drops(&self) -> bool {
        false
    }
}

/// A member that has only just fallen silent keeps its `last` description.
fn describe(
    member: &SimMember,
    world: &WorldState,
    last: Option<ServerDescription<SimMember>>,
) -> ServerDescription<SimMember> {
    let set = &world.mongo.sets[member.set];
    let (model, member) = (&set.members[member.place], member.clone());
    let is_cut_off = world.processes[member.link.process].cut_off_from == Some(Service::Mongo);
    match model.state {
        MemberStatus::Frozen { since } if since.elapsed() < SILENCE_LIMIT => {
            last.unwrap_or(ServerDescription { member, role: None, heartbeat: None, failure: None })
        }
        MemberStatus::Up | MemberStatus::CutOff if !is_cut_off => {
            let is_primary = model.doomed_write.is_some() || set.primary == Some(member.place);
            let role = Some(if is_primary { Role::Primary } else { Role::Secondary });
            ServerDescription { heartbeat: Some(member.heartbeat_in(world)), member, role, failure: None }
        }
        _ => {
            let failure = Some(Arc::new(no_answer(Service::Mongo, "does not answer")));
            ServerDescription { member, role: Some(Role::Unavailable), heartbeat: None, failure }
        }
    }
}
