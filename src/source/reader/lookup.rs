//! What the reader can ask for besides the entries that it is given.

use bytes::Bytes;
use futures_util::future::LocalBoxFuture;

use crate::event::{Namespace, OperationId, ShardIndex, Timestamp};
use crate::failure::Result;
use crate::oplog::{DecodeError, Entry, EntryRole, Operation, unreadable_entry};
use crate::raw::{Document, DocumentBuf, Value};
use crate::source::lost::OplogError;

/// Where the entries that came before a commit can be had again.
///
/// Nothing need be kept from when those entries went by. So a transaction of any size needs the memory of a few entries,
/// and a stream that resumes between a transaction's entries takes the same path as one that never stopped.
pub trait EntryLookup {
    /// The time of the entry before the one at `ts` in its transaction.
    async fn previous(&self, shard: ShardIndex, ts: Timestamp) -> Result<Option<Timestamp>, OplogError>;

    async fn entry(&self, shard: ShardIndex, ts: Timestamp) -> Result<Bytes, OplogError>;
}

/// Finds out from a server what a client's own `applyOps` did.
pub trait CatalogLookup {
    /// The full name that the operation's collection had at its time.
    fn collection_name<'a>(&'a self, write: ClientWrite<'a>) -> LocalBoxFuture<'a, Result<String>>;

    /// The document as the operation left it, or failing that as it is now. `None` if it is gone.
    fn document<'a>(
        &'a self,
        write: ClientWrite<'a>,
        id: Value<'a>,
    ) -> LocalBoxFuture<'a, Result<Option<DocumentBuf>>>;
}

#[derive(Clone, Copy)]
pub struct ClientWrite<'a> {
    pub shard: ShardIndex,
    pub uuid: Value<'a>,
    pub namespace: Namespace<'a>,
    pub time: Timestamp,
}

/// The entries of one shard's part of a transaction, read back one at a time from the first.
pub struct TransactionEntries {
    shard: ShardIndex,
    /// An entry that need not be fetched.
    kept: Option<(Timestamp, Bytes)>,
    /// Of the entries that are left. The next to read is last.
    times: Vec<Timestamp>,
}

impl TransactionEntries {
    /// Follows the links back from the entry at `last`: to the first entry, or only as far as it takes to have this
    /// many `operations`.
    pub async fn find(
        shard: ShardIndex,
        last: Timestamp,
        mut operations: Option<usize>,
        kept: Option<(Timestamp, Bytes)>,
        lookup: &impl EntryLookup,
    ) -> Result<Self, OplogError> {
        let (mut entries, mut next) = (Self { shard, kept, times: Vec::new() }, Some(last));
        while let Some(ts) = next.filter(|_| operations != Some(0)) {
            entries.times.push(ts);
            if let Some(operations) = &mut operations {
                let raw = entries.fetch(ts, lookup).await?;
                let part = parse_part(&raw).map_err(|error| unreadable_entry(ts, None, &error))?;
                *operations = operations.saturating_sub(part.operation_count());
            }
            next = match entries.kept_at(ts).and_then(|raw| Entry::previous_of(Document::new(raw).ok()?).ok())
            {
                Some(previous) => previous,
                None => lookup.previous(shard, ts).await?,
            };
        }
        Ok(entries)
    }

    pub async fn next(
        &mut self,
        lookup: &impl EntryLookup,
    ) -> Result<Option<(Timestamp, Bytes)>, OplogError> {
        let Some(ts) = self.times.pop() else { return Ok(None) };
        Ok(Some((ts, self.fetch(ts, lookup).await?)))
    }

    /// `visit` is given each operation with its ordinal in the transaction, and its place in the oplog.
    pub async fn for_each_operation(
        mut self,
        lookup: &impl EntryLookup,
        mut visit: impl FnMut(u32, OperationId, Operation<'_>),
    ) -> Result<(), OplogError> {
        let mut ordinal = 0;
        while let Some((entry, raw)) = self.next(lookup).await? {
            let unreadable = |error| unreadable_entry(entry, None, &error);
            let (mut operations, first) = (parse_part(&raw).map_err(unreadable)?.operations(), ordinal);
            while let Some(operation) = operations.next().map_err(unreadable)? {
                visit(ordinal, OperationId { entry, index: ordinal - first }, operation);
                ordinal += 1;
            }
        }
        Ok(())
    }

    async fn fetch(&self, ts: Timestamp, lookup: &impl EntryLookup) -> Result<Bytes, OplogError> {
        match self.kept_at(ts) {
            Some(entry) => Ok(entry.clone()),
            None => lookup.entry(self.shard, ts).await,
        }
    }

    fn kept_at(&self, ts: Timestamp) -> Option<&Bytes> {
        self.kept.as_ref().filter(|(kept, _)| *kept == ts).map(|(_, entry)| entry)
    }
}

#[inline]
pub fn parse_entry(raw: &[u8]) -> Result<Entry<'_>, DecodeError> {
    Entry::parse(Document::new(raw)?)
}

pub fn parse_part(raw: &[u8]) -> Result<Entry<'_>, DecodeError> {
    Some(parse_entry(raw)?)
        .filter(|part| part.role == EntryRole::Part)
        .ok_or(DecodeError::Field("prevOpTime"))
}
