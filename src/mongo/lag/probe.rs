//! Takes samples of the lag, the headroom and the health of the majority.

use std::cmp::Reverse;
use std::time::Duration;

use bson::{Document, doc};
use mongodb::Client;
use tokio::time::{Instant, timeout};

use super::head::OplogHead;
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::{Failure, Result};
use crate::mongo::error::{CHECK_ADDRESS, refused};
use crate::mongo::oplog_reads::Oldest;
use crate::mongo::server::{Server, max_time_ms};
use crate::mongo::{ReplicaSet, ServerDescription};
use crate::order::Role;

/// How long to wait for the first heartbeats of newly discovered members.
const DISCOVERY_WAIT: Duration = Duration::from_secs(1);
const OPLOG_WINDOW_INTERVAL: Duration = Duration::from_secs(10);
const SEARCH_LIMIT_MS: i32 = 500;
const MAX_TIME_EXPIRED: i32 = 50;

/// A position that moves, and is this near the last write, is not worth a search.
const CLOSE_SECONDS: u32 = 1;

#[derive(Debug, Clone, Copy, Default)]
pub struct LagSample {
    pub lag_seconds: Option<u32>,
    /// How long until the position expires from the oplog. It is negative once the position has expired.
    pub headroom_seconds: Option<i64>,
    /// Why the replica set commits nothing, if that is so.
    pub lacks_majority: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub struct LagPosition {
    /// All changes up to this time are delivered.
    pub reached: Timestamp,
    /// A restart needs the oplog from here.
    pub needed: Timestamp,
}

/// Keeps state between samples, so that it does not search the same entries twice.
#[derive(Default)]
pub struct LagProbe {
    reached: Timestamp,
    /// No watched change lies between `reached` and this.
    clear_through: Timestamp,
    oplog_window: Option<OplogWindow>,
}

#[derive(Clone, Copy)]
struct OplogWindow {
    oldest: Oldest,
    /// The time until the oplog is full, at its average rate of growth so far.
    spare_seconds: Option<i64>,
    read_at: Instant,
}

impl LagProbe {
    /// Fails only if no member can be read.
    pub async fn read(
        &mut self,
        replica_set: &ReplicaSet,
        position: Option<LagPosition>,
        watched: &Document,
    ) -> Result<LagSample> {
        timeout(DISCOVERY_WAIT, replica_set.discovered_members()).await.ok();

        let mut members = replica_set.members().to_vec();
        let addresses = Vec::from_iter(members.iter().map(|description| description.member.address()));
        let cause = format!("cannot reach MongoDB: no member of {addresses:?} can be read");
        let mut outcome = Err(Failure::transient(Code::MongodbUnreachable, cause, CHECK_ADDRESS));
        members.retain(ServerDescription::is_readable);
        members.sort_by_key(|description| {
            Reverse((description.role == Some(Role::Primary), description.last_write()))
        });
        for description in members {
            outcome = self.read_from(&description.member, replica_set, position, watched).await;
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    async fn read_from(
        &mut self,
        member: &Server,
        replica_set: &ReplicaSet,
        position: Option<LagPosition>,
        watched: &Document,
    ) -> Result<LagSample> {
        let head = OplogHead::of(member).await?;
        let lacks_majority = lacks_majority(member, &head).await?;
        let Some(LagPosition { reached, needed }) = position else {
            return Ok(LagSample { lacks_majority, ..LagSample::default() });
        };
        let OplogWindow { oldest, spare_seconds, .. } = self.oplog_window(member, replica_set, &head).await?;
        let margin = i64::from(needed.seconds) - i64::from(oldest.ts.seconds);
        let is_lost = needed < oldest.ts && !oldest.starts_the_set;
        let oldest_pending = if is_lost {
            Some(reached)
        } else {
            self.oldest_pending(member, reached, &head, watched).await?
        };
        Ok(LagSample {
            lag_seconds: Some(oldest_pending.map_or(0, |ts| head.age_of(ts))),
            headroom_seconds: if is_lost {
                Some(margin.min(-1))
            } else {
                spare_seconds.map(|spare| margin.max(0) + spare)
            },
            lacks_majority,
        })
    }

    /// The time of the oldest watched change after `reached`.
    async fn oldest_pending(
        &mut self,
        member: &Server,
        reached: Timestamp,
        head: &OplogHead,
        watched: &Document,
    ) -> Result<Option<Timestamp>> {
        let before = std::mem::replace(&mut self.reached, reached);
        self.clear_through = if reached < before { reached } else { self.clear_through.max(reached) };
        let keeps_up = before != Timestamp::ZERO && reached > before && head.age_of(reached) <= CLOSE_SECONDS;
        if keeps_up || self.clear_through >= head.committed {
            return Ok(None);
        }
        let found = first_entry(member, self.clear_through, head.committed, watched.clone()).await?;
        self.clear_through = found.map_or(head.committed, Timestamp::previous);
        Ok(found)
    }

    async fn oplog_window(
        &mut self,
        member: &Server,
        replica_set: &ReplicaSet,
        head: &OplogHead,
    ) -> Result<OplogWindow> {
        if let Some(oplog_window) =
            self.oplog_window.filter(|oplog_window| oplog_window.read_at.elapsed() < OPLOG_WINDOW_INTERVAL)
        {
            return Ok(oplog_window);
        }
        let (oldest, _) = replica_set.least_answer(Server::oldest).await?;
        let window = f64::from(head.age_of(oldest.ts).max(1));
        // An oplog that has lost its first entry is full, whether or not its size may be read.
        let full = fullness(member).await.or((!oldest.starts_the_set).then_some(1.0));
        let spare_seconds = full.map(|full| (window / full - window).max(0.0) as i64);
        Ok(*self.oplog_window.insert(OplogWindow { oldest, spare_seconds, read_at: Instant::now() }))
    }
}

/// A sample has no earlier one to compare with, so it takes the age of an uncommitted write from the oplog.
async fn lacks_majority(member: &Server, head: &OplogHead) -> Result<Option<&'static str>> {
    let uncommitted = match head.may_have_overdue_write() {
        true => first_entry(member, head.committed, head.written, Document::new()).await?,
        false => None,
    };
    Ok(head.lacks_majority(uncommitted))
}

/// The time of the first matching entry in the range. If the search takes too long, the earliest time that such an
/// entry could have.
async fn first_entry(
    member: &Server,
    after: Timestamp,
    through: Timestamp,
    mut filter: Document,
) -> Result<Option<Timestamp>> {
    filter.insert("ts", doc! { "$gt": after, "$lte": through });
    let find = doc! {
        "find": "oplog.rs", "filter": filter, "projection": { "ts": 1 },
        "limit": 1, "singleBatch": true, "maxTimeMS": SEARCH_LIMIT_MS,
    };
    let search = |client: Client| async move {
        refused(client.database("local").run_command(find).await, &[MAX_TIME_EXPIRED])
    };
    Ok(match member.call(member.timeout(), search).await? {
        Ok(reply) => first_in(&reply).and_then(|entry| entry.get_timestamp("ts").ok()).map(Timestamp::from),
        Err(_) => Some(after.next()),
    })
}

/// The share of the oplog that is in use, if the account may ask.
async fn fullness(member: &Server) -> Option<f64> {
    let sizes = doc! { "size": { "$toDouble": "$storageStats.size" }, "limit": { "$toDouble": "$storageStats.maxSize" } };
    let command = doc! {
        "aggregate": "oplog.rs", "cursor": {}, "maxTimeMS": max_time_ms(member.timeout()),
        "pipeline": [{ "$collStats": { "storageStats": {} } }, { "$project": sizes }],
    };
    let ask = |client: Client| async move { client.database("local").run_command(command).await };
    let reply = member.call(member.timeout(), ask).await.ok()?;
    let sizes = first_in(&reply)?;
    Some(sizes.get_f64("size").ok()? / sizes.get_f64("limit").ok()?).filter(|&share| share > 0.0)
}

fn first_in(reply: &Document) -> Option<&Document> {
    reply.get_document("cursor").ok()?.get_array("firstBatch").ok()?.first()?.as_document()
}
