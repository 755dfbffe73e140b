//! Publishes what a client's own `applyOps` stored, on servers that log only what it asked for.

use std::collections::HashMap;

use tracing::warn;

use super::{Reader, Waiting};
use crate::code::Code;
use crate::event::{Commit, EventId, Namespace};
use crate::failure::Result;
use crate::oplog::Operation;
use crate::pipeline::stop::not_understood;
use crate::raw::{DocumentBuf, Value};
use crate::retry::LogThrottle;
use crate::source::{Archive, Origin};

#[derive(Default)]
pub struct ClientOps {
    /// By UUID, as of where the stream stands.
    names: HashMap<Vec<u8>, String>,
    reminder: LogThrottle,
}

impl ClientOps {
    /// After any command, since it may be a rename.
    pub fn forget_names(&mut self) {
        self.names.clear();
    }
}

impl Reader<'_> {
    /// No event may be waiting.
    pub(super) async fn read_client_operation(
        &mut self,
        id: EventId,
        commit: Commit<'_>,
        (operation, uuid): (&Operation<'_>, Value<'_>),
        origin @ (shard, _): (usize, Origin),
        archive: &Archive<'_>,
    ) -> Result<()> {
        if !self.is_pending(shard, id) {
            return Ok(());
        }
        *self.position(shard) = id.before().position;
        if let Some(applied) = self.as_applied(shard, id, operation, uuid, archive).await? {
            let applied = Operation::read(applied.view())
                .map_err(|error| not_understood(id, operation.namespace(), &error))?;
            let mut waiting = Waiting::default();
            self.read_operation(shard, id, commit, &applied, origin, &mut waiting, Some(archive)).await?;
            self.release(&mut waiting, Some(archive)).await?;
        }
        *self.position(shard) = id.after().position;
        Ok(())
    }

    /// `None` if it gives no event.
    async fn as_applied(
        &mut self,
        shard: usize,
        id: EventId,
        operation: &Operation<'_>,
        uuid: Value<'_>,
        archive: &Archive<'_>,
    ) -> Result<Option<DocumentBuf>> {
        let (filter, ClientOps { names, reminder }) = (&self.settings.decoder.filter, &mut self.client_ops);
        if !names.contains_key(uuid.bytes()) {
            let name = archive.name_at(shard, uuid, operation.namespace(), filter, id.ts).await?;
            names.insert(uuid.bytes().to_vec(), name);
        }
        let name = &names[uuid.bytes()];
        let namespace = Namespace::parse(name.as_bytes());
        let unreadable = |error| not_understood(id, namespace, &error);
        if !filter.watches(namespace) {
            return Ok(None);
        }
        let mut result = None;
        if let Some(key) = operation.id_of_unlogged_result().map_err(unreadable)? {
            result = archive.document_at(shard, uuid, namespace, key, id.ts).await?;
            if result.is_none() {
                if reminder.is_due() {
                    warn!(
                        code = %Code::UpdateSuperseded,
                        ns = namespace.full_name(),
                        "an update by applyOps at {} has no event: its document in {namespace} has since been \
                         removed, and the event of that follows",
                        id.ts
                    );
                }
                return Ok(None);
            }
        }
        let plan = &self.outlet.route_of(namespace).plan;
        let applied = match result.as_ref().map(DocumentBuf::view) {
            Some(result) if plan.keeps("update") && !plan.keeps("replace") => {
                operation.as_update_or_insert(name, result, plan.keeps("insert"))
            }
            result => operation.as_applied(name, result),
        };
        applied.map(Some).map_err(unreadable)
    }
}
