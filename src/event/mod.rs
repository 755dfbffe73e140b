//! The vocabulary: change events that borrow raw BSON, and the places in the stream where they stand.

mod id;
mod namespace;
mod position;
mod timestamp;
mod update;

pub use id::EventId;
pub use namespace::Namespace;
pub use position::Position;
pub use timestamp::Timestamp;
pub use update::{Segment, UpdateDescription};

use crate::raw::{Document, DocumentBuf, Value};

#[derive(Debug)]
pub struct Event<'a> {
    pub id: EventId,
    pub commit: Commit<'a>,
    pub namespace: Namespace<'a>,
    pub change: Change<'a>,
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
    pub transaction: Option<Transaction<'a>>,
}

#[derive(Debug, Clone, Copy)]
pub struct Transaction<'a> {
    pub session: Document<'a>,
    pub number: i64,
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
    /// `logged` is the update as the oplog has it.
    Update {
        key: DocumentKey<'a>,
        description: UpdateDescription<'a>,
        logged: Document<'a>,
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
    SnapshotBegin,
    SnapshotEnd,
}

impl<'a> Change<'a> {
    /// Those that a rule can choose from.
    pub const OPERATIONS: [&'static str; 11] = [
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
}
