//! Where a new stream begins on a cluster: at one time, on the shards that the cluster had then.

use bson::doc;

use super::Router;
use crate::checkpoint::CONFIG_SHARD;
use crate::code::Code;
use crate::config::Start;
use crate::event::{Cut, Timestamp};
use crate::failure::{Failure, Result};
use crate::oplog::SHARDS_NAMESPACE;
use crate::source::Topology;
use crate::source::start::{freshest, oldest};

pub async fn resolve(topology: &Topology, router: &Router, start: Start) -> Result<Cut> {
    let cut = match start {
        Start::At(cut) => cut,
        Start::Now | Start::Snapshot => {
            let ends = topology
                .ask_each(async |shard| freshest(&shard.roster).await?.member.newest_committed().await);
            Cut::before(ends.await?.into_iter().max().unwrap_or_default().next())
        }
        Start::Earliest => {
            let beginnings = topology.ask_each(async |shard| Ok(oldest(&shard.roster).await?.0)).await?;
            let cut_off =
                beginnings.iter().filter(|oldest| !oldest.starts_the_set).map(|oldest| oldest.ts).max();
            let from = cut_off.or(beginnings.iter().map(|oldest| oldest.ts).min()).unwrap_or_default();
            Cut::before(last_removal(topology, from).await?.map_or(from, Timestamp::next))
        }
    };
    // First to hear the latest time, and then to tell it, so that any later write on any shard falls after `now`.
    for _ in 0..2 {
        topology
            .ask_each(async |shard| router.clock.exchange_with(&freshest(&shard.roster).await?.member).await)
            .await?;
    }
    // The config server's oplog tells of the shards that are added after the cut, but of none before.
    let listed = router.shards(Some(cut.position.reached()).filter(|&time| time != Timestamp::ZERO)).await?;
    match listed.iter().find(|shard| !topology.has_shard(&shard.name)) {
        Some(added) => Err(Failure::transient(
            Code::ClusterNotReady,
            format!("{added} has just been added"),
            "try again",
        )),
        None => Ok(cut),
    }
}

/// When a shard was last removed, if that was at `since` or later. Its oplog is no longer to be found.
pub async fn last_removal(topology: &Topology, since: Timestamp) -> Result<Option<Timestamp>> {
    let Some(config) = topology.shards.iter().find(|shard| shard.is_config()) else { return Ok(None) };
    let removal = doc! { "op": "d", "ns": SHARDS_NAMESPACE, "o._id": { "$ne": CONFIG_SHARD } };
    let filter =
        doc! { "ts": { "$gte": since }, "$or": [&removal, { "o.applyOps": { "$elemMatch": &removal } }] };
    let member = freshest(&config.roster).await?.member;
    let removals =
        member.scan_oplog(filter, doc! { "ts": 1 }).await.map_err(|failure| config.explain(failure))?;
    let time = removals.last().map(|entry| entry.get_timestamp("ts")).transpose();
    Ok(time.map_err(|error| member.unexpected_reply(error))?.map(Timestamp::from))
}
