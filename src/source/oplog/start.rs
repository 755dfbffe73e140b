//! Turns `now` and `earliest` into places in the oplog, and checks that the history reaches back to a start.

use super::member::OplogMember;
use crate::code::Code;
use crate::config::Start;
use crate::event::{GlobalPosition, NO_SHARD, Position, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::{Oldest, ReplicaSet, Router, Topology};
use crate::source::lost::LostHistory;

pub async fn resolve_start<M: OplogMember>(topology: &Topology<M>, start: Start) -> Result<GlobalPosition> {
    if let Some(router) = &topology.router {
        return resolve_in_cluster(topology, router, start).await;
    }
    let replica_set = &topology.shards[0].replica_set;
    let position = match start {
        Start::Now | Start::Snapshot => {
            Position::After { ts: replica_set.primary_preferred().await?.newest_committed().await? }
        }
        Start::Earliest => Position::Within { ts: oldest(replica_set).await?.0.ts, index: 0 },
        Start::At(start) => return Ok(start),
    };
    Ok(GlobalPosition { shard: NO_SHARD, position })
}

/// A new stream begins at one time on all shards.
async fn resolve_in_cluster<M: OplogMember>(
    topology: &Topology<M>,
    router: &M::Router,
    start: Start,
) -> Result<GlobalPosition> {
    let start = match start {
        Start::At(start) => start,
        Start::Now | Start::Snapshot => {
            let ends = topology.ask_each(async |shard| {
                shard.replica_set.primary_preferred().await?.newest_committed().await
            });
            GlobalPosition::before(ends.await?.into_iter().max().unwrap_or_default().next())
        }
        Start::Earliest => {
            let beginnings = topology.ask_each(async |shard| Ok(oldest(&shard.replica_set).await?.0)).await?;
            let cut_off =
                beginnings.iter().filter(|oldest| !oldest.starts_the_set).map(|oldest| oldest.ts).max();
            let from = cut_off.or(beginnings.iter().map(|oldest| oldest.ts).min()).unwrap_or_default();
            GlobalPosition::before(last_removal(topology, from).await?.map_or(from, Timestamp::next))
        }
    };
    // The first round learns the latest cluster time and the second spreads it, so that any later write on any shard
    // falls after `now`.
    for _ in 0..2 {
        topology
            .ask_each(async |shard| {
                shard.replica_set.primary_preferred().await?.exchange_cluster_time().await
            })
            .await?;
    }
    // The config server's oplog tells of the shards that are added after the start, but of none before.
    let listed =
        router.shards(Some(start.position.reached()).filter(|&time| time != Timestamp::ZERO)).await?;
    match listed.iter().find(|shard| !topology.has_shard(&shard.name)) {
        Some(added) => Err(Failure::transient(
            Code::ClusterNotReady,
            format!("{added} has just been added"),
            "try again",
        )),
        None => Ok(start),
    }
}

/// When a shard was last removed, if that was at `since` or later. Its oplog can no longer be found.
pub async fn last_removal<M: OplogMember>(
    topology: &Topology<M>,
    since: Timestamp,
) -> Result<Option<Timestamp>> {
    let Some(config) = topology.shards.iter().find(|shard| shard.is_config()) else { return Ok(None) };
    let member = config.replica_set.primary_preferred().await?;
    member.last_shard_removal(since).await.map_err(|failure| config.explain(failure))
}

/// Fails if it is certain that some shard does not reach back to `start`, or that `start` names no entry.
pub async fn check_history<M: OplogMember>(topology: &Topology<M>, start: GlobalPosition) -> Result<()> {
    if start.position.names_entry() && !topology.shards.iter().any(|shard| shard.id == start.shard) {
        return Err(Failure::usage(
            Code::StartNotFound,
            "--from names an event of a shard or replica set that is not in this deployment",
            "check the _id; or give a time",
        ));
    }
    topology.ask_each(|shard| check_oplog(&shard.replica_set, start.in_shard(shard.id))).await.map(drop)
}

async fn check_oplog<M: OplogMember>(replica_set: &ReplicaSet<M>, position: Position) -> Result<()> {
    match oldest(replica_set).await? {
        (oldest, true) if oldest.ts > position.ts() && (position.names_entry() || !oldest.starts_the_set) => {
            Err(LostHistory { needed: position.ts(), oldest: oldest.ts }.into())
        }
        _ if position.names_entry() => check_entry(replica_set, position.ts()).await,
        _ => Ok(()),
    }
}

async fn check_entry<M: OplogMember>(replica_set: &ReplicaSet<M>, ts: Timestamp) -> Result<()> {
    let member = replica_set.primary_preferred().await?;
    if member.has_entry(ts).await? || member.oldest_entry().await?.ts > ts {
        return Ok(());
    }
    Err(Failure::usage(
        Code::StartNotFound,
        format!("--from names an event at {ts}, but the oplog has no entry at that time"),
        "check the _id, and that it came from this deployment; or give a time",
    ))
}

/// The oldest entry of those members that answer, and whether all did.
async fn oldest<M: OplogMember>(replica_set: &ReplicaSet<M>) -> Result<(Oldest, bool)> {
    replica_set.least_answer(async |member| member.oldest_entry().await).await
}
