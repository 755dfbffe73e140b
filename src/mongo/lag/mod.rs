//! Measures a position against one replica set's oplog. It reads only times, and takes "now" from the server.
//!
//! Lag is the age of the oldest watched change beyond the position. The distance to the last write would not do:
//! a quiet stream stands up to ten seconds before that, waiting for an idle shard's noop.

mod watched;

use std::cmp::Reverse;
use std::time::Duration;

use bson::{Document, doc};
use mongodb::Client;
use tokio::time::{Instant, timeout};

pub use self::watched::watched_entries;
use super::error::{CHECK_ADDRESS, refused};
use super::oplog_reads::Oldest;
use super::server::{Server, max_time_ms};
use super::{ReplicaSet, ServerDescription};
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::{Failure, Result};
use crate::order::Role;

/// For members that have been found only just now.
const FIRST_WORD_WAIT: Duration = Duration::from_secs(1);
const EXTENT_INTERVAL: Duration = Duration::from_secs(10);
const SEARCH_LIMIT_MS: i32 = 500;
const MAX_TIME_EXPIRED: i32 = 50;

/// A position that moves, and is this near the last write, is not worth a search.
const CLOSE_SECONDS: u32 = 1;
const MAJORITY_GRACE_SECONDS: u32 = 5;
/// An idle primary writes an entry this often.
const NOOP_SECONDS: u32 = 10;

#[derive(Debug, Clone, Copy, Default)]
pub struct LagSample {
    pub lag_seconds: Option<u32>,
    /// Negative once the position has fallen off.
    pub headroom_seconds: Option<i64>,
    /// Why the set commits nothing.
    pub lacks_majority: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub struct LagPosition {
    /// All up to here is delivered.
    pub reached: Timestamp,
    /// A restart needs the oplog from here.
    pub needed: Timestamp,
}

/// It remembers enough not to search the same entries twice.
#[derive(Default)]
pub struct LagProbe {
    reached: Timestamp,
    /// No watched change lies between `reached` and this.
    clear_through: Timestamp,
    extent: Option<Extent>,
}

#[derive(Clone, Copy)]
struct Extent {
    oldest: Oldest,
    /// Until the oplog is full, at its average rate so far.
    spare_seconds: Option<i64>,
    read_at: Instant,
}

struct Head {
    now: u32,
    written: Timestamp,
    committed: Timestamp,
    is_primary: bool,
    knows_a_primary: bool,
}

impl LagProbe {
    /// Fails only if no member can be read.
    pub async fn read(
        &mut self,
        replica_set: &ReplicaSet,
        position: Option<LagPosition>,
        watched: &Document,
    ) -> Result<LagSample> {
        timeout(FIRST_WORD_WAIT, replica_set.discovered_members()).await.ok();

        let mut members = replica_set.members().to_vec();
        let addresses = Vec::from_iter(members.iter().map(|seat| seat.member.address()));
        let cause = format!("cannot reach MongoDB: no member of {addresses:?} can be read");
        let mut outcome = Err(Failure::transient(Code::MongodbUnreachable, cause, CHECK_ADDRESS));
        members.retain(ServerDescription::is_readable);
        members.sort_by_key(|seat| Reverse((seat.role == Some(Role::Primary), seat.last_write())));
        for seat in members {
            outcome = self.read_from(&seat.member, replica_set, position, watched).await;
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
        let head = Head::of(member).await?;
        let lacks_majority = head.lacks_majority(member).await?;
        let Some(LagPosition { reached, needed }) = position else {
            return Ok(LagSample { lacks_majority, ..LagSample::default() });
        };
        let Extent { oldest, spare_seconds, .. } = self.extent(member, replica_set, &head).await?;
        let margin = i64::from(needed.seconds) - i64::from(oldest.ts.seconds);
        let is_lost = needed < oldest.ts && !oldest.starts_the_set;
        let waiting =
            if is_lost { Some(reached) } else { self.waiting(member, reached, &head, watched).await? };
        Ok(LagSample {
            lag_seconds: Some(waiting.map_or(0, |ts| head.age_of(ts))),
            headroom_seconds: if is_lost {
                Some(margin.min(-1))
            } else {
                spare_seconds.map(|spare| margin.max(0) + spare)
            },
            lacks_majority,
        })
    }

    /// The time of the oldest watched change after `reached`.
    async fn waiting(
        &mut self,
        member: &Server,
        reached: Timestamp,
        head: &Head,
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

    async fn extent(&mut self, member: &Server, replica_set: &ReplicaSet, head: &Head) -> Result<Extent> {
        if let Some(extent) = self.extent.filter(|extent| extent.read_at.elapsed() < EXTENT_INTERVAL) {
            return Ok(extent);
        }
        let (oldest, _) = replica_set.least_answer(Server::oldest).await?;
        let window = f64::from(head.age_of(oldest.ts).max(1));
        // An oplog that has lost its first entry is full, whether or not its size may be read.
        let full = fullness(member).await.or((!oldest.starts_the_set).then_some(1.0));
        let spare_seconds = full.map(|full| (window / full - window).max(0.0) as i64);
        Ok(*self.extent.insert(Extent { oldest, spare_seconds, read_at: Instant::now() }))
    }
}

impl Head {
    async fn of(member: &Server) -> Result<Self> {
        let hello = member.admin_command(doc! { "hello": 1 }).await?;
        let time = |name| {
            let op_time = hello.get_document("lastWrite").and_then(|write| write.get_document(name));
            op_time.and_then(|op_time| op_time.get_timestamp("ts")).map(Timestamp::from).unwrap_or_default()
        };
        let clock = hello.get_datetime("localTime").map_err(|error| member.unexpected_reply(error))?;
        let written = time("opTime");
        Ok(Self {
            now: u32::try_from(clock.timestamp_millis() / 1000).unwrap_or(0).max(written.seconds),
            written,
            committed: time("majorityOpTime"),
            is_primary: hello.get_bool("isWritablePrimary").unwrap_or(false),
            knows_a_primary: hello.contains_key("primary"),
        })
    }

    fn age_of(&self, ts: Timestamp) -> u32 {
        self.now.saturating_sub(ts.seconds)
    }

    async fn lacks_majority(&self, member: &Server) -> Result<Option<&'static str>> {
        let silence = self.age_of(self.committed);
        if !self.knows_a_primary && silence > NOOP_SECONDS + MAJORITY_GRACE_SECONDS {
            return Ok(Some("the set has no primary"));
        }
        if self.written > self.committed && silence > MAJORITY_GRACE_SECONDS {
            let first = first_entry(member, self.committed, self.written, Document::new()).await?;
            let is_overdue = first.is_some_and(|ts| self.age_of(ts) > MAJORITY_GRACE_SECONDS);
            return Ok(is_overdue.then_some("writes are not reaching a majority of the members"));
        }
        let is_cut_off = !self.is_primary && silence > 2 * NOOP_SECONDS + MAJORITY_GRACE_SECONDS;
        Ok(is_cut_off.then_some("the members that are read have stopped replicating"))
    }
}

/// If the search takes too long, the earliest time that such an entry could have.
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
