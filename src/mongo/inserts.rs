//! Searches the oplogs for inserts, for `optail verify`.

use bson::{RawDocumentBuf, doc};
use futures_util::TryStreamExt;
use mongodb::Client;

use super::Topology;
use super::oplog_reads::SCAN_LIMIT;
use crate::event::{DocumentKey, Timestamp};
use crate::failure::Result;
use crate::raw::{Document, Value};

const INSERTS_PER_BATCH: u32 = 10_000;

/// Visits the collection, key and time of each insert into `collections` from `since` on, as far as the oplogs reach
/// back. For an insert in a transaction, the time may be earlier than the commit.
pub async fn logged_inserts(
    topology: &Topology,
    collections: &[&str],
    since: Timestamp,
    mut visit: impl FnMut(&[u8], DocumentKey<'_>, Timestamp) -> Result<()>,
) -> Result<()> {
    let insert = doc! { "op": "i", "ns": { "$in": collections }, "fromMigrate": { "$ne": true } };
    let aggregate = doc! {
        "aggregate": "oplog.rs",
        "pipeline": [
            { "$match": {
                "ts": { "$gte": since },
                "fromMigrate": { "$ne": true },
                "$or": [&insert, { "op": "c", "o.applyOps": { "$elemMatch": &insert } }],
            } },
            { "$project": { "ts": 1, "it": { "$cond": [{ "$eq": ["$op", "i"] }, ["$$ROOT"], "$o.applyOps"] } } },
            { "$unwind": "$it" },
            { "$project": {
                "ts": 1, "op": "$it.op", "ns": "$it.ns", "fromMigrate": "$it.fromMigrate",
                "id": "$it.o._id", "key": "$it.o2",
            } },
            { "$match": &insert },
        ],
        "cursor": {},
        // Zero disables the limit, including the cluster's default. Each batch has its own deadline.
        "maxTimeMS": 0,
        "readConcern": { "level": "majority" },
    };
    for shard in &topology.shards {
        let explain = |failure| shard.explain(failure);
        let (member, aggregate) =
            (shard.replica_set.primary_preferred().await.map_err(explain)?, aggregate.clone());
        let open = async |client: Client| {
            let local = client.database("local");
            let cursor = local.run_cursor_command(aggregate).batch_size(INSERTS_PER_BATCH).await?;
            Ok(cursor.with_type::<RawDocumentBuf>())
        };
        let mut cursor = member.call(SCAN_LIMIT, open).await.map_err(explain)?;
        loop {
            let take = async move |_| {
                let mut batch = Vec::new();
                while batch.len() < INSERTS_PER_BATCH as usize
                    && let Some(insert) = cursor.try_next().await?
                {
                    batch.push(insert);
                }
                Ok((cursor, batch))
            };
            let batch;
            (cursor, batch) = member.call(SCAN_LIMIT, take).await.map_err(explain)?;
            if batch.is_empty() {
                break;
            }
            for (namespace, key, time) in batch.iter().filter_map(parts) {
                visit(namespace, key, time)?;
            }
        }
    }
    Ok(())
}

/// `None` for a document without an `_id`, which `applyOps` can log.
fn parts(insert: &RawDocumentBuf) -> Option<(&[u8], DocumentKey<'_>, Timestamp)> {
    let insert = Document::new(insert.as_bytes()).ok()?;
    let key = match insert.at(b"key").and_then(Value::as_document) {
        Some(fields) => DocumentKey::Fields(fields),
        None => DocumentKey::Id(insert.at(b"id")?),
    };
    Some((insert.at(b"ns")?.as_text()?, key, Timestamp::from_bits(insert.at(b"ts")?.as_timestamp()?)))
}
