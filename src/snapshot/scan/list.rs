//! Lists the collections that a snapshot job selects.

use std::time::Duration;

use bson::doc;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::Instant;

use crate::code::Code;
use crate::event::{Collection, Filter, Namespace, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::mongo::{ReplicaSet, Server, Topology};
use crate::snapshot::collections::Listing;
use crate::state::{CollectionSelector, Rename};

/// For a near server and for a far one.
const COUNTS_AT_ONCE: [usize; 2] = [8, 32];
const COMMIT_CHECK_INTERVAL: Duration = Duration::from_millis(10);
const RENAME_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const RENAME_TIMEOUT: Duration = Duration::from_secs(5);

/// Lists the collections as of `position` or later, and waits until no rollback can change the listing. Without a
/// `selector`, only the time is returned.
pub async fn list_committed(
    topology: &Topology,
    filter: &Filter,
    selector: Option<&CollectionSelector>,
    position: Timestamp,
) -> Result<Listing> {
    let server = listing_server(topology).await?;
    let before = server.heartbeat().await?;
    let time = if topology.is_cluster() { topology.fresh_last_write().await? } else { before.last_write };
    if time < position {
        return Err(Failure::transient(
            Code::MemberBehind,
            format!("{topology} has yet to reach {position}"),
            "check that it replicates",
        ));
    }
    let Some(selector) = selector else { return Ok(Listing { collections: Vec::new(), time }) };
    let collections = list(topology, &server, filter, selector).await?;
    // A cluster always completes a drop that it has begun, so there is no rollback to wait for.
    if topology.is_cluster() {
        return Ok(Listing { collections, time: topology.fresh_last_write().await? });
    }
    let time = server.heartbeat().await?.last_write;
    await_commit(&topology.shards[0].replica_set, &server, before.last_write_term, time).await?;
    Ok(Listing { collections, time })
}

/// Shards rename their parts one by one. Until the last has, a listing may lack the new name.
pub async fn await_rename(topology: &Topology, Rename { from, at }: &Rename) -> Result<()> {
    let (Some(router), began) = (&topology.router, Instant::now()) else { return Ok(()) };
    if topology.lone_router().is_some() {
        // The config database may be out of reach. But each shard holds up reads of both names until all are done.
        let read = router.unsynchronised().try_find(from).await;
        return read.or_else(|failure| if failure.is_transient() { Err(failure) } else { Ok(()) });
    }
    while router.has_name_from_before(from, *at).await? {
        if began.elapsed() > RENAME_TIMEOUT {
            let from = Namespace::parse(from.as_bytes());
            return Err(Failure::transient(
                Code::CollectionChanged,
                format!("the cluster has yet to finish the rename of {from}, so its snapshot cannot begin"),
                "check that every shard has a primary",
            ));
        }
        tokio::time::sleep(RENAME_CHECK_INTERVAL).await;
    }
    Ok(())
}

/// The collections that match at this moment, which a rollback may yet change.
pub async fn list_uncommitted(
    topology: &Topology,
    filter: &Filter,
    selector: &CollectionSelector,
) -> Result<Vec<Collection>> {
    list(topology, &listing_server(topology).await?, filter, selector).await
}

pub async fn listing_server(topology: &Topology) -> Result<Server> {
    match &topology.router {
        Some(router) => router.server().await.cloned(),
        None => topology.shards[0].replica_set.primary_preferred().await,
    }
}

/// Waits until `time` is majority-committed in `term`. A listing reflects uncommitted drops, and a rollback would bring
/// such a collection back without an event.
async fn await_commit(replica_set: &ReplicaSet, server: &Server, term: i64, time: Timestamp) -> Result<()> {
    loop {
        let heartbeat = server.heartbeat().await?;
        let is_decided = heartbeat.last_committed >= time;
        if is_decided && heartbeat.last_committed_term == term {
            return Ok(());
        }
        if is_decided || replica_set.primary_preferred().await?.address() != server.address() {
            return Err(Failure::transient(
                Code::PrimaryChanged,
                "the replica set changed its primary while the collections to snapshot were listed",
                "check that it keeps one",
            ));
        }
        tokio::time::sleep(COMMIT_CHECK_INTERVAL).await;
    }
}

async fn list(
    topology: &Topology,
    server: &Server,
    filter: &Filter,
    selector: &CollectionSelector,
) -> Result<Vec<Collection>> {
    if selector.name().is_some_and(|name| !filter.watches(Namespace::parse(name.as_bytes()))) {
        return Ok(Vec::new());
    }
    // Set if the databases of a new shard have to be told from the others without the config database.
    let mut new_shard = None;
    let mut of_shard = None;
    if let (CollectionSelector::OfShard(shard), Some(mongos)) = (selector, &topology.router) {
        match mongos.databases_of(shard).await {
            Err(denial) if denial.severity == Severity::Denied => {
                mongos.await_databases_of_new_shard().await;
                new_shard = Some((shard, mongos));
            }
            listed => of_shard = Some(listed?),
        }
    }
    let databases = match (of_shard, selector.databases(filter)) {
        (Some(of_shard), _) => of_shard,
        (None, Some(named)) => named.into_iter().map(str::to_owned).collect(),
        (None, None) => server.databases().await?,
    };
    let only = selector.name().and_then(|name| name.split_once('.'));
    let only = only.map_or(doc! {}, |(_, collection)| doc! { "name": collection });
    let mut collections = Vec::new();
    for database in databases {
        if filter.watches(Namespace::parse(database.as_bytes())) {
            let listed = match server.collections(&database, only.clone()).await {
                Err(denial) if denial.code == Code::MongodbUnauthorized && filter.has_as_list(&database) => {
                    continue;
                }
                listed => listed?.into_iter(),
            };
            collections
                .extend(listed.filter(|it| filter.watches(it.namespace()) && selector.includes(&it.name)));
        }
    }
    if let Some((shard, mongos)) = new_shard {
        collections = mongos.brought_by(shard, collections).await?;
    }
    collections.retain(|it| it.is_capped || !matches!(selector, CollectionSelector::Capped(_)));
    collections.sort_by(|a, b| a.name.cmp(&b.name));

    // A missing privilege is better found now than hours into the snapshot.
    let counts: Vec<_> =
        collections.iter().filter(|it| it.holds_documents()).map(|it| server.count(&it.name)).collect();
    stream::iter(counts).buffered(server.round_trip().scale(COUNTS_AT_ONCE)).try_collect::<Vec<_>>().await?;
    Ok(collections)
}
