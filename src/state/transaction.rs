//! With `--transactions`, the transactions that have had their beginning published, and not their end.
//!
//! The events of one commit follow each other, so a transaction ends when the stream passes its commit. Several are open
//! only through `mongos`, which mixes the commits that different shards have at one time.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::position::ResumePoint;
use crate::event::{Event, EventId, NO_SHARD, ShardId, Timestamp, TransactionPlace};
use crate::format::debezium::transaction_id;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TransactionCounts(Vec<TransactionCount>);

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TransactionCount {
    pub id: Arc<str>,
    /// Of the session and the number, so that an event's transaction is found without writing its id.
    hash: u64,
    ts: Timestamp,
    shard: ShardId,
    first_index: u32,
    pub wall_millis: i64,
    total: u64,
    /// The events so far, by collection.
    pub events: BTreeMap<String, u64>,
}

impl TransactionCount {
    pub fn first_event(&self) -> EventId {
        EventId::of_change(self.ts, self.shard, self.first_index)
    }
}

impl TransactionCounts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn oldest(&self) -> Option<EventId> {
        self.0.first().map(TransactionCount::first_event)
    }

    /// Removes the transactions whose commits lie before this event's.
    pub fn end_before(&mut self, event: EventId) -> Vec<TransactionCount> {
        self.0.extract_if(.., |it| (it.ts, it.shard) < (event.ts, event.shard)).collect()
    }

    /// Removes the transactions whose commits lie wholly before this point.
    pub fn end_at(&mut self, point: &ResumePoint) -> Vec<TransactionCount> {
        let is_passed =
            |count: &mut TransactionCount| match point.shards.iter().find(|it| it.shard_id == count.shard) {
                Some(shard) => shard.position.has_passed(count.ts),
                None => point.reached() >= count.ts,
            };
        self.0.extract_if(.., is_passed).collect()
    }

    /// `None` if the event is of no transaction. `collection` is its collection's full name.
    pub fn count(
        &mut self,
        Event { id, commit, .. }: &Event<'_>,
        collection: &str,
    ) -> Option<TransactionPlace> {
        let transaction = commit.transaction?;
        let hash = xxh3_64_with_seed(transaction.session.bytes(), transaction.number.cast_unsigned());
        let count = match self.0.iter().position(|it| (it.hash, it.ts, it.shard) == (hash, id.ts, id.shard)) {
            Some(place) => &mut self.0[place],
            None => self.0.push_mut(TransactionCount {
                // Each shard's part has ends and counts of its own, and so needs an id of its own.
                id: match id.shard {
                    NO_SHARD => transaction_id(transaction).into(),
                    _ => format!("{}@{}", transaction_id(transaction), id.commit_text()).into(),
                },
                hash,
                ts: id.ts,
                shard: id.shard,
                first_index: id.index,
                wall_millis: commit.millis(),
                total: 0,
                events: BTreeMap::new(),
            }),
        };
        let of_collection = count.events.entry(collection.to_owned()).or_default();
        (count.total, *of_collection) = (count.total + 1, *of_collection + 1);
        Some(TransactionPlace {
            id: Arc::clone(&count.id),
            total_order: count.total,
            collection_order: *of_collection,
        })
    }

    /// Those of a pool's tasks, for the stream that merges them.
    pub(super) fn merged<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        Self(parts.flat_map(|part| part.0.iter().cloned()).collect())
    }
}
