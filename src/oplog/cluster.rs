//! What entries say of a sharded cluster: its shards, its transactions, and how its collections are sharded.

use super::decode::Decoded;
use super::{DecodeError, Decoder, Entry, EntryRole, Operation, owned_text};
use crate::event::{Change, Namespace};
use crate::order::Effect;
use crate::raw::{Document, DocumentBuf, Value};

pub const SHARDS_NAMESPACE: &str = "config.shards";

/// From the config server's oplog.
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
    /// What it does to a document, and that document's `_id`.
    pub fn effect(&self) -> Option<(Effect, Value<'a>)> {
        let (effect, holder) = match self.op {
            // It is never published, in its own place or another.
            _ if self.from_migrate || self.is_timeseries || self.unknown_field.is_some() => return None,
            b"i" => (Effect::Insert, self.o),
            b"u" => (Effect::Change, self.o2),
            b"d" => (Effect::Delete, self.o),
            _ => return None,
        };
        Some((effect, holder?.get("_id").ok()??))
    }
}

impl Decoder {
    /// Whether the entry may give an event, or stop the stream, so that it is worth not holding back.
    pub fn is_urgent(&self, raw: Document<'_>) -> bool {
        let urgent = || {
            let entry = Entry::parse(raw)?;
            let mut operations = entry.operations();
            while entry.role == EntryRole::Whole
                && let Some(operation) = operations.next()?
            {
                if operation.client_target().is_some() || self.decode(&operation)?.is_some() {
                    return Ok(true);
                }
            }
            Ok::<_, DecodeError>(
                matches!(entry.role, EntryRole::Last { .. }) || entry.phase() == Some(Phase::Aborted),
            )
        };
        urgent().unwrap_or(true)
    }
}

/// A change to how a collection is sharded is logged as a noop that describes it.
pub fn decode_noop<'a>(decoder: &Decoder, operation: &Operation<'a>) -> Decoded<'a> {
    let Some(note) = operation.o2 else { return Ok(None) };
    for name in Change::SHARDING {
        let namespace = note.get(name)?.and_then(Value::as_text).map(Namespace::parse);
        if let Some(namespace) = namespace.filter(|&namespace| decoder.filter.watches(namespace)) {
            let description = DocumentBuf::without(note, &[name])?;
            return Ok(Some((namespace, Change::Sharding { operation: name, description })));
        }
    }
    Ok(None)
}
