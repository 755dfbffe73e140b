//! A change event, which borrows its documents from the reply or the snapshot page that it came from.

use std::sync::Arc;

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::id::EventId;
use super::namespace::Namespace;
use super::timestamp::Timestamp;
use super::update::{UpdateDescription, UpdateForm};
use crate::raw::{Document, DocumentBuf, Value};

#[derive(Debug)]
pub struct Event<'a> {
    pub id: EventId,
    pub commit: Commit<'a>,
    pub namespace: Namespace<'a>,
    pub change: Change<'a>,
}

impl<'a> Event<'a> {
    /// An event that no oplog entry stands behind: one of a snapshot or a sweep.
    #[inline]
    pub fn as_of_its_id(id: EventId, namespace: Namespace<'a>, change: Change<'a>) -> Self {
        let wall_millis = Some(i64::from(id.ts.seconds) * 1000);
        Self { id, commit: Commit { ts: id.ts, wall_millis, transaction: None }, namespace, change }
    }
}

/// The versions of a document that its oplog entry does not hold.
#[derive(Debug, Clone, Copy, Default)]
pub struct Images<'a> {
    pub before: Option<Document<'a>>,
    /// Only for an update.
    pub after: Option<Document<'a>>,
}

/// What all the events of one commit share.
#[derive(Debug, Clone, Copy)]
pub struct Commit<'a> {
    pub ts: Timestamp,
    pub wall_millis: Option<i64>,
    pub transaction: Option<TransactionId<'a>>,
}

impl Commit<'_> {
    /// In milliseconds since 1970. Only a very old oplog has no wall time.
    #[inline]
    pub fn millis(&self) -> i64 {
        self.wall_millis.unwrap_or(i64::from(self.ts.seconds) * 1000)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct TransactionId<'a> {
    pub session: Document<'a>,
    pub number: i64,
}

/// An event's place among those that are published of its transaction. The first has the order 1.
#[derive(Debug, Clone)]
pub struct TransactionPlace {
    pub id: Arc<str>,
    pub total_order: u64,
    pub collection_order: u64,
}

#[derive(Debug)]
pub enum Change<'a> {
    Insert {
        key: DocumentKey<'a>,
        document: Document<'a>,
    },
    Replace {
        key: DocumentKey<'a>,
        document: Document<'a>,
    },
    /// `form` is what the description was made from.
    Update {
        key: DocumentKey<'a>,
        description: UpdateDescription<'a>,
        form: UpdateForm<'a>,
    },
    Delete {
        key: DocumentKey<'a>,
    },
    Drop,
    Rename {
        to: Namespace<'a>,
        description: Option<DocumentBuf>,
    },
    DropDatabase,
    Create {
        kind: CollectionKind,
        description: DocumentBuf,
    },
    CreateIndexes {
        description: DocumentBuf,
    },
    DropIndexes {
        description: DocumentBuf,
    },
    Modify {
        description: DocumentBuf,
        state_before: Option<DocumentBuf>,
    },
    /// `operation` is one of [`SHARDING`](Self::SHARDING).
    Sharding {
        operation: &'static str,
        description: DocumentBuf,
    },
    SnapshotBegin,
    SnapshotEnd,
}

impl<'a> Change<'a> {
    pub const SHARDING: [&'static str; 3] =
        ["shardCollection", "refineCollectionShardKey", "reshardCollection"];

    /// Those that a rule can choose from.
    pub const OPERATIONS: [&'static str; 14] = [
        "insert",
        "replace",
        "update",
        "delete",
        "drop",
        "rename",
        "dropDatabase",
        "create",
        "createIndexes",
        "dropIndexes",
        "modify",
        Self::SHARDING[0],
        Self::SHARDING[1],
        Self::SHARDING[2],
    ];

    /// The new document, where the oplog has it.
    pub fn document(&self) -> Option<Document<'a>> {
        match self {
            Self::Insert { document, .. } | Self::Replace { document, .. } => Some(*document),
            _ => None,
        }
    }

    /// The `operationType` that a change stream gives.
    pub fn operation(&self) -> &'static str {
        match self {
            Self::Insert { .. } => "insert",
            Self::Replace { .. } => "replace",
            Self::Update { .. } => "update",
            Self::Delete { .. } => "delete",
            Self::Drop => "drop",
            Self::Rename { .. } => "rename",
            Self::DropDatabase => "dropDatabase",
            Self::Create { .. } => "create",
            Self::CreateIndexes { .. } => "createIndexes",
            Self::DropIndexes { .. } => "dropIndexes",
            Self::Modify { .. } => "modify",
            Self::Sharding { operation, .. } => operation,
            Self::SnapshotBegin => "snapshotBegin",
            Self::SnapshotEnd => "snapshotEnd",
        }
    }

    /// `None` for a change to a whole collection or database.
    pub fn key(&self) -> Option<DocumentKey<'a>> {
        match self {
            Self::Insert { key, .. }
            | Self::Replace { key, .. }
            | Self::Update { key, .. }
            | Self::Delete { key } => Some(*key),
            _ => None,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CollectionKind {
    Collection,
    View,
    TimeSeries,
}

#[derive(Debug, Clone, Copy)]
pub enum DocumentKey<'a> {
    /// `_id` and any shard key, as the oplog has them.
    Fields(Document<'a>),
    /// Before 6.0 an insert logs no key, so it is taken from the document.
    Id(Value<'a>),
}

impl<'a> DocumentKey<'a> {
    pub fn id(self) -> Option<Value<'a>> {
        match self {
            Self::Fields(fields) => fields.get("_id").ok().flatten(),
            Self::Id(id) => Some(id),
        }
    }

    pub fn is_that_of(self, document: Document<'_>) -> bool {
        match self {
            Self::Fields(fields) => {
                fields.fields().flatten().all(|(path, value)| document.at(path) == Some(value))
            }
            Self::Id(id) => document.at(b"_id") == Some(id),
        }
    }
}

/// Tells documents apart, whichever shard they are on.
pub fn document_hash(Namespace { db, coll }: Namespace<'_>, id: Value<'_>) -> u64 {
    xxh3_64_with_seed(id.bytes(), xxh3_64_with_seed(coll.unwrap_or_default(), xxh3_64(db)) ^ id.kind() as u64)
}
