//! What entries say of a sharded cluster: its shards, its transactions, and how its collections are sharded.

use super::entry::owned_text;
use super::{DecodeError, Entry, EntryRole, Operation};
use crate::order::Effect;
use crate::raw::{Document, Value};

pub const SHARDS_NAMESPACE: &str = "config.shards";

/// The addition or removal of a shard, as the config server's oplog records it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ShardChange {
    Added { name: String, hosts: String },
    Removed { name: String },
}

/// A step of the two-phase commit, on one shard.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Prepared,
    Committed,
    Aborted,
}

impl Entry<'_> {
    pub fn shard_change(&self) -> Result<Option<ShardChange>, DecodeError> {
        let mut operations = self.operations();
        while let Some(operation) = operations.next()? {
            let text = |name| {
                let value = operation.o.unwrap_or(Document::EMPTY).get(name)?;
                value.and_then(owned_text).ok_or(DecodeError::Field(name))
            };
            match operation.op {
                _ if operation.ns != SHARDS_NAMESPACE.as_bytes() => {}
                b"i" => return Ok(Some(ShardChange::Added { name: text("_id")?, hosts: text("host")? })),
                b"d" => return Ok(Some(ShardChange::Removed { name: text("_id")? })),
                _ => {}
            }
        }
        Ok(None)
    }

    pub fn phase(&self) -> Option<Phase> {
        match self.operation.command().ok()??.0 {
            b"commitTransaction" => Some(Phase::Committed),
            b"abortTransaction" => Some(Phase::Aborted),
            _ if self.role == EntryRole::Part => {
                self.operation.o?.get("prepare").ok()?.map(|_| Phase::Prepared)
            }
            _ => None,
        }
    }
}

impl<'a> Operation<'a> {
    /// What the operation does to a document, and that document's `_id`.
    pub fn effect(&self) -> Option<(Effect, Value<'a>)> {
        let (effect, holder) = match self.op {
            // Such an operation gives no event, so it takes no part in the ordering.
            _ if self.from_migrate || self.is_timeseries || self.unknown_field.is_some() => return None,
            b"i" => (Effect::Insert, self.o),
            b"u" => (Effect::Change, self.o2),
            b"d" => (Effect::Delete, self.o),
            _ => return None,
        };
        Some((effect, holder?.get("_id").ok()??))
    }
}
