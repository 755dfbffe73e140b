//! Finds the documents that a read through `mongos` has shown as a transaction leaves them, ahead of the stream.
//!
//! A cross-shard transaction can be read from its commit timestamp on, but its events have the later times of its commit
//! entries, and do not tell the former. A read waits for such a transaction, so afterwards its events lie before the
//! cluster's time. So only a document whose next event is a transaction's can be ahead, and it is read again to find out.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::Duration;

use futures_util::{StreamExt, stream};

use super::merge::MergedEvents;
use super::request::{Request, StreamError};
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
/// A document that is written at least this often is judged by its last write.
const LOOK_BACK_SECONDS: u32 = 2;
/// Each takes two queries. Any further document counts as unsettled, which only makes its page shorter.
const MOST_COMPARISONS: usize = 128;
const COMPARISONS_AT_ONCE: usize = 8;

pub struct UnsettledDocuments {
    mongos: Mongos,
    collections: LiveCollections,
    requests: Vec<Request>,
    ahead: Option<MergedEvents>,
    /// From shortly before the last read to the present, in stream order.
    writes: VecDeque<Write>,
}

struct Write {
    time: Timestamp,
    /// Its [`document_hash`].
    document: u64,
    is_in_transaction: bool,
}

/// The times of a document's writes on either side of a read.
#[derive(Clone, Copy)]
struct Around {
    last: Option<Timestamp>,
    next: Timestamp,
}

impl UnsettledDocuments {
    pub fn new(mongos: Mongos, streams: &ChangeStreams, collections: LiveCollections) -> Self {
        let mut requests = streams.searching(None);
        requests.iter_mut().for_each(|request| request.idle_wait = IDLE_WAIT);
        Self { mongos, collections, requests, ahead: None, writes: VecDeque::new() }
    }

    /// The documents have been `read` as of `time`, which never goes back.
    pub async fn among<'a>(&mut self, read: impl ReadDocuments<'a>, time: Timestamp) -> Result<HashSet<u64>> {
        let mut read = read.map(|(namespace, id)| (namespace, id, document_hash(namespace, id))).peekable();
        if read.peek().is_none() {
            return Ok(HashSet::new());
        }
        match self.read_ahead(time).await {
            // No stream can be opened just before the removal of a shard, so the documents wait for a later time.
            Err(StreamError::HistoryLost) => {
                self.ahead = None;
                return Ok(read.map(|(.., hash)| hash).collect());
            }
            outcome => outcome?,
        }
        let (doubtful, this) = (self.next_written_in_transaction(time), &*self);
        let doubtful =
            read.filter_map(|(namespace, id, hash)| Some((namespace, id, hash, *doubtful.get(&hash)?)));
        let judged = doubtful.enumerate().map(async |(place, (namespace, id, hash, around))| {
            let is_settled = place < MOST_COMPARISONS && this.is_settled(namespace, id, time, around).await;
            (!is_settled).then_some(hash)
        });
        Ok(stream::iter(judged)
            .buffer_unordered(COMPARISONS_AT_ONCE)
            .filter_map(async |it| it)
            .collect()
            .await)
    }

    async fn read_ahead(&mut self, time: Timestamp) -> Result<(), StreamError> {
        let now = self.mongos.fresh_cluster_time().await?;
        let since = Timestamp::new(time.seconds.saturating_sub(LOOK_BACK_SECONDS), 0);
        // A stream that was last needed long ago would have to scan all that lies between.
        self.ahead.take_if(|ahead| ahead.complete() < since);
        self.writes.retain(|write| self.ahead.is_some() && write.time > since);
        let ahead = self.ahead.get_or_insert_with(|| MergedEvents::new(self.requests.clone(), since));
        while let Some(raw) = ahead.next(now).await? {
            self.writes.extend(Write::of(&raw.bytes, raw.time));
        }
        Ok(())
    }

    fn next_written_in_transaction(&self, time: Timestamp) -> HashMap<u64, Around> {
        let (earlier, later): (Vec<_>, Vec<_>) = self.writes.iter().partition(|write| write.time <= time);
        let next_writes =
            HashMap::<_, _>::from_iter(later.into_iter().rev().map(|write| (write.document, write)));
        let in_transactions = next_writes.into_values().filter(|write| write.is_in_transaction);
        let mut found =
            HashMap::from_iter(in_transactions.map(|it| (it.document, Around { last: None, next: it.time })));
        for write in earlier {
            found.entry(write.document).and_modify(|around: &mut Around| around.last = Some(write.time));
        }
        found
    }

    /// False also if that cannot be found out. The document is then read again, at a later time.
    async fn is_settled(
        &self,
        namespace: Namespace<'_>,
        id: Value<'_>,
        time: Timestamp,
        around: Around,
    ) -> bool {
        let (name, ids) = (namespace.full_name(), [Id::new(id)]);
        let as_of = async |time| {
            let found = self.collections.scanner()?.look_up(&name, &ids, time).await.ok()?;
            Some(BTreeSet::from_iter(found.documents))
        };
        match (tokio::join!(as_of(time), as_of(around.last.unwrap_or(around.next))), around.last) {
            ((Some(read), Some(after_last)), Some(_)) => read == after_last,
            // This also takes a transaction that has no net effect for one that was shown. The next try then has its time.
            ((Some(read), Some(after_next)), None) => read != after_next,
            _ => false,
        }
    }
}

impl Write {
    fn of(event: &[u8], time: Timestamp) -> Option<Self> {
        let event = ServerEvent::parse(event).ok()?;
        let document = document_hash(event.namespace().ok()?, event.key?.at(b"_id")?);
        Some(Self { time, document, is_in_transaction: event.transaction().is_some() })
    }
}
