//! Rewrites the operations of a client's own `applyOps` as what they stored, on servers that log only the request.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use tracing::warn;

use super::gather::{Gatherer, PlacedOperation};
use super::lookup::{CatalogLookup, ClientWrite, parse_entry};
use crate::code::Code;
use crate::config::Settings;
use crate::event::{EventId, Namespace, OperationId, ShardIndex, SourceEvent};
use crate::failure::Result;
use crate::oplog::{Operation, not_understood, unreadable_entry};
use crate::raw::{Document, DocumentBuf};
use crate::runtime::LogThrottle;

/// Bound one batch of rewritten operations. Each can hold a whole document that the entry does not have.
const MAX_OPERATIONS: usize = 1024;
const MAX_BYTES: usize = 4 << 20;

pub struct ClientOperations {
    settings: Arc<Settings>,
    /// The full names of collections by their UUID, as of where the stream stands.
    names: HashMap<Vec<u8>, String>,
    throttle: LogThrottle,
}

/// Consecutive operations of one entry.
pub struct Rewritten {
    shard: ShardIndex,
    first: EventId,
    /// An operation that gives no event is empty.
    operations: Vec<Bytes>,
}

impl ClientOperations {
    pub fn new(settings: Arc<Settings>) -> Self {
        Self { settings, names: HashMap::new(), throttle: LogThrottle::default() }
    }

    /// After any command, since it may have been a rename.
    pub fn forget_names(&mut self) {
        self.names.clear();
    }

    /// Takes the client's operations from `first` on. It fails only for the first of them: a later failure ends the
    /// run, and is met again once the operations before it have been published.
    pub async fn rewrite(
        &mut self,
        shard: ShardIndex,
        entry: &[u8],
        first: EventId,
        server: &dyn CatalogLookup,
    ) -> Result<Rewritten> {
        let unreadable = |error| unreadable_entry(first.ts, Some(first.shard), &error);
        let mut operations = parse_entry(entry).map_err(unreadable)?.operations();
        for _ in 0..first.index {
            operations.next().map_err(unreadable)?;
        }
        let (mut rewritten, mut bytes) = (Vec::new(), 0);
        while rewritten.len() < MAX_OPERATIONS
            && bytes < MAX_BYTES
            && let Ok(Some(operation)) = operations.next()
            && let Some(uuid) = operation.client_target()
        {
            let id = EventId::of_change(first.ts, first.shard, first.index + rewritten.len() as u32);
            let write = ClientWrite { shard, uuid, namespace: operation.namespace(), time: id.ts };
            match self.as_applied(id, &operation, write, server).await {
                Ok(applied) => {
                    bytes += rewritten.push_mut(applied.map(Bytes::from).unwrap_or_default()).len()
                }
                Err(failure) if rewritten.is_empty() => return Err(failure),
                Err(_) => break,
            }
        }
        Ok(Rewritten { shard, first, operations: rewritten })
    }

    /// `None` if it gives no event.
    async fn as_applied(
        &mut self,
        id: EventId,
        operation: &Operation<'_>,
        write: ClientWrite<'_>,
        server: &dyn CatalogLookup,
    ) -> Result<Option<DocumentBuf>> {
        if !self.names.contains_key(write.uuid.bytes()) {
            self.names.insert(write.uuid.bytes().to_vec(), server.collection_name(write).await?);
        }
        let name = &self.names[write.uuid.bytes()];
        let namespace = Namespace::parse(name.as_bytes());
        let unreadable = |error| not_understood(id, namespace, &error);
        if !self.settings.decoder.filter.watches(namespace) {
            return Ok(None);
        }
        let Some(key) = operation.id_of_unlogged_result().map_err(unreadable)? else {
            return operation.as_applied(name, None).map(Some).map_err(unreadable);
        };
        let Some(result) = server.document(ClientWrite { namespace, ..write }, key).await? else {
            if self.throttle.is_due() {
                warn!(
                    code = %Code::UpdateSuperseded,
                    ns = name,
                    "an update by applyOps at {} has no event: its document in {namespace} has since been removed, \
                     and the event of that follows",
                    id.ts
                );
            }
            return Ok(None);
        };
        let plan = self.settings.rules.plan(namespace);
        let applied = if plan.keeps("update") && !plan.keeps("replace") {
            operation.as_update_or_insert(name, result.view(), plan.keeps("insert"))
        } else {
            operation.as_applied(name, Some(result.view()))
        };
        applied.map(Some).map_err(unreadable)
    }
}

impl Rewritten {
    /// What [`gather`](Self::gather) decodes: the entry, and then the operations.
    pub fn buffers(&self, entry: Bytes) -> Arc<[Bytes]> {
        [entry].into_iter().chain(self.operations.iter().cloned()).collect()
    }

    pub fn gather<'a>(
        &self,
        buffers: &'a [Bytes],
        gatherer: &mut Gatherer,
        events: &mut Vec<SourceEvent<'a>>,
    ) -> Result<()> {
        let (shard, ts) = (self.shard, self.first.ts);
        let unreadable = |error| unreadable_entry(ts, Some(self.first.shard), &error);
        let commit = parse_entry(&buffers[0]).map_err(unreadable)?.commit;
        for (raw, index) in buffers[1..].iter().zip(self.first.index..) {
            if raw.is_empty() {
                gatherer.pass_operation(shard, gatherer.id(shard, ts, index));
                continue;
            }
            let operation =
                Document::new(raw).map_err(Into::into).and_then(Operation::read).map_err(unreadable)?;
            let logged = (shard, OperationId { entry: ts, index });
            if gatherer
                .gather(PlacedOperation { shard, commit, index, operation: &operation, logged }, events)?
                .is_break()
            {
                break;
            }
        }
        Ok(())
    }
}
