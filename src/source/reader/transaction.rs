//! Reads one shard's part of a transaction that spans entries, when its commit is reached.

use std::sync::Arc;

use bytes::Bytes;

use super::gather::{Gatherer, PlacedOperation};
use super::lookup::{EntryLookup, TransactionEntries, parse_entry, parse_part};
use super::prepared::{PreparedTransactions, Reordering};
use crate::event::{Commit, OperationId, ShardIndex, SourceEvent};
use crate::failure::Result;
use crate::oplog::{Entry, EntryRole, Operation, unreadable_entry};
use crate::raw::Document;
use crate::source::lost::OplogError;

pub struct Transaction {
    shard: ShardIndex,
    commit: Bytes,
    earlier: TransactionEntries,
    reordering: Reordering,
    /// The entry that is being decoded. After all the earlier ones, that is the commit.
    current: Option<Bytes>,
    is_at_commit: bool,
    /// Of the current entry's first operation, among those that this shard logged.
    first_ordinal: u32,
    /// Of the current entry's first event id. It also counts the operations that were hoisted from other shards.
    first_index: u32,
}

impl Transaction {
    /// `commit` must be an entry with the role [`EntryRole::Last`].
    pub async fn begin(
        shard: ShardIndex,
        commit: Bytes,
        prepared: Option<&mut PreparedTransactions>,
        lookup: &impl EntryLookup,
    ) -> Result<Self, OplogError> {
        let Ok(Entry {
            role: EntryRole::Last { previous, earlier_operations },
            commit: Commit { transaction, .. },
            ..
        }) = parse_entry(&commit)
        else {
            unreachable!("only such an entry ends a batch for its transaction")
        };
        let (reordering, kept) = match prepared.zip(transaction) {
            Some((prepared, id)) => (prepared.reordering(shard, id, lookup).await?, prepared.kept(shard, id)),
            None => (Reordering::default(), None),
        };
        Ok(Self {
            shard,
            earlier: TransactionEntries::find(shard, previous, earlier_operations, kept, lookup).await?,
            commit,
            reordering,
            current: None,
            is_at_commit: false,
            first_ordinal: 0,
            first_index: 0,
        })
    }

    pub fn is_finished(&self) -> bool {
        self.is_at_commit && self.current.is_none()
    }

    /// What [`gather`](Self::gather) decodes next: the commit, the current entry, and the hoisted operations.
    pub async fn buffers(&mut self, lookup: &impl EntryLookup) -> Result<Arc<[Bytes]>, OplogError> {
        let current = match &self.current {
            Some(current) => current.clone(),
            None => {
                let earlier = self.earlier.next(lookup).await?;
                self.is_at_commit = earlier.is_none();
                self.current.insert(earlier.map_or_else(|| self.commit.clone(), |(_, entry)| entry)).clone()
            }
        };
        Ok([self.commit.clone(), current]
            .into_iter()
            .chain(self.reordering.operations.iter().cloned())
            .collect())
    }

    /// Decodes the current entry, or as much of it as fits the batch.
    pub fn gather<'a>(
        &mut self,
        buffers: &'a [Bytes],
        gatherer: &mut Gatherer,
        events: &mut Vec<SourceEvent<'a>>,
    ) -> Result<()> {
        let [commit, current, hoisted_operations @ ..] = buffers else {
            unreachable!("`buffers` gives both")
        };
        let (shard, last) = (self.shard, parse_entry(commit).expect("`begin` has parsed it"));
        let (commit, number) = (last.commit, gatherer.positions()[shard].shard_id);
        let unreadable = |error| unreadable_entry(commit.ts, Some(number), &error);
        let entry = if self.is_at_commit { last } else { parse_part(current).map_err(unreadable)? };

        let (mut ordinal, mut index) = (self.first_ordinal, self.first_index);
        let mut operations = entry.operations_committed_by(&last).map_err(unreadable)?;
        while let Some(own) = operations.next().map_err(unreadable)? {
            let hoisted = self.reordering.hoisted.get(&ordinal).into_iter().flatten().map(|hoisted| {
                let operation = Operation::read(Document::new(&hoisted_operations[hoisted.place])?)?;
                Ok((operation, hoisted.logged))
            });
            let logged = (shard, OperationId { entry: entry.commit.ts, index: ordinal - self.first_ordinal });
            let own = (!self.reordering.already_published.contains(&ordinal)).then_some(Ok((own, logged)));
            for next in hoisted.chain(own) {
                let (operation, logged) = next.map_err(unreadable)?;
                let placed = PlacedOperation { shard, commit, index, operation: &operation, logged };
                if gatherer.gather(placed, events)?.is_break() {
                    return Ok(());
                }
                index += 1;
            }
            ordinal += 1;
        }
        (self.current, self.first_ordinal, self.first_index) = (None, ordinal, index);
        Ok(())
    }
}
