//! Finds the delete that belongs before a moved document's insert, with a second change stream that reads ahead.
//!
//! Each shard commits its part of a transaction at a time of its own, and a change stream shows no part before its
//! commit. But every part is prepared before any commits, and a read of a document waits while it is in a prepared part.
//! So once a read of the inserted documents has returned, any delete of theirs lies before the cluster's time.
//!
//! A restart may fall between the insert and the delete's own place. The checkpoint then holds the time of the insert,
//! and the next session reads ahead from there, and so leaves the delete out as this one would have.

use std::collections::HashMap;

use bson::doc;
use tracing::debug;

use super::cursor::RawEvent;
use super::merge::MergedEvents;
use super::request::{Request, StreamError};
use super::streams::ChangeStreams;
use crate::change_stream::{Fate, ServerEvent, TransactionWrite, TransactionWrites};
use crate::event::{Namespace, Timestamp};
use crate::failure::Result;
use crate::mongo::{Mongos, Query, Router};
use crate::order::Effect;
use crate::raw::{DocumentBuf, Value};
use crate::source::lookup::by_id;
use crate::state::ResumePoint;

/// In a backlog, the parts of a transaction are taken to commit within this time. Only an outage parts them by seconds.
const HORIZON_SECONDS: u32 = 600;
/// With this many writes in memory, the horizon shrinks to the shortest one.
const MAX_WRITES: usize = 200_000;
const SHORTEST_HORIZON_SECONDS: u32 = 5;
/// A stream with no record of open transactions looks back as far as the oplog source does.
const FIRST_LOOK_BACK_SECONDS: u32 = 15;
/// A stream that has fallen further behind than this is opened anew, and does not scan what lies between.
const MAX_IDLE_SECONDS: u32 = 10;
/// Keeps a query well within the size of a command, and its answer within one reply.
const IDS_A_QUERY: usize = 256;

pub struct Lookahead {
    mongos: Mongos,
    requests: Vec<Request>,
    ahead: Option<MergedEvents>,
    writes: TransactionWrites,
    /// The times between which earlier sessions may have published an insert whose delete is still to come. They are read
    /// again at the first transaction.
    unrecalled: Option<(Timestamp, Timestamp)>,
}

impl Lookahead {
    pub fn new(mongos: Mongos, streams: &ChangeStreams, start: &ResumePoint) -> Self {
        let reached = start.reached();
        let since =
            start.prepared_since.unwrap_or(seconds_after(reached, -i64::from(FIRST_LOOK_BACK_SECONDS)));
        // A hoisted event is published from this stream, and so needs its images.
        let mut requests = streams.requests.clone();
        requests.iter_mut().for_each(|it| it.conditions.push(doc! { "txnNumber": { "$exists": true } }));
        let unrecalled = (since < reached).then_some((since, reached));
        Self { mongos, requests, ahead: None, writes: TransactionWrites::default(), unrecalled }
    }

    /// For the checkpoint, once the stream has passed `time`. It is before that time only if a move may be unfinished.
    pub fn unfinished_since(&mut self, time: Timestamp) -> Timestamp {
        self.unrecalled.take_if(|(since, _)| seconds_after(*since, HORIZON_SECONDS.into()) < time);
        let unfinished =
            self.writes.oldest_unfinished_move(time).into_iter().chain(self.unrecalled.map(|it| it.0));
        unfinished.min().map_or(time, |first| first.min(time).previous())
    }

    /// For a change of the shards. An open stream would go on waiting for a removed one.
    pub fn close(&mut self) {
        self.ahead = None;
    }

    /// Where each of these events is published, which have just been taken from `main`. `None` if each stays at its place.
    pub async fn fates(&mut self, events: &[RawEvent], main: &mut MergedEvents) -> Result<Option<Vec<Fate>>> {
        let parsed = Vec::from_iter(events.iter().map(write_in));
        let writes = || parsed.iter().flatten();
        let Some((first, _)) = writes().next() else { return Ok(None) };
        let inserts = Vec::from_iter(writes().filter(|(write, _)| write.effect == Effect::Insert));
        if let Some((since, reached)) = self.unrecalled {
            match self.read_ahead(since, reached.max(first.time), &[]).await {
                Err(StreamError::HistoryLost) => self.close(),
                outcome => outcome?,
            }
            self.unrecalled = None;
        }
        self.writes.forget_before(first.time);
        if let Some(((first, _), (last, _))) = inserts.first().zip(inserts.last()) {
            let inserted = Vec::from_iter(inserts.iter().map(|(_, event)| event));
            match self.read_ahead(first.time, last.time, &inserted).await {
                // No stream can be opened before the removal of a shard, and only the main one can still read past it.
                Err(StreamError::HistoryLost) => {
                    self.close();
                    let horizon = seconds_after(last.time, SHORTEST_HORIZON_SECONDS.into());
                    let through = self.end_of_commits(last.time, &inserted).await?.min(horizon);
                    let ahead = events.iter().chain(main.peek(through).await?);
                    ahead
                        .filter(|event| event.time >= first.time)
                        .for_each(|event| note(&mut self.writes, event));
                }
                outcome => outcome?,
            }
        }
        let fate = |write: &Option<(TransactionWrite, _)>| {
            write.as_ref().map_or(Fate::After(Vec::new()), |&(write, _)| self.writes.fate(write))
        };
        Ok(self.writes.has_any_move().then(|| parsed.iter().map(fate).collect()))
    }

    /// Notes the writes from `first` on, until every transaction that had a commit by `last` has ended.
    async fn read_ahead(
        &mut self,
        first: Timestamp,
        last: Timestamp,
        inserts: &[&ServerEvent<'_>],
    ) -> Result<(), StreamError> {
        let horizon = |writes: &TransactionWrites| {
            let seconds = if writes.len() < MAX_WRITES { HORIZON_SECONDS } else { SHORTEST_HORIZON_SECONDS };
            seconds_after(last, seconds.into())
        };
        self.ahead.take_if(|ahead| seconds_after(ahead.complete(), MAX_IDLE_SECONDS.into()) < first);
        if self.ahead.as_ref().is_some_and(|ahead| ahead.complete() >= horizon(&self.writes)) {
            return Ok(());
        }
        let committed = self.end_of_commits(last, inserts).await?;
        let ahead =
            self.ahead.get_or_insert_with(|| MergedEvents::new(self.requests.clone(), first.previous()));
        while let Some(event) = ahead.next(committed.min(horizon(&self.writes))).await? {
            note(&mut self.writes, &event);
        }
        Ok(())
    }

    /// A time by which every shard has committed what the transactions of these inserts did to the same documents.
    async fn end_of_commits(&self, time: Timestamp, inserts: &[&ServerEvent<'_>]) -> Result<Timestamp> {
        let mut ids = HashMap::<Namespace<'_>, Vec<Value<'_>>>::new();
        for (namespace, id) in
            inserts.iter().filter_map(|it| Some((it.namespace().ok()?, it.key?.at(b"_id")?)))
        {
            ids.entry(namespace).or_default().push(id);
        }
        for (&namespace, ids) in &ids {
            for ids in ids.chunks(IDS_A_QUERY) {
                let list = DocumentBuf::list(ids.iter().copied());
                let filter = by_id(&DocumentBuf::of("$in", Value::array(list.view())));
                match self.mongos.find(Query { namespace, uuid: None, filter: &filter, time }).await {
                    Err(failure) if failure.is_transient() => return Err(failure),
                    // The collection has been replaced since, which waits for every prepared transaction too.
                    Err(failure) => debug!("{namespace} cannot be read: {}", failure.cause),
                    Ok(_) => {}
                }
            }
        }
        self.mongos.fresh_cluster_time().await
    }
}

fn note(writes: &mut TransactionWrites, event: &RawEvent) {
    if let Some((write, _)) = write_in(event) {
        writes.push(write, &event.bytes);
    }
}

fn write_in(raw: &RawEvent) -> Option<(TransactionWrite, ServerEvent<'_>)> {
    let event = ServerEvent::parse(&raw.bytes).ok()?;
    Some((TransactionWrite::of(&event, raw.time, raw.index)?, event))
}

fn seconds_after(time: Timestamp, seconds: i64) -> Timestamp {
    Timestamp::new((i64::from(time.seconds) + seconds).clamp(0, u32::MAX.into()) as u32, time.increment)
}
