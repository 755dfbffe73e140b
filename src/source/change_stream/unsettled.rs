//! Finds the documents that a read through `mongos` has shown as a transaction leaves them, ahead of the stream.
//!
//! A cross-shard transaction can be read from its commit timestamp on, but its events have the later times of its commit
//! entries, and do not tell the former. A read waits for such a transaction, so afterwards its events lie before the
//! cluster's time. And a read was ahead if it gave the same document as one at the time of the next such event.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::Duration;

use bson::doc;
use futures_util::{StreamExt, stream};

use super::merge::MergedEvents;
use super::request::Request;
use super::streams::ChangeStreams;
use crate::change_stream::ServerEvent;
use crate::event::{Namespace, Timestamp, document_hash};
use crate::failure::Result;
use crate::mongo::Mongos;
use crate::raw::Value;
use crate::snapshot::{Collections, LiveCollections};
use crate::source::item::ReadDocuments;
use crate::state::Id;

/// Every page of a snapshot waits for this stream to reach the present.
const IDLE_WAIT: Duration = Duration::from_millis(5);
/// Each takes two queries. Any further document counts as unsettled, which only makes its page shorter.
const MOST_COMPARISONS: usize = 128;
const COMPARISONS_AT_ONCE: usize = 8;

pub struct UnsettledDocuments {
    mongos: Mongos,
    collections: LiveCollections,
    requests: Vec<Request>,
    ahead: Option<MergedEvents>,
    /// The time and the document's hash of each write in a transaction that lies ahead, in stream order.
    writes: VecDeque<(Timestamp, u64)>,
}

impl UnsettledDocuments {
    pub fn new(mongos: Mongos, streams: &ChangeStreams, collections: LiveCollections) -> Self {
        let mut requests = streams.searching(Some(doc! { "txnNumber": { "$exists": true } }));
        requests.iter_mut().for_each(|request| request.idle_wait = IDLE_WAIT);
        Self { mongos, collections, requests, ahead: None, writes: VecDeque::new() }
    }

    /// The documents have been `read` as of `time`, which never goes back.
    pub async fn among<'a>(&mut self, read: impl ReadDocuments<'a>, time: Timestamp) -> Result<HashSet<u64>> {
        let mut read = read.peekable();
        if read.peek().is_none() {
            return Ok(HashSet::new());
        }
        self.read_ahead(time).await?;
        let next_writes =
            HashMap::<_, _>::from_iter(self.writes.iter().rev().map(|&(time, hash)| (hash, time)));
        let written = read.take_while(|_| !next_writes.is_empty()).filter_map(|(namespace, id)| {
            let hash = document_hash(namespace, id);
            Some((namespace, id, hash, *next_writes.get(&hash)?))
        });
        let this = &*self;
        let judged = written.enumerate().map(async |(place, (namespace, id, hash, next))| {
            let is_settled = place < MOST_COMPARISONS && this.differs(namespace, id, [time, next]).await;
            (!is_settled).then_some(hash)
        });
        Ok(stream::iter(judged)
            .buffer_unordered(COMPARISONS_AT_ONCE)
            .filter_map(async |it| it)
            .collect()
            .await)
    }

    async fn read_ahead(&mut self, time: Timestamp) -> Result<()> {
        let now = self.mongos.fresh_cluster_time().await?;
        self.writes.retain(|&(written, _)| written > time);
        // A stream that was last needed long ago would have to scan all that lies between.
        self.ahead.take_if(|ahead| ahead.complete().seconds.saturating_add(1) < time.seconds);
        let ahead = self.ahead.get_or_insert_with(|| MergedEvents::new(self.requests.clone(), time));
        while let Some(raw) = ahead.next(now).await? {
            let event = ServerEvent::parse(&raw.bytes).ok().filter(|_| raw.time > time);
            let hash = event.and_then(|it| Some(document_hash(it.namespace().ok()?, it.key?.at(b"_id")?)));
            self.writes.extend(hash.map(|hash| (raw.time, hash)));
        }
        Ok(())
    }

    /// False also if that cannot be found out. The document is then read again, at a later time.
    async fn differs(&self, namespace: Namespace<'_>, id: Value<'_>, times: [Timestamp; 2]) -> bool {
        let (name, ids) = (namespace.full_name(), [Id::new(id)]);
        let as_of = async |time| {
            let found = self.collections.scanner()?.look_up(&name, &ids, time).await.ok()?;
            Some(BTreeSet::from_iter(found.documents))
        };
        matches!(tokio::join!(as_of(times[0]), as_of(times[1])), (Some(one), Some(other)) if one != other)
    }
}
