//! The cross-shard transactions that are open where the stream stands.
//!
//! Only one time is kept of them in the checkpoint. After a restart they are found again in the oplogs from there.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::rc::Rc;

use super::links::{Links, Shelf};
use crate::event::{Timestamp, Transaction, document_hash};
use crate::oplog::{Entry, Operation, Phase};
use crate::order::{self, Write};
use crate::raw::{Document, DocumentBuf};
use crate::source::{Chain, Origin, TailError};

/// Prepare entries are kept up to this size in all, which spares their commits a trip to the server.
const KEPT_BYTES: usize = 4 << 20;

/// A session and a number in it.
type TransactionId = (Vec<u8>, i64);

#[derive(Default)]
pub struct Prepared {
    /// Until its last part is decided.
    open: HashMap<TransactionId, Vec<Part>>,
    kept_bytes: usize,
    /// A transaction that was prepared by this time keeps the server's order, as a pool has begun it that way.
    divided_through: Option<Timestamp>,
}

struct Part {
    shard: usize,
    prepared: Timestamp,
    committed: Option<Timestamp>,
    entry: Option<Rc<[u8]>>,
    /// Read when they are first needed.
    writes: Option<Vec<Write>>,
}

/// How a part is published, where that differs from how it was logged.
#[derive(Default)]
pub struct Detours {
    /// The ordinals that have been published with another part.
    pub taken: HashSet<u32>,
    /// By the ordinal that they go before.
    pub pulled: BTreeMap<u32, Vec<Pulled>>,
}

/// An operation of another shard.
pub struct Pulled {
    pub shard: usize,
    pub origin: Origin,
    pub operation: DocumentBuf,
}

impl Prepared {
    pub fn new(divided_through: Option<Timestamp>) -> Self {
        Self { divided_through, ..Self::default() }
    }

    /// A commit is noted once it has been published. `raw` is the whole entry, if it is at hand.
    pub fn note(&mut self, shard: usize, entry: &Entry<'_>, raw: Option<Document<'_>>) {
        let Some((phase, id)) = entry.phase().zip(entry.commit.transaction.map(id_of)) else { return };
        let (ts, parts) = (entry.commit.ts, self.open.entry(id.clone()).or_default());
        let is_its_own = |part: &&mut Part| part.shard == shard;
        let kept =
            |parts: &[Part]| parts.iter().flat_map(|part| &part.entry).map(|it| it.len()).sum::<usize>();
        self.kept_bytes -= kept(parts);
        match phase {
            Phase::Prepared => {
                let entry = raw.map(Document::bytes).filter(|raw| self.kept_bytes + raw.len() <= KEPT_BYTES);
                parts.push(Part {
                    shard,
                    prepared: ts,
                    committed: None,
                    entry: entry.map(Rc::from),
                    writes: None,
                });
            }
            Phase::Committed => {
                parts.iter_mut().filter(is_its_own).for_each(|part| part.committed = Some(ts))
            }
            Phase::Aborted => parts.retain(|part| part.shard != shard),
        }
        if parts.iter().all(|part| part.committed.is_some()) {
            self.open.remove(&id);
        } else {
            self.kept_bytes += kept(parts);
        }
    }

    /// When the first part of any open transaction was prepared.
    pub fn oldest(&self) -> Option<Timestamp> {
        self.open.values().flatten().map(|part| part.prepared).min()
    }

    pub fn is_any_half_committed(&self) -> bool {
        self.open.values().flatten().any(|part| part.committed.is_some())
    }

    /// Where to read back this shard's part of the transaction.
    pub fn shelf<'c, C>(
        &self,
        shard: usize,
        transaction: Option<Transaction<'_>>,
        chains: &'c [C],
    ) -> Shelf<'c, C> {
        let parts = transaction.and_then(|transaction| self.open.get(&id_of(transaction)));
        let part = parts.into_iter().flatten().find(|part| part.shard == shard);
        part.map_or(Shelf { chain: &chains[shard], kept: None }, |part| part.shelf(chains))
    }

    /// For the part that this shard is about to commit.
    pub async fn detours(
        &mut self,
        shard: usize,
        transaction: Option<Transaction<'_>>,
        chains: &[impl Chain],
    ) -> Result<Detours, TailError> {
        let parts = transaction.and_then(|transaction| self.open.get_mut(&id_of(transaction)));
        let is_ours = |part: &Part| Some(part.prepared) > self.divided_through;
        let Some(parts) = parts.filter(|parts| parts.len() > 1 && parts.iter().all(is_ours)) else {
            return Ok(Detours::default());
        };
        parts.sort_by_key(|part| (part.committed.is_none(), part.committed, part.shard != shard, part.shard));
        let Some(turn) = parts.iter().position(|part| part.shard == shard) else {
            return Ok(Detours::default());
        };
        for part in parts.iter_mut() {
            part.load_writes(chains).await?;
        }
        let writes = Vec::from_iter(parts.iter().map(|part| part.writes.as_deref().unwrap_or_default()));
        let order::Moves { taken, pulls } = order::moves(&writes, turn);

        let mut found = HashMap::new();
        for (place, part) in parts.iter().enumerate() {
            let wanted: HashSet<_> =
                pulls.iter().filter(|pull| pull.part == place).map(|pull| pull.ordinal).collect();
            let keep = |ordinal, origin, operation: Operation<'_>| {
                if wanted.contains(&ordinal) {
                    found.insert(
                        (place, ordinal),
                        Pulled { shard: part.shard, origin, operation: operation.copy() },
                    );
                }
            };
            if !wanted.is_empty() {
                Links::up_to(part.prepared, &part.shelf(chains)).await?.for_each_operation(keep).await?;
            }
        }
        let mut pulled = BTreeMap::<_, Vec<_>>::new();
        for pull in pulls {
            pulled.entry(pull.before).or_default().extend(found.remove(&(pull.part, pull.ordinal)));
        }
        Ok(Detours { taken, pulled })
    }

    /// The documents that a read as of now may show already changed by a commit that the stream has yet to reach.
    pub async fn unsettled_documents(&mut self, chains: &[impl Chain]) -> Result<HashSet<u64>, TailError> {
        let mut documents = HashSet::new();
        for part in self.open.values_mut().flatten().filter(|part| part.committed.is_none()) {
            part.load_writes(chains).await?;
            documents.extend(part.writes.iter().flatten().map(|write| write.document));
        }
        Ok(documents)
    }
}

impl Part {
    fn shelf<'c, C>(&self, chains: &'c [C]) -> Shelf<'c, C> {
        Shelf { chain: &chains[self.shard], kept: self.entry.clone().map(|entry| (self.prepared, entry)) }
    }

    async fn load_writes(&mut self, chains: &[impl Chain]) -> Result<(), TailError> {
        if self.writes.is_none() {
            let mut writes = Vec::new();
            let note = |ordinal, _, operation: Operation<'_>| {
                let namespace = operation.namespace();
                writes.extend(operation.effect().map(|(effect, id)| Write {
                    document: document_hash(namespace, id),
                    ordinal,
                    effect,
                }));
            };
            Links::up_to(self.prepared, &self.shelf(chains)).await?.for_each_operation(note).await?;
            self.writes = Some(writes);
        }
        Ok(())
    }
}

fn id_of(Transaction { session, number }: Transaction<'_>) -> TransactionId {
    (session.bytes().to_vec(), number)
}
