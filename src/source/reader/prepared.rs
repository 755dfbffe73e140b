//! The cross-shard transactions that are open where the stream stands.
//!
//! A checkpoint holds only the time at which the oldest of them was prepared. After a restart they are found again in
//! the oplogs from that time on, so a crash loses nothing of this state.

use std::collections::{BTreeMap, HashMap, HashSet};

use bytes::Bytes;

use super::lookup::{EntryLookup, TransactionEntries, parse_entry};
use crate::event::{OperationId, ShardIndex, Timestamp, TransactionId, document_hash};
use crate::oplog::{Entry, Operation, Phase};
use crate::order;
use crate::source::item::OpenTransactions;
use crate::source::lost::{LostHistory, OplogError};
use crate::state::RemovedPart;

/// Prepare entries are kept up to this size in all, which spares their commits a trip to the server.
const KEPT_BYTES: usize = 4 << 20;

/// Nothing is read from it: writes are hoisted only from parts that have yet to commit.
const REMOVED_SHARD: ShardIndex = ShardIndex::MAX;

/// A session, and a transaction number in it.
type TransactionKey = (Vec<u8>, i64);

pub struct PreparedTransactions {
    /// A transaction stays here until all its parts have committed or aborted.
    open: BTreeMap<TransactionKey, Vec<Part>>,
    kept_bytes: usize,
    /// A transaction that was prepared by this time is not reordered, since a pool's tasks may have published some of
    /// its parts as they were logged.
    split_through: Option<Timestamp>,
}

/// What one shard does in a transaction.
struct Part {
    shard: ShardIndex,
    prepared: Timestamp,
    committed: Option<Timestamp>,
    entry: Option<Bytes>,
    /// They are read when they are first needed.
    writes: Option<Vec<order::Write>>,
    /// Set if another shard's part may have expired unseen, so that it is unknown what has been published.
    lost: Option<LostHistory>,
}

/// How a part is published, where that differs from how it was logged. See [`order::moves`].
#[derive(Default)]
pub struct Reordering {
    /// The ordinals of the operations that were hoisted into a part that committed earlier.
    pub already_published: HashSet<u32>,
    /// Operations of other shards, by the ordinal of the operation that they go before.
    pub hoisted: BTreeMap<u32, Vec<Hoisted>>,
    /// The hoisted operations themselves, for [`Operation::read`].
    pub operations: Vec<Bytes>,
}

pub struct Hoisted {
    /// In [`Reordering::operations`].
    pub place: usize,
    /// The shard that logged it, and where.
    pub logged: (ShardIndex, OperationId),
}

impl PreparedTransactions {
    /// `steps` are each shard's prepare, commit and abort entries before the stream's start. With `lost`, some may
    /// have expired, and each transaction that is still open becomes a gap at its commit.
    pub fn recall(steps: &[Vec<Bytes>], lost: Option<LostHistory>, split_through: Option<Timestamp>) -> Self {
        let mut entries = Vec::new();
        for (shard, steps) in steps.iter().enumerate() {
            entries.extend(steps.iter().flat_map(|raw| parse_entry(raw)).map(|entry| (shard, entry)));
        }
        entries.sort_by_key(|(shard, entry)| (entry.commit.ts, *shard));
        let mut prepared = Self { open: BTreeMap::new(), kept_bytes: 0, split_through };
        entries.iter().for_each(|(shard, entry)| prepared.note(*shard, entry, None));
        prepared.open.values_mut().flatten().for_each(|part| part.lost = lost);
        prepared
    }

    /// Adds those parts whose transactions are still open.
    pub fn recall_removed(&mut self, removed: &[RemovedPart]) {
        for RemovedPart { session, number, prepared, committed, writes } in removed.iter().cloned() {
            if let Some(parts) = hex::decode(session).ok().and_then(|it| self.open.get_mut(&(it, number))) {
                let (committed, writes) = (Some(committed), Some(writes));
                parts.push(Part {
                    shard: REMOVED_SHARD,
                    prepared,
                    committed,
                    entry: None,
                    writes,
                    lost: None,
                });
            }
        }
    }

    /// What must be remembered of a shard that is being removed.
    pub async fn parts_on(
        &mut self,
        shard: ShardIndex,
        lookup: &impl EntryLookup,
    ) -> Result<Vec<RemovedPart>, OplogError> {
        let mut removed = Vec::new();
        for ((session, number), parts) in &mut self.open {
            let own = parts.iter().find(|part| part.shard == shard);
            let Some((prepared, committed)) = own.and_then(|it| Some((it.prepared, it.committed?))) else {
                continue;
            };
            for part in parts.iter_mut() {
                part.load_writes(lookup).await?;
            }
            let writes_of = |is_own| {
                parts
                    .iter()
                    .filter(move |it| (it.shard == shard) == is_own)
                    .flat_map(|it| it.writes.iter().flatten())
            };
            let of_others = HashSet::<_>::from_iter(writes_of(false).map(|write| write.document));
            let writes =
                writes_of(true).filter(|write| of_others.contains(&write.document)).copied().collect();
            removed.push(RemovedPart {
                session: hex::encode(session),
                number: *number,
                prepared,
                committed,
                writes,
            });
        }
        Ok(removed)
    }

    /// A commit is noted once its events have been decoded. `raw` is the whole entry, if it is at hand.
    pub fn note(&mut self, shard: ShardIndex, entry: &Entry<'_>, raw: Option<&[u8]>) {
        let Some((phase, key)) = entry.phase().zip(entry.commit.transaction.map(key_of)) else { return };
        let (ts, parts) = (entry.commit.ts, self.open.entry(key.clone()).or_default());
        let kept = |parts: &[Part]| parts.iter().flat_map(|part| &part.entry).map(Bytes::len).sum::<usize>();
        self.kept_bytes -= kept(parts);
        match phase {
            Phase::Prepared => {
                // A slice of the reply would keep all of the reply in memory.
                let entry =
                    raw.filter(|raw| self.kept_bytes + raw.len() <= KEPT_BYTES).map(Bytes::copy_from_slice);
                parts.push(Part { shard, prepared: ts, committed: None, entry, writes: None, lost: None });
            }
            Phase::Committed => {
                parts.iter_mut().filter(|part| part.shard == shard).for_each(|part| part.committed = Some(ts))
            }
            Phase::Aborted => parts.retain(|part| part.shard != shard),
        }
        if parts.iter().all(|part| part.committed.is_some()) {
            self.open.remove(&key);
        } else {
            self.kept_bytes += kept(parts);
        }
    }

    pub fn summary(&self) -> OpenTransactions {
        let parts = || self.open.values().flatten();
        OpenTransactions {
            // The checkpoint keeps the time that is lost, so that another restart finds the loss again.
            oldest: parts().map(|part| part.lost.map_or(part.prepared, |lost| lost.needed)).min(),
            is_any_half_published: parts().any(|part| part.committed.is_some()),
        }
    }

    /// This shard's prepare entry and its time, if it has been kept.
    pub fn kept(&self, shard: ShardIndex, id: TransactionId<'_>) -> Option<(Timestamp, Bytes)> {
        self.open.get(&key_of(id))?.iter().find(|part| part.shard == shard)?.kept()
    }

    /// For the part that this shard is about to commit.
    pub async fn reordering(
        &mut self,
        shard: ShardIndex,
        id: TransactionId<'_>,
        lookup: &impl EntryLookup,
    ) -> Result<Reordering, OplogError> {
        let is_unsplit = |part: &Part| Some(part.prepared) > self.split_through;
        let parts = self.open.get_mut(&key_of(id));
        if let Some(lost) = parts.iter().flat_map(|parts| parts.iter()).find_map(|part| part.lost) {
            return Err(OplogError::Lost(lost));
        }
        let Some(parts) = parts.filter(|parts| parts.len() > 1 && parts.iter().all(is_unsplit)) else {
            return Ok(Reordering::default());
        };
        parts.sort_by_key(|part| (part.committed.is_none(), part.committed, part.shard != shard, part.shard));
        let Some(turn) = parts.iter().position(|part| part.shard == shard) else {
            return Ok(Reordering::default());
        };
        for part in parts.iter_mut() {
            part.load_writes(lookup).await?;
        }
        let writes = Vec::from_iter(parts.iter().map(|part| part.writes.as_deref().unwrap_or_default()));
        let order::Moves { already_published: taken, hoisted: pulls } = order::moves(&writes, turn);

        let mut reordering = Reordering { already_published: taken, ..Reordering::default() };
        let mut found = HashMap::new();
        for (number, part) in parts.iter().enumerate() {
            let wanted: HashSet<_> =
                pulls.iter().filter(|pull| pull.part == number).map(|pull| pull.ordinal).collect();
            let keep = |ordinal, logged, operation: Operation<'_>| {
                if wanted.contains(&ordinal) {
                    let place = reordering.operations.len();
                    reordering.operations.push(operation.to_document().into());
                    found.insert((number, ordinal), Hoisted { place, logged: (part.shard, logged) });
                }
            };
            if !wanted.is_empty() {
                part.entries(lookup).await?.for_each_operation(lookup, keep).await?;
            }
        }
        for pull in pulls {
            reordering
                .hoisted
                .entry(pull.before)
                .or_default()
                .extend(found.remove(&(pull.part, pull.ordinal)));
        }
        Ok(reordering)
    }

    /// The documents that a read as of now may show as changed by a commit entry that the stream has yet to reach.
    pub async fn unsettled_documents(
        &mut self,
        lookup: &impl EntryLookup,
    ) -> Result<HashSet<u64>, OplogError> {
        let mut documents = HashSet::new();
        for part in self.open.values_mut().flatten().filter(|part| part.committed.is_none()) {
            part.load_writes(lookup).await?;
            documents.extend(part.writes.iter().flatten().map(|write| write.document));
        }
        Ok(documents)
    }
}

impl Part {
    fn kept(&self) -> Option<(Timestamp, Bytes)> {
        Some((self.prepared, self.entry.clone()?))
    }

    async fn entries(&self, lookup: &impl EntryLookup) -> Result<TransactionEntries, OplogError> {
        TransactionEntries::find(self.shard, self.prepared, None, self.kept(), lookup).await
    }

    async fn load_writes(&mut self, lookup: &impl EntryLookup) -> Result<(), OplogError> {
        if self.writes.is_none() {
            let mut writes = Vec::new();
            let note = |ordinal, _, operation: Operation<'_>| {
                writes.extend(operation.effect().map(|(effect, id)| order::Write {
                    document: document_hash(operation.namespace(), id),
                    ordinal,
                    effect,
                }));
            };
            self.entries(lookup).await?.for_each_operation(lookup, note).await?;
            self.writes = Some(writes);
        }
        Ok(())
    }
}

fn key_of(TransactionId { session, number }: TransactionId<'_>) -> TransactionKey {
    (session.bytes().to_vec(), number)
}

#[cfg(test)]
mod tests {
    use bson::{Document, doc};

    use super::*;
    use crate::testing::bytes;

    /// The two parts of a move: the first shard deletes the document, and the second inserts it.
    struct Move;

    fn step(second: u32, command: Document, previous: u32) -> Bytes {
        let (ts, previous) = (Timestamp::new(second, 0), Timestamp::new(previous, 0));
        let entry = doc! {
            "ts": ts, "op": "c", "ns": "admin.$cmd", "o": command,
            "lsid": { "id": 1 }, "txnNumber": 1_i64, "prevOpTime": { "ts": previous },
        };
        bytes(&entry).into()
    }

    fn prepare(shard: ShardIndex) -> Bytes {
        let write = doc! { "op": (["d", "i"][shard]), "ns": "db.a", "o": { "_id": 1 } };
        step(1, doc! { "applyOps": [write], "prepare": true }, 0)
    }

    impl EntryLookup for Move {
        async fn previous(&self, _: ShardIndex, _: Timestamp) -> Result<Option<Timestamp>, OplogError> {
            Ok(None)
        }

        async fn entry(&self, shard: ShardIndex, _: Timestamp) -> Result<Bytes, OplogError> {
            Ok(prepare(shard))
        }
    }

    #[tokio::test]
    async fn a_delete_that_went_before_a_removed_shards_insert_is_not_published_again() {
        let commit = step(2, doc! { "commitTransaction": 1, "commitTimestamp": Timestamp::new(1, 0) }, 1);
        let steps = [vec![prepare(0)], vec![prepare(1), commit.clone()]];
        let removed = PreparedTransactions::recall(&steps, None, None).parts_on(1, &Move).await.ok().unwrap();
        let stored: Vec<RemovedPart> =
            serde_json::from_slice(&serde_json::to_vec(&removed).unwrap()).unwrap();

        let mut without_shard = PreparedTransactions::recall(&steps[..1], None, None);
        without_shard.recall_removed(&stored);
        let transaction = parse_entry(&commit).unwrap().commit.transaction.unwrap();
        let reordering = without_shard.reordering(0, transaction, &Move).await.ok().unwrap();
        assert_eq!(reordering.already_published, HashSet::from([0]));
    }
}
