use std::collections::BTreeMap;

use bson::{Bson, DateTime, Document, Timestamp};
use serde::Deserialize;
use serde::de::{Deserializer, Error};

/// One event in the `change-event` format, relaxed or canonical.
///
/// Later releases may add variants and fields. An `operationType` that this one does not know is read as
/// [`Other`](Self::Other), and an unknown field is ignored.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum ChangeEvent {
    /// A new document, or one that a [snapshot](Change::snapshot) has read. It replaces any with the same key.
    Insert(Change),
    /// A document was replaced whole.
    Replace(Change),
    /// Some of a document's fields changed.
    Update(Change, UpdateDescription),
    /// A document is gone.
    Delete(Change),
    /// A collection is gone, with all its documents.
    Drop(Change),
    /// A collection moved to this namespace, and replaced any collection there.
    Rename(Change, Namespace),
    /// A database is gone. Each of its collections had a [`Drop`](Self::Drop) first.
    DropDatabase(Change),
    /// With `--snapshot-markers`: a snapshot of the whole collection follows, among its changes.
    SnapshotBegin(Change),
    /// The snapshot is complete. A document that has had no insert since the snapshot began no longer exists.
    SnapshotEnd(Change),
    /// An event that changes no document, such as those of `--ddl`, `--transactions` and `--heartbeat`, with its `operationType`.
    Other(Change, String),
}

/// What an event says besides its kind.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Change {
    /// Unique. For a change it is the same on every delivery, and sorts in stream order.
    #[serde(rename = "_id")]
    pub id: String,
    /// When it was committed, by the cluster's logical clock.
    pub cluster_time: Timestamp,
    /// When it was committed. Only a replay of a very old oplog lacks it.
    pub wall_time: Option<DateTime>,
    /// Where it happened. It is empty for the beginning or the end of a transaction, and for a heartbeat.
    #[serde(default)]
    pub ns: Namespace,
    /// `_id` and any shard key. Empty for a change to a collection or database.
    #[serde(default)]
    pub document_key: Document,
    /// The document after an insert or a replacement, and with `--full-document` after an update.
    pub full_document: Option<Document>,
    /// The document before the change, with `--before`.
    pub full_document_before_change: Option<Document>,
    /// The session, if the change is part of a transaction.
    pub lsid: Option<Document>,
    /// The number of that transaction in its session.
    #[serde(default, deserialize_with = "optional_integer")]
    pub txn_number: Option<i64>,
    /// Its place in that transaction, with `--transactions`.
    pub transaction: Option<TransactionPlace>,
    /// Whether a snapshot made this event. Such an event is never older than one before it, so always apply it.
    #[serde(default)]
    pub snapshot: bool,
}

/// An event's place among those that are published of its transaction.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[non_exhaustive]
pub struct TransactionPlace {
    /// The same as in the transaction's `transactionBegin` and `transactionEnd`.
    pub id: String,
    /// Among all its events, from 1.
    pub total_order: u64,
    /// Among its events in this collection, from 1.
    pub data_collection_order: u64,
}

/// A collection, or a database.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Deserialize)]
#[non_exhaustive]
pub struct Namespace {
    /// The database's name.
    pub db: String,
    /// The collection's name.
    pub coll: Option<String>,
}

/// What an update did. [`apply_update`](crate::apply_update) does the same to a copy of the document.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct UpdateDescription {
    /// New values, by dotted path.
    pub updated_fields: Document,
    /// Dotted paths.
    pub removed_fields: Vec<String>,
    /// Arrays that became shorter.
    #[serde(default)]
    pub truncated_arrays: Vec<TruncatedArray>,
    /// The steps of each path that has a dotted or numeric name: a string is a name, and a number an index.
    /// Where two paths of an update would read alike, the dots within its names are escaped, as in `net\.port`.
    #[serde(default)]
    pub disambiguated_paths: BTreeMap<String, Vec<Bson>>,
}

/// An array that lost its last elements.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct TruncatedArray {
    /// Its dotted path.
    pub field: String,
    /// How many elements are left.
    #[serde(deserialize_with = "integer")]
    pub new_size: usize,
}

impl ChangeEvent {
    /// What every kind of event has.
    pub fn change(&self) -> &Change {
        match self {
            Self::Insert(change)
            | Self::Replace(change)
            | Self::Update(change, _)
            | Self::Delete(change)
            | Self::Drop(change)
            | Self::Rename(change, _)
            | Self::DropDatabase(change)
            | Self::SnapshotBegin(change)
            | Self::SnapshotEnd(change)
            | Self::Other(change, _) => change,
        }
    }
}

impl<'de> Deserialize<'de> for ChangeEvent {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Fields {
            operation_type: String,
            update_description: Option<UpdateDescription>,
            to: Option<Namespace>,
            #[serde(flatten)]
            change: Change,
        }
        let Fields { operation_type, update_description, to, change } = Fields::deserialize(deserializer)?;
        Ok(match operation_type.as_str() {
            "insert" => Self::Insert(change),
            "replace" => Self::Replace(change),
            "update" => Self::Update(
                change,
                update_description.ok_or_else(|| Error::missing_field("updateDescription"))?,
            ),
            "delete" => Self::Delete(change),
            "drop" => Self::Drop(change),
            "rename" => Self::Rename(change, to.ok_or_else(|| Error::missing_field("to"))?),
            "dropDatabase" => Self::DropDatabase(change),
            "snapshotBegin" => Self::SnapshotBegin(change),
            "snapshotEnd" => Self::SnapshotEnd(change),
            _ => Self::Other(change, operation_type),
        })
    }
}

/// A plain number, or a wrapped one as in canonical JSON.
fn integer<'de, D: Deserializer<'de>, T: TryFrom<i64>>(deserializer: D) -> Result<T, D::Error> {
    let number = Bson::deserialize(deserializer)?;
    let number = number.as_i64().or(number.as_i32().map(i64::from));
    number.and_then(|number| number.try_into().ok()).ok_or_else(|| Error::custom("expected a whole number"))
}

fn optional_integer<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<i64>, D::Error> {
    integer(deserializer).map(Some)
}
