//! Lists, plans and reads collections as of a time. A page has only a few documents, so that snapshots meet many faults.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bson::doc;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::collection::{CollectionModel, KEYS, LATEST, Version, chunk_bound};
use super::member::{SimMember, raw};
use super::model::MongoModel;
use crate::event::{Collection, Timestamp};
use crate::failure::Result;
use crate::mongo::{Member, ServerDescription, Topology};
use crate::raw::DocumentBuf;
use crate::raw::Value;
use crate::runtime::RoundTrip;
use crate::simulator::world::{PlantedBug, WorldState};
use crate::snapshot::{
    Collections, FoundDocuments, Listing, Page, ScanError, ScanOptions, ScanPlan, Scanner, Unavailable,
};
use crate::state::{
    Advance, CollectionSelector, Id, Job, Key, Layout, Natural, Range, Scan, ScanChoice, Sharded,
    ShardedStep, Sharding, Step,
};

/// The real scanner gives up on a member that lags after this long.
pub const READ_LIMIT: Duration = Duration::from_secs(3);
/// After a failed read, the real scanner leaves a member alone until its next heartbeat.
const REST: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct SimCollections {
    topology: Arc<Topology<SimMember>>,
    /// On a replica set, the member that is read.
    member: Option<ServerDescription<SimMember>>,
    /// By address.
    failed_at: Arc<Mutex<BTreeMap<String, Instant>>>,
}

impl SimCollections {
    pub fn new(topology: Arc<Topology<SimMember>>) -> Self {
        Self { topology, member: None, failed_at: Arc::default() }
    }

    fn is_ready(&self, description: &ServerDescription<SimMember>) -> bool {
        let failed_at = self.failed_at.lock().unwrap().get(description.member.address()).copied();
        description.is_readable() && failed_at.is_none_or(|at| at.elapsed() >= REST)
    }

    fn reading(&self, member: &ServerDescription<SimMember>) -> Arc<dyn Scanner> {
        Arc::new(Self { member: Some(member.clone()), ..self.clone() })
    }

    async fn ask<T>(&self, time: Timestamp, serve: impl FnOnce(&mut WorldState) -> T) -> Result<T> {
        match (&self.topology.router, &self.member) {
            (Some(mongos), _) => mongos.ask(serve).await,
            (None, Some(ServerDescription { member, .. })) => {
                let deadline = Instant::now() + READ_LIMIT;
                member.await_commit(time, READ_LIMIT).await?;
                member.ask(deadline - Instant::now(), serve).await
            }
            (None, None) => {
                self.topology.shards[0].replica_set.primary_preferred().await?.ask(READ_LIMIT, serve).await
            }
        }
    }

    async fn matching(&self, selector: &CollectionSelector) -> Result<Vec<Collection>> {
        let names = self.ask(Timestamp::ZERO, |world| {
            BTreeSet::from_iter(world.mongo.collections.iter().filter_map(|it| it.name().map(str::to_owned)))
        });
        // The spare shard brings no database.
        let is_of_shard = matches!(selector, CollectionSelector::OfShard(_));
        let matching = names.await?.into_iter().filter(|name| selector.includes(name) && !is_of_shard);
        Ok(matching
            .map(|name| Collection {
                name,
                kind: "collection".to_owned(),
                keeps_pre_images: false,
                is_capped: false,
                has_collation: false,
            })
            .collect())
    }

    /// The collection that has this name now, if it can be read as of `time`.
    fn open<'a>(
        mongo: &'a MongoModel,
        name: &str,
        time: Timestamp,
    ) -> Result<&'a CollectionModel, ScanError> {
        let collection = mongo.collection_named(name).ok_or(ScanError::Gone { by: mongo.last_write() })?;
        if collection.named_since() > time { Err(ScanError::Unavailable) } else { Ok(collection) }
    }

    /// Whether a task reads this shard. The whole stream reads them all.
    fn reads_shard(&self, mongo: &MongoModel, set: usize) -> bool {
        self.topology.task_shard.as_ref().is_none_or(|shard| *shard == mongo.sets[set].name)
    }

    fn plan_in(
        &self,
        world: &mut WorldState,
        name: &str,
        time: Timestamp,
        options: ScanOptions,
    ) -> Result<ScanPlan, ScanError> {
        let collection = Self::open(&world.mongo, name, time)?;
        let ids = Vec::from_iter(collection.documents_at(time).map(|version| version.id));
        let process = self.member.as_ref().and_then(|member| member.heartbeat?.process);
        let scan = match (ids.last(), process) {
            _ if collection.is_sharded() => {
                let bounds = [0, 2, collection.chunks.len()].map(|chunk| Key(raw(&chunk_bound(chunk))));
                let (sharding, index) = (sharding_of(collection), Key(raw(&doc! { "k": 1 })));
                Scan::Sharded(Sharded::new(
                    Layout { sharding, index, unmoved: None, since: None },
                    Vec::new(),
                    &bounds,
                ))
            }
            (None, _) => Scan::of_nothing(),
            _ if !self.reads_shard(&world.mongo, 0) => Scan::of_nothing(),
            (Some(&last), Some(process)) if options.choice != ScanChoice::Ranges && world.rng.bool() => {
                Scan::Natural(Natural::new(process.to_hex(), last.into()))
            }
            _ => Scan::by_ranges(ids.iter().map(|&id| id_of(id)).collect(), options.ranges, true),
        };
        Ok(ScanPlan { scan, expected: ids.len() as u64, document_bytes: None })
    }

    fn read_in(
        &self,
        world: &mut WorldState,
        name: &str,
        step: Step,
        time: Timestamp,
        limit: u32,
    ) -> Result<Page, ScanError> {
        let (limit, mongo) = (world.rng.usize(1..4).min(limit as usize), &world.mongo);
        let collection = Self::open(mongo, name, time)?;
        let is_ahead = world.planted_bug == Some(PlantedBug::PageAheadOfStream);
        let all = collection.documents_at(if is_ahead { LATEST } else { time });
        let planned = if let Step::Sharded(layout, _) = &step { Some(&layout.sharding) } else { None };
        if planned != collection.is_sharded().then(|| sharding_of(collection)).as_ref() {
            return Err(ScanError::Outdated);
        }
        let (found, advance): (Vec<_>, _) = match step {
            // A record id is the document's `_id` here.
            Step::Natural(natural) => {
                let found =
                    Vec::from_iter(all.filter(|it| Some(it.id.into()) > natural.resume_after()).take(limit));
                let through = found.last().map(|last| last.id.into());
                (found, Advance::Natural(natural.after_read(through)))
            }
            Step::Range { range: Range { from, from_is_read, to }, .. } => {
                let number = |id: &Option<Id>| id.as_ref().and_then(|id| id.value().as_integer());
                let first = number(&from).map_or(0, |from| from + i64::from(from_is_read));
                let within =
                    all.filter(|it| (first..number(&to).unwrap_or(i64::MAX)).contains(&it.id.into()));
                let found = Vec::from_iter(within.take(if to.is_some() { limit } else { 1 }));
                let last = found.last().map(|last| id_of(last.id));
                (found, Advance::Range { to, last })
            }
            Step::Sharded(layout, ShardedStep::Range(mut range)) => {
                let keys = key_number(&range.from)..key_number(&range.to);
                let mut found = Vec::from_iter(all.filter(|it| {
                    let (since, owner) = collection.owner_at(it.key, time);
                    keys.contains(&it.key) && self.reads_shard(mongo, owner) && Some(since) >= layout.since
                }));
                found.sort_by_key(|it| it.key);
                // A read ends between two keys.
                let end = found.get(limit - 1).map(|last| last.key + 1).filter(|end| keys.contains(end));
                found.retain(|it| end.is_none_or(|end| it.key < end));
                range.from = end.map_or(range.to.clone(), |end| Key(raw(&doc! { "k": end })));
                (found, Advance::Sharded(ShardedStep::Range(range)))
            }
            Step::Sharded(_, ShardedStep::RereadIds(mut ids)) => {
                ids.truncate(limit);
                let is_wanted = |it: &Version| {
                    ids.contains(&id_of(it.id))
                        && self.reads_shard(mongo, collection.owner_at(it.key, time).1)
                };
                (all.filter(is_wanted).collect(), Advance::Sharded(ShardedStep::RereadIds(ids)))
            }
            Step::Sharded(_, ShardedStep::Direct { .. }) => unreachable!("the model plans no direct scan"),
        };
        let is_dropped =
            |it: &Version| world.planted_bug == Some(PlantedBug::IncompletePage) && it.serial != it.id;
        let documents = found
            .iter()
            .filter(|it| !is_dropped(it))
            .map(|version| raw(&version.document()).into())
            .collect();
        Ok(Page { documents, advance, took: Duration::from_millis(1) })
    }
}

impl Collections for SimCollections {
    fn is_sharded(&self) -> bool {
        self.topology.is_cluster()
    }

    fn shard_count(&self) -> usize {
        self.topology.shards.len() - usize::from(self.is_sharded())
    }

    fn round_trip(&self) -> RoundTrip {
        self.topology.round_trip()
    }

    fn last_write(&self) -> Timestamp {
        self.topology.last_write()
    }

    fn list<'a>(&'a self, job: Option<&'a Job>, _: Timestamp) -> BoxFuture<'a, Result<Listing>> {
        Box::pin(async move {
            let collections = match job {
                Some(job) => self.matching(&job.selector).await?,
                None => Vec::new(),
            };
            let last_write = |world: &mut WorldState| {
                let sets = self
                    .topology
                    .shards
                    .iter()
                    .map(|shard| world.mongo.set_named(&shard.replica_set.identity.name));
                sets.map(|set| world.mongo.sets[set].last_write()).max().unwrap_or_default()
            };
            Ok(Listing { collections, time: self.ask(Timestamp::ZERO, last_write).await? })
        })
    }

    fn list_uncommitted<'a>(
        &'a self,
        selector: &'a CollectionSelector,
    ) -> BoxFuture<'a, Result<Vec<Collection>>> {
        self.matching(selector).boxed()
    }

    /// Only rows ask for this and for a sample, and the simulator runs none.
    fn validator<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<Option<DocumentBuf>>> {
        std::future::ready(Ok(None)).boxed()
    }

    fn sample<'a>(&'a self, _: &'a str) -> BoxFuture<'a, Result<Vec<DocumentBuf>>> {
        std::future::ready(Ok(Vec::new())).boxed()
    }

    fn scanner(&self) -> Option<Arc<dyn Scanner>> {
        if self.is_sharded() {
            return Some(Arc::new(self.clone()));
        }
        let members = self.topology.shards[0].replica_set.members();
        let best = members
            .iter()
            .filter(|member| self.is_ready(member))
            .max_by_key(|it| it.heartbeat.map(|it| it.last_committed));
        best.map(|member| self.reading(member))
    }

    fn scanner_of(&self, process: &str) -> Result<Arc<dyn Scanner>, Unavailable> {
        let members = self.topology.shards[0].replica_set.members();
        let process_of = |member: &ServerDescription<SimMember>| Some(member.heartbeat?.process?.to_hex());
        match members.iter().find(|member| process_of(member).as_deref() == Some(process)) {
            Some(member) if self.is_ready(member) => Ok(self.reading(member)),
            Some(_) => Err(Unavailable::ForNow),
            None if members.iter().all(|member| member.heartbeat.is_some()) => Err(Unavailable::ForGood),
            None => Err(Unavailable::ForNow),
        }
    }

    fn avoid(&self, address: &str, has_failed: bool) {
        if has_failed {
            self.failed_at.lock().unwrap().insert(address.to_owned(), Instant::now());
        }
    }
}

impl Scanner for SimCollections {
    fn address(&self) -> &str {
        self.member.as_ref().map_or("mongos", |description| description.member.address())
    }

    fn plan<'a>(
        &'a self,
        name: &'a str,
        time: Timestamp,
        options: ScanOptions,
    ) -> BoxFuture<'a, Result<ScanPlan, ScanError>> {
        Box::pin(async move { self.ask(time, |world| self.plan_in(world, name, time, options)).await? })
    }

    fn read<'a>(
        &'a self,
        name: &'a str,
        step: Step,
        time: Timestamp,
        limit: u32,
    ) -> BoxFuture<'a, Result<Page, ScanError>> {
        Box::pin(async move { self.ask(time, |world| self.read_in(world, name, step, time, limit)).await? })
    }

    fn look_up<'a>(
        &'a self,
        name: &'a str,
        ids: &'a [Id],
        time: Timestamp,
    ) -> BoxFuture<'a, Result<FoundDocuments, ScanError>> {
        let look_up = move |world: &mut WorldState| {
            let (collection, ids) =
                (Self::open(&world.mongo, name, time)?, &ids[..world.rng.usize(1..8).min(ids.len())]);
            let is_blind = world.planted_bug == Some(PlantedBug::SweepWithoutLookup);
            let found = collection.documents_at(time).filter(|it| !is_blind && ids.contains(&id_of(it.id)));
            Ok(FoundDocuments {
                documents: found.map(|version| raw(&version.document()).into()).collect(),
                ids: ids.len(),
                shard_key: collection.is_sharded().then(|| sharding_of(collection).key),
            })
        };
        Box::pin(async move { self.ask(time, look_up).await? })
    }
}

fn sharding_of(collection: &CollectionModel) -> Sharding {
    Sharding { chunks: Key(raw(&doc! { "uuid": collection.uuid })), key: Key(raw(&doc! { "k": 1 })) }
}

fn id_of(id: i32) -> Id {
    Id::of(raw(&doc! { "_id": id }).view()).unwrap()
}

fn key_number(key: &Key) -> i32 {
    let number = key.0.view().at(b"k").and_then(Value::as_integer);
    number.map_or(if key.is_top() { KEYS } else { 0 }, |number| number as i32)
}
