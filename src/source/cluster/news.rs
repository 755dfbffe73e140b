//! What a stream must act on in the config server's oplog.

use crate::checkpoint::CONFIG_SHARD;
use crate::code::Code;
use crate::event::{Filter, Timestamp};
use crate::failure::{Failure, Result};
use crate::oplog::{DecodeError, Entry, Handover, PLACEMENT_NAMESPACES, SHARDS_NAMESPACE, ShardChange};
use crate::raw::Document;
use crate::source::Topology;

pub enum News {
    Shard(ShardChange),
    /// Only for a unit of a pool. A stream that merges all shards is in order without them.
    Handovers(Vec<Handover>),
}

impl News {
    pub fn namespaces(topology: &Topology) -> Vec<&'static str> {
        let placement = topology.unit.iter().flat_map(|_| PLACEMENT_NAMESPACES);
        topology.is_cluster().then_some(SHARDS_NAMESPACE).into_iter().chain(placement).collect()
    }

    pub fn in_entry(
        ts: Timestamp,
        raw: Result<Document<'_>, DecodeError>,
        topology: &Topology,
        filter: &Filter,
    ) -> Result<Vec<Self>> {
        let read = || {
            let entry = match raw.and_then(Entry::parse) {
                // The reader stops at it, once all before it is published.
                Err(_) if topology.unit.is_none() => return Ok(Vec::new()),
                parsed => parsed?,
            };
            let mut news = Vec::new();
            if let Some(unit) = &topology.unit {
                let mut handovers = entry.handovers(filter)?;
                handovers.retain(|handover| handover.concerns(unit));
                news.extend((!handovers.is_empty()).then_some(Self::Handovers(handovers)));
            }
            news.extend(entry.shard_change()?.filter(|change| matters(change, topology)).map(Self::Shard));
            Ok(news)
        };
        read().map_err(|error: DecodeError| {
            Failure::fatal(
                Code::OplogEntryInvalid,
                format!("the config server's oplog entry at {ts} is not understood: {error}"),
                "use a newer optail; nothing is lost",
            )
        })
    }
}

/// A new stream follows from its start even the shards that were added later. The root of a pool minds them all.
fn matters(change: &ShardChange, topology: &Topology) -> bool {
    let unit = topology.unit.as_deref();
    match change {
        ShardChange::Added { name, .. } => {
            !topology.has_shard(name) && unit.is_none_or(|it| it == CONFIG_SHARD)
        }
        ShardChange::Removed { name } => {
            name != CONFIG_SHARD && (topology.has_shard(name) || unit == Some(CONFIG_SHARD))
        }
    }
}
