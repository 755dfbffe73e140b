//! From checkpoints to a status: where the stream stands in each shard, and how that compares with the oplog.

use std::collections::BTreeMap;
use std::time::Duration;

use bson::Document;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::model::{self, Copying, Kind, Member, Place, PoolDaemon, Problem, Snapshot, Status};
use crate::checkpoint::{Checkpoint, ROOT_SLOT, Register, Resumption, ShardAddress, Standing};
use crate::code::Code;
use crate::config::Settings;
use crate::event::{Cut, Timestamp};
use crate::failure::{Failure, Result};
use crate::order::Role;
use crate::sink::PoolMember;
use crate::source::{Deployment, Gauge, Mark, Reading, Shard, watched_entries};

/// Enough for one member to be given up on, and for the next to answer.
const SHARD_LIMIT: Duration = Duration::from_secs(8);

/// One replica set's part in the stream.
pub struct Part {
    /// Of the shard, or else of the replica set.
    pub name: String,
    address: Option<ShardAddress>,
    slot: i32,
    cut: Option<Cut>,
    prepared_since: Option<Timestamp>,
    members: Vec<Member>,
    pub reading: Reading,
    pub trouble: Option<Problem>,
}

impl Part {
    fn new(set: &str, address: Option<ShardAddress>, cut: Option<Cut>) -> Self {
        Self {
            name: address.as_ref().map_or(set, |address| &address.name).to_owned(),
            address,
            slot: ROOT_SLOT,
            cut,
            prepared_since: None,
            members: Vec::new(),
            reading: Reading::default(),
            trouble: None,
        }
    }

    /// Whether every unit needs it: the only replica set, or the config server.
    pub fn is_anchor(&self) -> bool {
        self.address.as_ref().is_none_or(ShardAddress::is_config)
    }

    fn mark(&self) -> Option<Mark> {
        let position = self.cut?.position;
        let needed = self.prepared_since.map_or(position.ts(), |since| since.min(position.ts()));
        Some(Mark { reached: position.reached(), needed })
    }

    fn place(&self) -> Place {
        Place {
            position: self.cut.map(|cut| cut.argument()),
            time: self.cut.map(|cut| cut.position.ts().date()),
            lag_seconds: self.reading.lag_seconds,
            headroom_seconds: self.reading.headroom_seconds,
        }
    }

    fn note(&mut self, shard: Option<&Shard>, outcome: Result<Reading>) {
        let seats = shard.map(|shard| shard.roster.seats()).unwrap_or_default();
        self.members.extend(seats.iter().map(|seat| Member {
            address: seat.member.address().to_owned(),
            role: role_name(seat.role).to_owned(),
        }));
        let name = &self.name;
        self.trouble = match &outcome {
            Err(failure) => Some(Problem::new(Kind::MongoDb, format!("{name:?}: {}", failure.cause))),
            Ok(Reading { lacks_majority: Some(why), .. }) => {
                Some(Problem::new(Kind::Majority, format!("{name:?}: waiting for a majority: {why}")))
            }
            Ok(_) => None,
        };
        self.reading = outcome.unwrap_or_default();
    }
}

/// What lasts from one survey to the next.
pub struct Surveyor {
    watched: Document,
    stations: BTreeMap<String, Station>,
}

#[derive(Default)]
struct Station {
    /// A connection of its own, for a shard that this process does not stream.
    shard: Option<Shard>,
    gauge: Gauge,
}

impl Surveyor {
    pub fn new(settings: &Settings) -> Self {
        Self { watched: watched_entries(&settings.decoder.filter), stations: BTreeMap::new() }
    }

    pub fn disconnect(&mut self) {
        self.stations.clear();
    }

    /// `streamed` are the shards that are connected already.
    pub async fn survey(
        &mut self,
        register: &Register,
        deployment: Option<&Deployment>,
        streamed: &[Shard],
    ) -> Vec<Part> {
        let mut parts = stored_parts(register);
        if let Some(deployment) = deployment {
            if parts.is_empty() {
                parts = unmet_parts(register, deployment).await;
            }
            let (mut former, watched) = (std::mem::take(&mut self.stations), &self.watched);
            let mut visits = Vec::new();
            for part in &mut parts {
                let mut station = former.remove(&part.name).unwrap_or_default();
                visits.push(async move {
                    station.visit(part, deployment, streamed, watched).await;
                    (part.name.clone(), station)
                });
            }
            self.stations = join_all(visits).await.into_iter().collect();
        }
        parts.sort_by(|one, other| one.name.cmp(&other.name));
        parts
    }
}

impl Station {
    async fn visit(
        &mut self,
        part: &mut Part,
        deployment: &Deployment,
        streamed: &[Shard],
        watched: &Document,
    ) {
        let shared = match part.is_anchor() {
            true => Some(deployment.anchor()),
            false => streamed.iter().find(|shard| shard.name() == Some(&part.name)),
        };
        let mut shard = shared.cloned().or(self.shard.take());
        let reading = async {
            let shard = match (&mut shard, &part.address) {
                (Some(shard), _) => &*shard,
                (unreached, Some(stored)) => unreached.insert(connect(deployment, stored).await?),
                (None, None) => deployment.anchor(),
            };
            self.gauge.read(&shard.roster, part.mark(), watched).await
        };
        let outcome = timeout(SHARD_LIMIT, reading).await.unwrap_or_else(|_| {
            Err(Failure::transient(
                Code::MongodbUnreachable,
                "cannot reach MongoDB: no member answers in time",
                "check the members",
            ))
        });
        // One that fails is looked for anew, as it may have moved.
        self.shard = shard.clone().filter(|_| shared.is_none() && outcome.is_ok());
        part.note(shard.as_ref(), outcome);
    }
}

async fn connect(deployment: &Deployment, stored: &ShardAddress) -> Result<Shard> {
    let listed = listed_shards(deployment).await.into_iter().find(|listed| listed.name == stored.name);
    deployment.shard(listed.unwrap_or_else(|| stored.clone())).await
}

/// The shards can be measured without `mongos`, so it gets little time.
async fn listed_shards(deployment: &Deployment) -> Vec<ShardAddress> {
    timeout(SHARD_LIMIT / 4, deployment.listed_shards()).await.ok().and_then(Result::ok).unwrap_or_default()
}

fn checkpoints(register: &Register) -> Vec<&Checkpoint> {
    match register.division() {
        Some(_) => register.live_units().map(|(_, checkpoint)| checkpoint).collect(),
        None => register.root.iter().collect(),
    }
}

fn stored_parts(register: &Register) -> Vec<Part> {
    let mut parts = BTreeMap::new();
    for checkpoint in checkpoints(register) {
        // The root comes first, and may still stand in a shard that it is shedding.
        let unit = checkpoint.unit.as_ref().filter(|unit| !unit.is_root());
        let is_own = |standing: &Standing| unit.is_none_or(|unit| standing.is_in(&unit.shard));
        for standing in checkpoint.standings().into_iter().filter(is_own) {
            let part = Part {
                slot: unit.map_or(ROOT_SLOT, |unit| unit.slot),
                prepared_since: checkpoint.prepared_since,
                ..Part::new(&standing.set.name, standing.shard.clone(), Some(standing.cut()))
            };
            parts.insert(part.name.clone(), part);
        }
    }
    parts.into_values().collect()
}

/// For a stream that has never run, or whose position was set by hand.
async fn unmet_parts(register: &Register, deployment: &Deployment) -> Vec<Part> {
    let cut = match register.root.as_ref().map(Checkpoint::resumption) {
        Some(Resumption::At(cut)) => Some(cut),
        _ => None,
    };
    let shards = listed_shards(deployment).await.into_iter().map(Some);
    let addresses = shards.chain([deployment.anchor().address.clone()]);
    addresses.map(|address| Part::new(&deployment.identity().name, address, cut)).collect()
}

/// `own` gives the owner of a shard that runs here, which the `roll` may not show yet.
pub fn describe(
    name: &str,
    register: &Register,
    parts: &[Part],
    roll: Option<&[PoolMember]>,
    own: impl Fn(&Part) -> Option<String>,
) -> Status {
    let shards = Vec::from_iter(parts.iter().map(|part| {
        let holder = roll.into_iter().flatten().find(|member| member.slots.contains(&part.slot));
        model::Shard {
            name: part.name.clone(),
            owner: own(part).or_else(|| Some(holder?.daemon.clone())),
            place: part.place(),
            members: part.members.clone(),
        }
    }));
    let fallen = parts.iter().filter(|part| part.reading.headroom_seconds.is_some_and(i64::is_negative));
    let warnings = fallen.map(|part| {
        Problem::new(Kind::State, format!("{:?}: the checkpoint has fallen off the oplog", part.name))
    });
    let cut = register.whole().and_then(|whole| whole.cut());
    Status {
        place: Place {
            position: cut.map(|cut| cut.argument()),
            time: cut.map(|cut| cut.position.ts().date()),
            // The worst is known only if all are.
            lag_seconds: of_all(parts, |it| it.lag_seconds).and_then(|all| all.into_iter().max()),
            headroom_seconds: of_all(parts, |it| it.headroom_seconds).and_then(|all| all.into_iter().min()),
        },
        warnings: warnings.collect(),
        daemons: roll.map(|roll| daemons(roll, &shards)),
        shards,
        snapshot: snapshot(register),
        ..Status::of(name)
    }
}

fn of_all<T>(parts: &[Part], figure: fn(&Reading) -> Option<T>) -> Option<Vec<T>> {
    parts.iter().map(|part| figure(&part.reading)).collect()
}

fn daemons(roll: &[PoolMember], shards: &[model::Shard]) -> Vec<PoolDaemon> {
    let mut owned = BTreeMap::from_iter(roll.iter().map(|member| (&member.daemon, Vec::new())));
    for shard in shards {
        shard.owner.iter().for_each(|owner| owned.entry(owner).or_default().push(shard.name.clone()));
    }
    owned.into_iter().map(|(name, shards)| PoolDaemon { name: name.clone(), shards }).collect()
}

fn snapshot(register: &Register) -> Option<Snapshot> {
    let checkpoints = checkpoints(register);
    let mut counts = BTreeMap::<_, (u64, u64)>::new();
    for copy in checkpoints.iter().flat_map(|checkpoint| checkpoint.snapshots.copies()) {
        let (copied, expected) = counts.entry(copy.name.clone()).or_default();
        *copied += copy.copied;
        *expected += copy.expected.max(copy.copied);
    }
    let copying =
        counts.into_iter().map(|(namespace, (copied, expected))| Copying { namespace, copied, expected });
    checkpoints.iter().any(|it| it.snapshots.is_busy()).then(|| Snapshot { copying: copying.collect() })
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
