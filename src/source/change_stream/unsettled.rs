//! Finds the documents that a read through `mongos` has shown as a transaction leaves them, ahead of the stream.
//!
//! A cross-shard transaction can be read from its commit timestamp on, but its events have the later times of its commit
//! entries, and do not tell the former. A read waits for such a transaction, so afterwards its events lie before the
//! cluster's time. So only a document whose next event is a transaction's can be ahead, and it is read again to find out.

use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::merge::MergedEvents;
use super::request::{Request, StreamError};
use super::streams::ChangeStreams;
use crate::change_stream::ServerEvent;
use crate::event::{Namespace, Timestamp, document_hash};
use crate::failure::Result;
use crate::mongo::Mongos;
use crate::raw::Document;
use crate::snapshot::{Collections, LiveCollections};
use crate::source::item::ReadDocuments;
use crate::state::Id;

/// Every page of a snapshot waits for this stream to reach the present.
const IDLE_WAIT: Duration = Duration::from_millis(5);
/// A document that is written at least this often is judged by its last write.
const LOOK_BACK_SECONDS: u32 = 2;
/// Each takes two queries. The documents of any further one count as unsettled, which only makes their page shorter.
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
    /// A hash of its session and number.
    transaction: Option<u64>,
}

/// How to find out that a read has not shown a document's next transaction.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
enum Proof {
    /// The document was the same after its last write, at this time.
    SameAsOf(Timestamp),
    /// It was different after that transaction, at this time. For one with no net effect this fails, and the next try then
    /// knows a last write.
    OtherAsOf(Timestamp),
    /// The stream stands within the transaction.
    None,
}

impl UnsettledDocuments {
    pub fn new(mongos: Mongos, streams: &ChangeStreams, collections: LiveCollections) -> Self {
        let mut requests = streams.searching(None);
        requests.iter_mut().for_each(|request| request.idle_wait = IDLE_WAIT);
        Self { mongos, collections, requests, ahead: None, writes: VecDeque::new() }
    }

    /// The documents have been `read` as of `time`, which never goes back.
    pub async fn among<'a>(&mut self, read: impl ReadDocuments<'a>, time: Timestamp) -> Result<HashSet<u64>> {
        let mut read = read.peekable();
        if read.peek().is_none() {
            return Ok(HashSet::new());
        }
        match self.read_ahead(time).await {
            // No stream can be opened just before the removal of a shard.
            Err(StreamError::HistoryLost) => {
                self.ahead = None;
                return Ok(all_unsettled(read));
            }
            outcome => outcome?,
        }
        let (proofs, mut unsettled) = (proofs_needed(&self.writes, time), HashSet::new());
        let mut comparisons = HashMap::<_, Vec<Id>>::new();
        for (namespace, id) in read {
            let hash = document_hash(namespace, id);
            let Some(&proof) = proofs.get(&hash) else { continue };
            unsettled.insert(hash);
            if comparisons.len() < MOST_COMPARISONS || comparisons.contains_key(&(namespace, proof)) {
                comparisons.entry((namespace, proof)).or_default().push(Id::new(id));
            }
        }
        let compared =
            comparisons.iter().map(|(&(namespace, proof), ids)| self.settled(namespace, ids, time, proof));
        let mut compared = stream::iter(compared).buffer_unordered(COMPARISONS_AT_ONCE);
        while let Some(settled) = compared.next().await {
            settled.iter().flatten().for_each(|hash| _ = unsettled.remove(hash));
        }
        Ok(unsettled)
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

    /// The hashes of those documents that pass. After a failure they are all read again, at a later time.
    async fn settled(
        &self,
        namespace: Namespace<'_>,
        ids: &[Id],
        time: Timestamp,
        proof: Proof,
    ) -> Option<Vec<u64>> {
        let (other_time, must_differ) = match proof {
            Proof::SameAsOf(last) => (last, false),
            Proof::OtherAsOf(next) => (next, true),
            Proof::None => return None,
        };
        let (name, scanner) = (namespace.full_name(), self.collections.scanner()?);
        let (one, other) =
            tokio::try_join!(scanner.look_up(&name, ids, time), scanner.look_up(&name, ids, other_time))
                .ok()?;
        let answered = ids.iter().take(one.ids.min(other.ids));
        let [one, other] = [one, other].map(|found| BTreeSet::from_iter(found.documents));
        let hash_of =
            |document: &Bytes| Some(document_hash(namespace, Document::new(document).ok()?.at(b"_id")?));
        let differing = HashSet::<_>::from_iter(one.symmetric_difference(&other).filter_map(hash_of));
        let hashes = answered.map(|id| document_hash(namespace, id.value()));
        Some(hashes.filter(|hash| differing.contains(hash) == must_differ).collect())
    }
}

/// For each document whose next write after `time` is a transaction's.
fn proofs_needed(writes: &VecDeque<Write>, time: Timestamp) -> HashMap<u64, Proof> {
    let (earlier, later): (Vec<_>, Vec<_>) = writes.iter().partition(|write| write.time <= time);
    let last_writes = HashMap::<_, _>::from_iter(earlier.into_iter().map(|write| (write.document, write)));
    let next_writes =
        HashMap::<_, _>::from_iter(later.into_iter().rev().map(|write| (write.document, write)));
    let proof = |next: &Write| match last_writes.get(&next.document) {
        Some(last) if last.transaction == next.transaction => Proof::None,
        Some(last) => Proof::SameAsOf(last.time),
        None => Proof::OtherAsOf(next.time),
    };
    next_writes
        .into_values()
        .filter(|it| it.transaction.is_some())
        .map(|it| (it.document, proof(it)))
        .collect()
}

/// Has the documents wait for a later time.
pub fn all_unsettled<'a>(read: impl ReadDocuments<'a>) -> HashSet<u64> {
    read.map(|(namespace, id)| document_hash(namespace, id)).collect()
}

impl Write {
    fn of(event: &[u8], time: Timestamp) -> Option<Self> {
        let event = ServerEvent::parse(event).ok()?;
        let document = document_hash(event.namespace().ok()?, event.key?.at(b"_id")?);
        let transaction =
            event.transaction().map(|it| xxh3_64_with_seed(it.session.bytes(), it.number as u64));
        Some(Self { time, document, transaction })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_proof_goes_by_the_writes_on_either_side_of_the_read() {
        let at = |second| Timestamp::new(second, 0);
        let proof = |writes: &[(u32, Option<u64>)]| {
            let writes = writes.iter().map(|&(second, transaction)| Write {
                time: at(second),
                document: 1,
                transaction,
            });
            proofs_needed(&writes.collect(), at(5)).remove(&1)
        };
        assert_eq!(proof(&[(4, Some(1))]), None);
        assert_eq!(proof(&[(6, None), (7, Some(1))]), None);
        assert_eq!(proof(&[(6, Some(1)), (7, Some(2))]), Some(Proof::OtherAsOf(at(6))));
        assert_eq!(proof(&[(3, Some(1)), (5, None), (6, Some(2))]), Some(Proof::SameAsOf(at(5))));
        // The delete of a document that moves has been published, and its insert has not.
        assert_eq!(proof(&[(4, Some(1)), (6, Some(1))]), Some(Proof::None));
    }
}
