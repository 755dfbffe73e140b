//! One member, as a daemon reaches it.

use std::ops::RangeInclusive;
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bson::oid::ObjectId;
use bson::{RawArrayBuf, RawDocument, rawdoc};
use bytes::Bytes;
use tokio::time::{Instant, timeout};

use super::collection::LATEST;
use super::model::MongoModel;
use super::replica_set::{EntryKind, LogEntry, MemberStatus, ReplicaSetModel};
use super::router::SimMongos;
use crate::event::{Filter, Namespace, Timestamp};
use crate::failure::Result;
use crate::mongo::{Found, Heartbeat, Member, Oldest, Query, UuidMismatch, member_behind};
use crate::raw::{Document, DocumentBuf, Value};
use crate::runtime::RoundTrip;
use crate::simulator::link::{Link, Reachability};
use crate::simulator::world::{Service, WorldState};
use crate::source::ClientWrite;
use crate::source::oplog::{OplogMember, OplogQuery};
use crate::state::SetIdentity;

const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct SimMember {
    pub link: Link,
    pub set: usize,
    pub place: usize,
    address: Arc<str>,
    /// The latest cluster time that this daemon has heard.
    cluster_time: Arc<Mutex<Timestamp>>,
}

pub struct SimCursor {
    epoch: u32,
    from: Timestamp,
    /// In the log. `None` until the first reply.
    next: Option<usize>,
    batch_size: usize,
    is_filtered: bool,
    idle_wait: Duration,
}

impl SimMember {
    pub fn new(link: Link, set: usize, place: usize, cluster_time: Arc<Mutex<Timestamp>>) -> Self {
        let address = link.world.with(|world| format!("{}-{place}", world.mongo.sets[set].name).into());
        Self { link, set, place, address, cluster_time }
    }

    pub async fn ask<T>(&self, limit: Duration, serve: impl FnOnce(&mut WorldState) -> T) -> Result<T> {
        self.link.call(Service::Mongo, limit, |world| self.reachability(world), serve).await
    }

    pub fn reachability(&self, world: &WorldState) -> Reachability {
        match world.mongo.sets[self.set].members[self.place].state {
            MemberStatus::Up | MemberStatus::CutOff => Reachability::Answers,
            MemberStatus::Down => Reachability::RefusesConnections,
            MemberStatus::Frozen { .. } => Reachability::Silent,
        }
    }

    pub fn heartbeat_in(&self, world: &WorldState) -> Heartbeat {
        let set = &world.mongo.sets[self.set];
        let member = &set.members[self.place];
        let (written, committed) = (&set.log[member.applied - 1], &set.log[member.committed - 1]);
        let mut process = [0; 12];
        process[..3].copy_from_slice(&[self.set as u8, self.place as u8, member.process]);
        Heartbeat {
            process: Some(ObjectId::from_bytes(process)),
            last_write: member.doomed_write.unwrap_or(written.ts),
            last_committed: committed.ts,
            last_write_term: written.term,
            last_committed_term: committed.term,
            asked_at: Instant::now(),
            round_trip: Duration::from_millis(4),
        }
    }

    /// Returns once the member has committed `time`, and fails if that takes longer than `limit`.
    pub async fn await_commit(&self, time: Timestamp, limit: Duration) -> Result<()> {
        let has_committed =
            |set: &ReplicaSetModel| set.committed_on(self.place).last().is_some_and(|it| it.ts >= time);
        timeout(limit, self.wait_until(has_committed)).await.map_err(|_| member_behind(&self.address, time))
    }

    async fn read<T>(&self, serve: impl FnOnce(&ReplicaSetModel) -> T) -> Result<T> {
        self.ask(TIMEOUT, |world| serve(&world.mongo.sets[self.set])).await
    }

    async fn wait_until(&self, holds: impl Fn(&ReplicaSetModel) -> bool) {
        while let Some(changed) = self.link.world.with(|world| {
            let set = &world.mongo.sets[self.set];
            (!holds(set)).then(|| Arc::clone(&set.changed).notified_owned())
        }) {
            changed.await;
        }
    }

    fn hear(&self, time: Timestamp) -> Timestamp {
        let mut heard = self.cluster_time.lock().unwrap();
        *heard = time.max(*heard);
        *heard
    }

    /// `None` if the cursor has been closed, or overtaken by the end of the oplog.
    fn get_more(&self, world: &mut WorldState, cursor: &mut SimCursor) -> Option<Bytes> {
        let set = &world.mongo.sets[self.set];
        let member = &set.members[self.place];
        let first = || set.log.partition_point(|entry| entry.ts < cursor.from).max(member.oldest);
        let mut next = Some(cursor.next.unwrap_or_else(first)).filter(|&next| next >= member.oldest)?;
        if member.cursor_epoch != cursor.epoch {
            return None;
        }
        // A server ends a batch early when it is full in bytes.
        let limit = if world.rng.u8(..4) == 0 { world.rng.usize(1..6) } else { cursor.batch_size };
        let (mut batch, mut count) = (RawArrayBuf::new(), 0);
        while next < member.committed && count < limit {
            let entry = &set.log[next];
            let is_left_out =
                cursor.is_filtered && entry.kind == EntryKind::Unwatched && entry.ts != cursor.from;
            if entry.ts >= cursor.from && !is_left_out {
                batch.push(RawDocument::from_bytes(&entry.bytes).unwrap());
                count += 1;
            }
            next += 1;
        }
        cursor.next = Some(next);
        let scanned = bson::Timestamp::from(set.log[next.min(member.committed).max(1) - 1].ts);
        self.hear(set.log[member.applied - 1].ts);
        Some(
            rawdoc! { "cursor": { "nextBatch": batch, "postBatchResumeToken": { "ts": scanned } } }
                .into_bytes()
                .into(),
        )
    }
}

impl Member for SimMember {
    type Router = SimMongos;

    fn address(&self) -> &str {
        &self.address
    }

    async fn heartbeat(&self) -> Result<Heartbeat> {
        self.ask(TIMEOUT, |world| self.heartbeat_in(world)).await
    }

    async fn find(&self, query: Query<'_>) -> Result<Found> {
        self.await_commit(query.time, TIMEOUT).await?;
        self.ask(TIMEOUT, |world| find_by_ids(&world.mongo, query)).await
    }

    fn timeout(&self) -> Duration {
        TIMEOUT
    }

    fn round_trip(&self) -> RoundTrip {
        self.link.round_trip()
    }
}

impl OplogMember for SimMember {
    type Cursor = SimCursor;

    async fn identity(&self) -> Result<SetIdentity> {
        self.read(ReplicaSetModel::identity).await
    }

    async fn oldest_entry(&self) -> Result<Oldest> {
        self.read(|set| {
            let oldest = set.members[self.place].oldest;
            Oldest { ts: set.log[oldest].ts, starts_the_set: oldest == 0 }
        })
        .await
    }

    async fn newest_committed(&self) -> Result<Timestamp> {
        Ok(self.heartbeat().await?.last_committed)
    }

    async fn has_entry(&self, ts: Timestamp) -> Result<bool> {
        self.read(|set| {
            let member = &set.members[self.place];
            member.doomed_write == Some(ts)
                || set.log[member.oldest..member.applied].iter().any(|entry| entry.ts == ts)
        })
        .await
    }

    async fn entry_after(&self, ts: Timestamp) -> Result<Option<Timestamp>> {
        self.read(|set| set.committed_on(self.place).iter().map(|entry| entry.ts).find(|&later| later > ts))
            .await
    }

    async fn committed_entry(&self, ts: Timestamp, _: bool) -> Result<Option<Bytes>> {
        self.read(|set| {
            Some(set.committed_on(self.place).iter().rfind(|entry| entry.ts == ts)?.bytes.clone())
        })
        .await
    }

    async fn open_cursor(
        &self,
        query: &OplogQuery,
        from: Timestamp,
        batch_size: u32,
        limit: Duration,
    ) -> Result<SimCursor> {
        self.ask(limit, |world| SimCursor {
            epoch: world.mongo.sets[self.set].members[self.place].cursor_epoch,
            from,
            next: None,
            batch_size: batch_size as usize,
            // The server may send too much. A cluster's cursors get every noop, as its shards wait for one another.
            is_filtered: world.mongo.config_server().is_none() && world.rng.bool(),
            idle_wait: query.idle_wait.max(Duration::from_secs(1)),
        })
        .await
    }

    async fn next_reply(&self, mut cursor: SimCursor, limit: Duration) -> Result<Option<(SimCursor, Bytes)>> {
        if let Some(next) = cursor.next {
            let has_news = |set: &ReplicaSetModel| {
                set.members[self.place].committed > next
                    || set.members[self.place].cursor_epoch != cursor.epoch
            };
            drop(timeout(cursor.idle_wait, self.wait_until(has_news)).await);
        }
        let reply = self.ask(limit, |world| self.get_more(world, &mut cursor)).await?;
        Ok(reply.map(|reply| (cursor, reply)))
    }

    async fn read_span(
        &self,
        _: &OplogQuery,
        span: RangeInclusive<Timestamp>,
        batch_size: u32,
        limit: Duration,
    ) -> Result<Bytes> {
        self.await_commit(*span.end(), limit).await?;
        let read = self.ask(limit, |world| {
            world.spans_read += 1;
            let is_filtered = world.mongo.config_server().is_none() && world.rng.bool();
            let committed = world.mongo.sets[self.set].committed_on(self.place);
            let is_sent = |entry: &&LogEntry| {
                !is_filtered || entry.kind != EntryKind::Unwatched || entry.ts == *span.start()
            };
            let mut entries = committed.iter().filter(|entry| span.contains(&entry.ts)).filter(is_sent);
            let batch = entries
                .by_ref()
                .take(batch_size as usize)
                .map(|it| RawDocument::from_bytes(&it.bytes).unwrap());
            let (batch, id) = (RawArrayBuf::from_iter(batch), i64::from(entries.next().is_some()));
            let reply = rawdoc! { "cursor": { "firstBatch": batch, "id": id } }.into_bytes().into();
            // The member may have lost commits since the wait, which a server does in the same step as the read.
            committed.last().is_some_and(|last| last.ts >= *span.end()).then_some(reply)
        });
        read.await?.ok_or_else(|| member_behind(&self.address, *span.end()))
    }

    async fn transaction_steps(&self, since: Timestamp, through: Timestamp) -> Result<Vec<Bytes>> {
        self.read(|set| {
            let steps =
                set.committed_on(self.place).iter().filter(|entry| entry.kind == EntryKind::TransactionStep);
            steps
                .filter(|entry| (since..=through).contains(&entry.ts))
                .map(|entry| entry.bytes.clone())
                .collect()
        })
        .await
    }

    async fn last_shard_removal(&self, since: Timestamp) -> Result<Option<Timestamp>> {
        self.read(|set| {
            let removal =
                set.committed_on(self.place).iter().rfind(|entry| entry.kind == EntryKind::ShardRemoval);
            removal.map(|entry| entry.ts).filter(|&ts| ts >= since)
        })
        .await
    }

    /// The model never reshards, so a collection that has lost its UUID has been dropped.
    async fn has_dropped(&self, _: Namespace<'_>, _: Timestamp) -> Result<bool> {
        self.read(|_| true).await
    }

    async fn exchange_cluster_time(&self) -> Result<()> {
        self.ask(TIMEOUT, |world| {
            let set = &mut world.mongo.sets[self.set];
            set.advance_clock(self.hear(set.last_write()));
        })
        .await
    }

    async fn advance_to(&self, time: Timestamp) -> Result<()> {
        self.ask(TIMEOUT, |world| {
            let set = &mut world.mongo.sets[self.set];
            if set.last_write() < time
                && set.is_writable()
                && set.members[self.place].state == MemberStatus::Up
            {
                set.advance_clock(time);
                set.log_noop("noop write for afterClusterTime read concern");
                world.mongo.written.notify_one();
            }
        })
        .await?;
        self.await_commit(time, TIMEOUT).await
    }

    async fn collection_name_at(&self, _: ClientWrite<'_>, _: &Filter) -> Result<String> {
        unreachable!("no client runs applyOps in the model")
    }

    async fn document_at(&self, _: ClientWrite<'_>, _: Value<'_>) -> Result<Option<DocumentBuf>> {
        unreachable!("no client runs applyOps in the model")
    }
}

/// Answers `{_id: {$in: [...]}}`.
pub fn find_by_ids(mongo: &MongoModel, Query { namespace, uuid, filter, .. }: Query<'_>) -> Found {
    let wanted = mongo.collections.iter().find(|it| Some(it.uuid.into()) == uuid.and_then(Value::as_integer));
    match wanted.map(|collection| collection.name()) {
        Some(None) => return UuidMismatch::Unknown.into(),
        Some(Some(name)) if name != namespace.full_name() => {
            return UuidMismatch::Renamed(name.to_owned()).into();
        }
        _ => {}
    }
    let ids = filter.view().at(b"_id.$in").and_then(Value::as_array).unwrap();
    let ids = Vec::from_iter(ids.fields().flatten().filter_map(|(_, id)| id.as_integer()));
    let current =
        mongo.collection_named(&namespace.full_name()).into_iter().flat_map(|it| it.documents_at(LATEST));
    let found = current.filter(|version| ids.contains(&version.id.into()));
    Found { documents: found.map(|version| Rc::new(raw(&version.document()))).collect(), ..Found::default() }
}

pub fn raw(document: &bson::Document) -> DocumentBuf {
    Document::new(&document.to_vec().unwrap()).unwrap().into()
}
