//! A collection with every version of its documents, and every owner of its chunks.

use std::collections::BTreeMap;

use bson::doc;

use crate::event::Timestamp;

pub const DATABASE: &str = "db";
pub const KEYS: i32 = 40;
pub const KEYS_A_CHUNK: i32 = 10;

pub struct CollectionModel {
    pub uuid: i32,
    /// Each name with the time from which it held. The last is `None` once the collection has been dropped.
    pub names: Vec<(Timestamp, Option<String>)>,
    /// For each chunk, each owner with the time from which it had the chunk. Empty if the collection is not sharded.
    pub chunks: Vec<Vec<(Timestamp, usize)>>,
    /// By `_id`, which no two documents have at one time, even in different collections.
    pub documents: BTreeMap<i32, Vec<(Timestamp, Option<Version>)>>,
    /// Those of the collection that it has replaced, and that no insert has used yet.
    pub ids_to_bring_back: Vec<i32>,
}

#[derive(Debug, Clone, Copy)]
pub struct Version {
    pub id: i32,
    /// The shard key.
    pub key: i32,
    /// No two writes have the same.
    pub serial: i32,
}

impl Version {
    pub fn document(self) -> bson::Document {
        doc! { "_id": self.id, "k": self.key, "n": self.serial }
    }
}

impl CollectionModel {
    pub fn name(&self) -> Option<&str> {
        self.names.last()?.1.as_deref()
    }

    pub fn named_since(&self) -> Timestamp {
        self.names[self.names.len() - 1].0
    }

    pub fn name_at(&self, time: Timestamp) -> Option<String> {
        as_of(&self.names, time)?.1.clone()
    }

    pub fn is_sharded(&self) -> bool {
        !self.chunks.is_empty()
    }

    /// The shard that has this key at `time`, and since when. An unsharded collection stays on the first shard.
    pub fn owner_at(&self, key: i32, time: Timestamp) -> (Timestamp, usize) {
        let owners = self.chunks.get((key / KEYS_A_CHUNK) as usize);
        owners.map_or((Timestamp::ZERO, 0), |owners| *as_of(owners, time).unwrap_or(&owners[0]))
    }

    pub fn owner(&self, key: i32) -> usize {
        self.owner_at(key, LATEST).1
    }

    /// In order of `_id`.
    pub fn documents_at(&self, time: Timestamp) -> impl Iterator<Item = Version> {
        self.documents.values().filter_map(move |versions| as_of(versions, time)?.1)
    }

    pub fn document_key(&self, version: Version) -> bson::Document {
        if self.is_sharded() {
            doc! { "k": version.key, "_id": version.id }
        } else {
            doc! { "_id": version.id }
        }
    }
}

pub const LATEST: Timestamp = Timestamp::from_bits(u64::MAX);

/// The bound below the chunk with this number.
pub fn chunk_bound(chunk: usize) -> bson::Document {
    match chunk as i32 * KEYS_A_CHUNK {
        0 => doc! { "k": bson::Bson::MinKey },
        KEYS => doc! { "k": bson::Bson::MaxKey },
        key => doc! { "k": key },
    }
}

fn as_of<T>(history: &[(Timestamp, T)], time: Timestamp) -> Option<&(Timestamp, T)> {
    history.iter().rfind(|(since, _)| *since <= time)
}
