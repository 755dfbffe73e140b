//! Finds the collections that a job is to copy.

use std::time::{Duration, Instant};

use bson::doc;
use futures_util::{StreamExt, TryStreamExt, stream};
use mongodb::Client;

use crate::code::Code;
use crate::event::{Filter, Namespace, Timestamp};
use crate::failure::{Failure, Result};
use crate::snapshot::{Rename, Wanted};
use crate::source::error::{UNAUTHORIZED, may_not_read, refused};
use crate::source::member::{Member, max_time_ms};
use crate::source::start::freshest;
use crate::source::{Collection, Roster, Topology};

const COUNTS_AT_ONCE: usize = 8;
const COMMIT_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const RENAME_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const RENAME_PATIENCE: Duration = Duration::from_secs(5);

pub struct Survey {
    /// In order of name, views included. The account may read each that holds documents.
    pub collections: Vec<Collection>,
    /// The set's last write when it was done. Whatever has been published came no later.
    pub time: Timestamp,
}

/// As of `position` or later. With nothing `wanted`, it finds only the time.
pub async fn survey(
    topology: &Topology,
    filter: &Filter,
    wanted: Option<&Wanted>,
    position: Timestamp,
) -> Result<Survey> {
    let member = lister(topology).await?;
    let before = member.pulse().await?;
    let time = if topology.is_cluster() { topology.fresh_last_write().await? } else { before.last_write };
    if time < position {
        return Err(Failure::transient(
            Code::MemberBehind,
            format!("{topology} has yet to reach {position}"),
            "check that it replicates",
        ));
    }
    let Some(wanted) = wanted else { return Ok(Survey { collections: Vec::new(), time }) };
    let collections = list(&member, filter, wanted).await?;
    // A cluster carries a drop through once it has begun.
    if topology.is_cluster() {
        return Ok(Survey { collections, time: topology.fresh_last_write().await? });
    }
    let time = member.pulse().await?.last_write;
    await_commit(&topology.shards[0].roster, &member, before.last_write_term, time).await?;
    Ok(Survey { collections, time })
}

/// Shards rename their parts one by one. Until the last has, a listing may lack the new name.
pub async fn await_rename(topology: &Topology, Rename { from, at }: &Rename) -> Result<()> {
    let (Some(router), began) = (&topology.router, Instant::now()) else { return Ok(()) };
    while router.has_name_from_before(from, *at).await? {
        if began.elapsed() > RENAME_PATIENCE {
            let from = Namespace::parse(from.as_bytes());
            return Err(Failure::transient(
                Code::CollectionChanged,
                format!("the cluster has yet to finish the rename of {from}, so its copy cannot begin"),
                "check that every shard has a primary",
            ));
        }
        tokio::time::sleep(RENAME_CHECK_INTERVAL).await;
    }
    Ok(())
}

/// What matches at this moment, which a rollback may yet change.
pub async fn glance(topology: &Topology, filter: &Filter, wanted: &Wanted) -> Result<Vec<Collection>> {
    list(&lister(topology).await?, filter, wanted).await
}

async fn lister(topology: &Topology) -> Result<Member> {
    match &topology.router {
        Some(router) => router.member().await.cloned(),
        None => Ok(freshest(&topology.shards[0].roster).await?.member),
    }
}

/// A listing shows uncommitted drops, and a rollback would bring such a collection back with no event.
async fn await_commit(roster: &Roster, member: &Member, term: i64, time: Timestamp) -> Result<()> {
    loop {
        let pulse = member.pulse().await?;
        let is_decided = pulse.last_committed >= time;
        if is_decided && pulse.last_committed_term == term {
            return Ok(());
        }
        if is_decided || freshest(roster).await?.member.address() != member.address() {
            return Err(Failure::transient(
                Code::PrimaryChanged,
                "the set changed its primary while the collections to copy were listed",
                "check that it keeps one",
            ));
        }
        tokio::time::sleep(COMMIT_CHECK_INTERVAL).await;
    }
}

async fn list(member: &Member, filter: &Filter, wanted: &Wanted) -> Result<Vec<Collection>> {
    if wanted.name().is_some_and(|name| !filter.watches(Namespace::parse(name.as_bytes()))) {
        return Ok(Vec::new());
    }
    let databases = match wanted.databases(filter) {
        Some(named) => named.into_iter().map(str::to_owned).collect(),
        None => member.databases().await?,
    };
    let only = wanted.name().and_then(|name| name.split_once('.'));
    let only = only.map_or(doc! {}, |(_, collection)| doc! { "name": collection });
    let mut collections = Vec::new();
    for database in databases {
        if filter.watches(Namespace::parse(database.as_bytes())) {
            let listed = member.collections(&database, only.clone()).await?.into_iter();
            collections
                .extend(listed.filter(|it| filter.watches(it.namespace()) && wanted.includes(&it.name)));
        }
    }
    collections.retain(|it| it.is_capped || !matches!(wanted, Wanted::Capped(_)));
    collections.sort_by(|a, b| a.name.cmp(&b.name));

    // A missing privilege is better found now than hours into the copy.
    let counts: Vec<_> =
        collections.iter().filter(|it| it.holds_documents()).map(|it| member.count(&it.name)).collect();
    stream::iter(counts).buffered(COUNTS_AT_ONCE).try_collect::<Vec<_>>().await?;
    Ok(collections)
}

impl Member {
    /// From the collection's metadata, so it is quick and may be a little off.
    pub(super) async fn count(&self, name: &str) -> Result<u64> {
        let (database, collection) = name.split_once('.').unwrap_or_default();
        let limit = 10 * self.patience();
        let (database, command) =
            (database.to_owned(), doc! { "count": collection, "maxTimeMS": max_time_ms(limit) });
        let count = async move |client: Client| {
            refused(client.database(&database).run_command(command).await, &[UNAUTHORIZED])
        };
        let reply = self.call(limit, count).await?;
        let reply = reply.map_err(|_| may_not_read(self.address(), Namespace::parse(name.as_bytes())))?;
        let count = reply.get_i64("n").or_else(|_| reply.get_i32("n").map(i64::from));
        Ok(count.map_err(|error| self.unexpected_reply(error))?.try_into().unwrap_or(0))
    }
}
