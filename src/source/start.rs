//! Turns `now` and `earliest` into places in the oplog.

use std::time::Duration;

use bson::doc;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use super::error::CHECK_ADDRESS;
use super::member::Oldest;
use super::roster::Seat;
use super::{LostHistory, Roster, Topology, cluster};
use crate::code::Code;
use crate::config::Start;
use crate::event::{Cut, NO_SHARD, Position, Timestamp};
use crate::failure::{Failure, Result};
use crate::order::Role;

/// How long the members that answer wait for those that may be frozen.
const STRAGGLER_WAIT: Duration = Duration::from_secs(2);

pub async fn resolve_start(topology: &Topology, start: Start) -> Result<Cut> {
    if let Some(router) = &topology.router {
        return cluster::start::resolve(topology, router, start).await;
    }
    let roster = &topology.shards[0].roster;
    let position = match start {
        Start::Now | Start::Snapshot => {
            Position::After { ts: freshest(roster).await?.member.newest_committed().await? }
        }
        Start::Earliest => Position::Within { ts: oldest(roster).await?.0.ts, index: 0 },
        Start::At(cut) => return Ok(cut),
    };
    Ok(Cut { shard: NO_SHARD, position })
}

/// Fails if it is certain that some shard does not reach back to `cut`, or that it names no entry.
pub async fn check_history(topology: &Topology, cut: Cut) -> Result<()> {
    if cut.position.names_entry() && !topology.shards.iter().any(|shard| shard.number == cut.shard) {
        return Err(Failure::usage(
            Code::StartNotFound,
            "--from names an event of a shard or replica set that is not in this deployment",
            "check the _id; or give a time",
        ));
    }
    topology.ask_each(|shard| check_oplog(&shard.roster, cut.in_shard(shard.number))).await.map(drop)
}

async fn check_oplog(roster: &Roster, position: Position) -> Result<()> {
    match oldest(roster).await? {
        (oldest, true) if oldest.ts > position.ts() && (position.names_entry() || !oldest.starts_the_set) => {
            Err(LostHistory { needed: position.ts(), oldest: oldest.ts }.into())
        }
        _ if position.names_entry() => check_entry(roster, position.ts()).await,
        _ => Ok(()),
    }
}

async fn check_entry(roster: &Roster, ts: Timestamp) -> Result<()> {
    let member = freshest(roster).await?.member;
    let find = doc! { "filter": { "ts": ts }, "projection": { "ts": 1 } };
    if member.find_entry(member.patience(), find).await?.is_some() || member.oldest().await?.ts > ts {
        return Ok(());
    }
    Err(Failure::usage(
        Code::StartNotFound,
        format!("--from names an event at {ts}, but the oplog has no entry at that time"),
        "check the _id, and that it came from this deployment; or give a time",
    ))
}

/// The primary, or failing that the member that has come furthest.
pub(super) async fn freshest(roster: &Roster) -> Result<Seat> {
    let mut roster = roster.clone();
    let deadline = Instant::now() + STRAGGLER_WAIT;
    let settled = |seats: &[Seat]| {
        seats.iter().any(|seat| seat.role == Some(Role::Primary))
            || seats.iter().all(|seat| seat.role.is_some())
    };
    while !settled(&roster.seats()) && timeout_at(deadline, roster.changed()).await.is_ok() {}
    let seats = roster.seats();
    let readable = seats.iter().filter(|seat| seat.is_readable());
    readable
        .max_by_key(|seat| (seat.role == Some(Role::Primary), seat.last_write()))
        .cloned()
        .ok_or_else(no_member)
}

/// The oldest entry of those members that answer, and whether all did.
pub(super) async fn oldest(roster: &Roster) -> Result<(Oldest, bool)> {
    let seats = roster.seats();
    let mut asked: FuturesUnordered<_> = seats.iter().map(|seat| seat.member.oldest()).collect();
    let (mut answers, mut failures) = (Vec::new(), Vec::new());
    let mut deadline = None;
    loop {
        let next = match deadline {
            Some(deadline) => timeout_at(deadline, asked.next()).await.ok().flatten(),
            None => asked.next().await,
        };
        match next {
            Some(Ok(answer)) => {
                answers.push(answer);
                deadline.get_or_insert_with(|| Instant::now() + STRAGGLER_WAIT);
            }
            Some(Err(failure)) => failures.push(failure),
            None => break,
        }
    }
    match answers.iter().min_by_key(|answer| answer.ts) {
        Some(&oldest) => Ok((oldest, answers.len() == seats.len())),
        None => Err(failures.into_iter().min_by_key(Failure::is_transient).unwrap_or_else(no_member)),
    }
}

fn no_member() -> Failure {
    Failure::transient(Code::MongodbUnreachable, "no member of the set can be read yet", CHECK_ADDRESS)
}
