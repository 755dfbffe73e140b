//! The earlier entries of a transaction on one shard, read back one at a time.

use std::rc::Rc;

use crate::event::Timestamp;
use crate::failure::Result;
use crate::oplog::{DecodeError, Entry, Operation, Role};
use crate::pipeline::stop::unreadable_entry;
use crate::raw::Document;
use crate::source::{Chain, Origin, TailError};

/// A chain, and one of its entries that need not be fetched.
pub struct Shelf<'c, C> {
    pub chain: &'c C,
    pub kept: Option<(Timestamp, Rc<[u8]>)>,
}

impl<C> Shelf<'_, C> {
    fn kept_at(&self, ts: Timestamp) -> Option<&[u8]> {
        self.kept.as_ref().filter(|(kept, _)| *kept == ts).map(|(_, entry)| &**entry)
    }
}

impl<C: Chain> Chain for Shelf<'_, C> {
    async fn previous(&self, ts: Timestamp) -> Result<Option<Timestamp>, TailError> {
        match self.kept_at(ts).and_then(|entry| Entry::previous_of(Document::new(entry).ok()?).ok()) {
            Some(previous) => Ok(previous),
            None => self.chain.previous(ts).await,
        }
    }

    async fn entry(&self, ts: Timestamp) -> Result<Vec<u8>, TailError> {
        match self.kept_at(ts) {
            Some(entry) => Ok(entry.to_vec()),
            None => self.chain.entry(ts).await,
        }
    }
}

pub struct Links<'c, C> {
    chain: &'c C,
    /// The next to read is last.
    times: Vec<Timestamp>,
}

impl<'c, C: Chain> Links<'c, C> {
    pub async fn up_to(last: Timestamp, chain: &'c C) -> Result<Self, TailError> {
        let (mut times, mut next) = (Vec::new(), Some(last));
        while let Some(ts) = next {
            times.push(ts);
            next = chain.previous(ts).await?;
        }
        Ok(Self { chain, times })
    }

    /// Only as far back as it takes to have this many operations.
    pub async fn holding(mut operations: usize, last: Timestamp, chain: &'c C) -> Result<Self, TailError> {
        let (mut times, mut next) = (Vec::new(), Some(last));
        while let Some(ts) = next.filter(|_| operations > 0) {
            times.push(ts);
            let (raw, unreadable) = (chain.entry(ts).await?, |error| unreadable_entry(ts, None, &error));
            operations = operations.saturating_sub(parse_part(&raw).map_err(unreadable)?.operation_count());
            next = chain.previous(ts).await?;
        }
        Ok(Self { chain, times })
    }

    pub async fn next(&mut self) -> Result<Option<(Timestamp, Vec<u8>)>, TailError> {
        let Some(ts) = self.times.pop() else { return Ok(None) };
        Ok(Some((ts, self.chain.entry(ts).await?)))
    }

    /// Each with its ordinal in the transaction, and its origin.
    pub async fn for_each_operation(
        mut self,
        mut visit: impl FnMut(u32, Origin, Operation<'_>),
    ) -> Result<(), TailError> {
        let mut ordinal = 0;
        while let Some((entry, raw)) = self.next().await? {
            let unreadable = |error| unreadable_entry(entry, None, &error);
            let (mut operations, first) = (parse_part(&raw).map_err(unreadable)?.operations(), ordinal);
            while let Some(operation) = operations.next().map_err(unreadable)? {
                visit(ordinal, Origin { entry, index: ordinal - first }, operation);
                ordinal += 1;
            }
        }
        Ok(())
    }
}

pub fn parse_part(raw: &[u8]) -> Result<Entry<'_>, DecodeError> {
    Some(Entry::parse(Document::new(raw)?)?)
        .filter(|part| part.role == Role::Part)
        .ok_or(DecodeError::Field("prevOpTime"))
}
