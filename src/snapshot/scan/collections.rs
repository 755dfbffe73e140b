//! The [`Collections`] of a live deployment, and which of its members a snapshot reads.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::list::{await_rename, list_committed, list_uncommitted, listing_server};
use super::lookup::look_up;
use super::plan::plan_scan;
use super::read::read_page;
use super::scanner::ServerScanner;
use crate::config::Settings;
use crate::event::{Collection, Filter, Timestamp};
use crate::failure::Result;
use crate::mongo::{ServerDescription, Shard, Topology};
use crate::order::{Follow, MAX_LAG_SECONDS, Role};
use crate::raw::DocumentBuf;
use crate::runtime::RoundTrip;
use crate::snapshot::collections::{
    Collections, FoundDocuments, Listing, Page, ScanError, ScanOptions, ScanPlan, Scanner, Unavailable,
};
use crate::state::{CollectionSelector, Id, Job, Step};

/// For this long after a failed read, any other member is preferred.
const TIME_AVOIDED: Duration = Duration::from_secs(30);

pub struct LiveCollections {
    topology: Arc<Topology>,
    follow: Follow,
    filter: Filter,
    /// By address.
    avoided: Mutex<HashMap<String, Avoided>>,
}

#[derive(Clone, Copy)]
struct Avoided {
    since: Instant,
    failed_at: Option<Instant>,
}

impl LiveCollections {
    pub fn new(topology: Arc<Topology>, settings: &Settings) -> Self {
        Self {
            topology,
            follow: settings.follow,
            filter: settings.decoder.filter.clone(),
            avoided: Mutex::default(),
        }
    }

    fn best_of(&self, shard: &Shard) -> Option<ServerScanner> {
        let preferred = if self.follow == Follow::Primary { Role::Primary } else { Role::Secondary };
        let (members, last_write) = (shard.replica_set.members(), shard.replica_set.last_write());
        let allowed = members.iter().filter(|it| self.follow == Follow::All || it.role == Some(preferred));
        let best = allowed.filter(|it| self.is_ready(it)).min_by_key(|it| {
            let lags = last_write.seconds.saturating_sub(it.last_write().seconds) > MAX_LAG_SECONDS;
            let is_avoided = self.avoidance(it).is_some_and(|avoided| avoided.since.elapsed() < TIME_AVOIDED);
            (lags, is_avoided, it.role != Some(preferred))
        })?;
        ServerScanner::of_member(best, shard, &self.topology)
    }

    /// The stream waits for each read, so a member whose read has failed is used again only after a newer heartbeat.
    fn is_ready(&self, member: &ServerDescription) -> bool {
        let failed_at = self.avoidance(member).and_then(|avoided| avoided.failed_at);
        member.is_readable() && member.heartbeat.map(|it| it.asked_at) > failed_at
    }

    fn avoidance(&self, description: &ServerDescription) -> Option<Avoided> {
        self.avoided.lock().unwrap_or_else(PoisonError::into_inner).get(description.member.address()).copied()
    }
}

impl Collections for LiveCollections {
    fn is_sharded(&self) -> bool {
        self.topology.is_cluster()
    }

    fn shard_count(&self) -> usize {
        self.topology.shards.iter().filter(|shard| !shard.is_config()).count().max(1)
    }

    fn round_trip(&self) -> RoundTrip {
        self.topology.round_trip()
    }

    fn last_write(&self) -> Timestamp {
        self.topology.last_write()
    }

    fn list<'a>(&'a self, job: Option<&'a Job>, position: Timestamp) -> BoxFuture<'a, Result<Listing>> {
        Box::pin(async move {
            if let Some(rename) = job.and_then(|job| job.rename.as_ref()) {
                await_rename(&self.topology, rename).await?;
            }
            list_committed(&self.topology, &self.filter, job.map(|job| &job.selector), position).await
        })
    }

    fn list_uncommitted<'a>(
        &'a self,
        selector: &'a CollectionSelector,
    ) -> BoxFuture<'a, Result<Vec<Collection>>> {
        list_uncommitted(&self.topology, &self.filter, selector).boxed()
    }

    fn validator<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Option<DocumentBuf>>> {
        Box::pin(async move { listing_server(&self.topology).await?.validator(name).await })
    }

    fn sample<'a>(&'a self, name: &'a str) -> BoxFuture<'a, Result<Vec<DocumentBuf>>> {
        Box::pin(async move { listing_server(&self.topology).await?.sample_by_id(name).await })
    }

    fn scanner(&self) -> Option<Arc<dyn Scanner>> {
        let scanner = match &self.topology.router {
            Some(mongos) => {
                let direct = |shard: &Shard| Some((shard.name()?.to_owned(), self.best_of(shard)?));
                ServerScanner::of_mongos(
                    mongos,
                    self.topology.shards.iter().filter_map(direct).collect(),
                    &self.topology,
                )
            }
            None => self.best_of(&self.topology.shards[0])?,
        };
        Some(Arc::new(scanner))
    }

    fn scanner_of(&self, process: &str) -> Result<Arc<dyn Scanner>, Unavailable> {
        let mut unavailable = Unavailable::ForGood;
        for shard in &self.topology.shards {
            for member in shard.replica_set.members().iter() {
                let Some(heartbeat) = member.heartbeat else {
                    unavailable = Unavailable::ForNow;
                    continue;
                };
                if heartbeat.process.is_some_and(|it| it.to_hex() == process) {
                    let scanner = ServerScanner::of_member(member, shard, &self.topology);
                    return Ok(Arc::new(
                        scanner.filter(|_| self.is_ready(member)).ok_or(Unavailable::ForNow)?,
                    ));
                }
            }
        }
        Err(unavailable)
    }

    fn avoid(&self, address: &str, has_failed: bool) {
        let (mut avoided, now) =
            (self.avoided.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        let failed_at = has_failed.then_some(now).or_else(|| avoided.get(address)?.failed_at);
        avoided.insert(address.to_owned(), Avoided { since: now, failed_at });
    }
}

impl Scanner for ServerScanner {
    fn address(&self) -> &str {
        self.server.address()
    }

    fn plan<'a>(
        &'a self,
        name: &'a str,
        time: Timestamp,
        options: ScanOptions,
    ) -> BoxFuture<'a, Result<ScanPlan, ScanError>> {
        plan_scan(self, name, time, options).boxed()
    }

    fn read<'a>(
        &'a self,
        name: &'a str,
        step: Step,
        time: Timestamp,
        limit: u32,
    ) -> BoxFuture<'a, Result<Page, ScanError>> {
        read_page(self, name, step, time, limit).boxed()
    }

    fn look_up<'a>(
        &'a self,
        name: &'a str,
        ids: &'a [Id],
        time: Timestamp,
    ) -> BoxFuture<'a, Result<FoundDocuments, ScanError>> {
        self.supervised(time, Duration::ZERO, look_up(self, name, ids, time)).boxed()
    }
}
