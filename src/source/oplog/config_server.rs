//! What a stream must act on in the config server's oplog.

use crate::code::Code;
use crate::event::{Filter, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::mongo::{Member, Topology};
use crate::oplog::{DecodeError, Migration, PLACEMENT_NAMESPACES, SHARDS_NAMESPACE, ShardChange};
use crate::source::reader::parse_entry;
use crate::state::CONFIG_SHARD;

pub enum ConfigChange {
    Shard(ShardChange),
    /// Only a pool's task needs these. A stream that merges all shards by time is in order without them.
    Migrations(Vec<Migration>),
}

impl ConfigChange {
    pub fn namespaces(topology: &Topology<impl Member>) -> Vec<&'static str> {
        let placement = topology.task_shard.iter().flat_map(|_| PLACEMENT_NAMESPACES);
        topology.is_cluster().then_some(SHARDS_NAMESPACE).into_iter().chain(placement).collect()
    }

    pub fn in_entry(
        ts: Timestamp,
        raw: &[u8],
        topology: &Topology<impl Member>,
        filter: &Filter,
    ) -> Result<Vec<Self>> {
        let read = || {
            let entry = match parse_entry(raw) {
                // The entry reader will stop at this entry, after it has published all entries before it.
                Err(_) if topology.task_shard.is_none() => return Ok(Vec::new()),
                parsed => parsed?,
            };
            let mut changes = Vec::new();
            if let Some(task) = &topology.task_shard {
                let mut migrations = entry.migrations(filter)?;
                migrations.retain(|migration| migration.concerns(task));
                changes.extend((!migrations.is_empty()).then_some(Self::Migrations(migrations)));
            }
            changes.extend(entry.shard_change()?.filter(|change| matters(change, topology)).map(Self::Shard));
            Ok(changes)
        };
        read().map_err(|error: DecodeError| {
            Failure::new(
                Code::OplogEntryInvalid,
                Severity::UnknownEntry,
                format!("the config server's oplog entry at {ts} is not understood: {error}"),
                "use a newer optail; nothing is lost",
            )
        })
    }
}

/// Whether the change affects this stream. A new stream already reads the shards that were added after its start
/// position. In a pool, the root task acts on every change, and another task only on the removal of its own shard.
fn matters(change: &ShardChange, topology: &Topology<impl Member>) -> bool {
    let task = topology.task_shard.as_deref();
    match change {
        ShardChange::Added { name, .. } => {
            !topology.has_shard(name) && task.is_none_or(|it| it == CONFIG_SHARD)
        }
        ShardChange::Removed { name } => {
            name != CONFIG_SHARD && (topology.has_shard(name) || task == Some(CONFIG_SHARD))
        }
    }
}
