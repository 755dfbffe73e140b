//! The fields, ops and commands that servers are known to log, up to MongoDB 8.3 with its feature flags.
//!
//! A name that is not listed can change what an entry means, as `isTimeseries` turns an insert into a write to a
//! bucket. So on a watched collection it stops the stream. The sections of a diff are listed where they are read, in
//! [`update`](super::update).

use crate::raw::Value;

/// `multiOpType` of a retryable bulk write. It is logged like a transaction, but each entry stands alone.
pub const APPLIED_SEPARATELY: i64 = 1;
/// `multiOpType` of a retryable write that takes effect as a whole. It spans entries only if the last has a `count`.
pub const APPLIED_ATOMICALLY: i64 = 2;

/// The fields besides those that make up an [`Operation`](super::Operation). A client's `applyOps` can hold whole
/// entries, so one list serves an entry and the operations within it.
#[inline(always)]
pub fn is_field(name: &[u8], value: Value<'_>) -> bool {
    match name {
        b"v" => matches!(value.as_integer(), Some(1 | 2)),
        b"multiOpType" => matches!(value.as_integer(), Some(0 | APPLIED_SEPARATELY | APPLIED_ATOMICALLY)),
        // When it was logged, and by which version of the server.
        b"ts" | b"t" | b"wall" | b"h" | b"_id" | b"versionContext" => true,
        // Sessions, transactions and retryable writes.
        b"lsid" | b"txnNumber" | b"txnRetryCounter" | b"stmtId" | b"prevOpTime" | b"prepare" => true,
        b"needsRetryImage" | b"preImageOpTime" | b"postImageOpTime" => true,
        // How a secondary is to store it.
        b"b" | b"checkExistenceForDiffInsert" | b"rid" | b"m" | b"container" => true,
        // Resharding and tenants.
        b"destinedRecipient" | b"tid" | b"fromTenantMigration" | b"donorOpTime" | b"donorApplyOpsIndex" => {
            true
        }
        _ => false,
    }
}

/// The fields of an `applyOps` command. The last four are in dumps of servers that logged no `$db`.
pub fn is_field_of_apply_ops(name: &[u8]) -> bool {
    matches!(
        name,
        b"applyOps"
            | b"partialTxn"
            | b"prepare"
            | b"count"
            | b"allowAtomic"
            | b"alwaysUpsert"
            | b"oplogApplicationMode"
            | b"preCondition"
    )
}

/// Writes to the tables of an index that the primary builds, and to the server's encryption keys.
#[inline]
pub fn is_op_without_document(op: &[u8]) -> bool {
    matches!(op, b"ci" | b"cu" | b"cd" | b"km")
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Command {
    Drop,
    DropDatabase,
    Rename,
    Create,
    CreateIndexes,
    CommitIndexBuild,
    DropIndexes,
    CollMod,
    /// It adds or removes documents without naming them, so no event can tell a consumer what to do.
    BulkChange,
    /// It changes no document, and gives no event.
    Bookkeeping,
}

impl Command {
    pub fn named(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"drop" => Self::Drop,
            b"dropDatabase" => Self::DropDatabase,
            b"renameCollection" => Self::Rename,
            b"create" => Self::Create,
            b"createIndexes" => Self::CreateIndexes,
            b"commitIndexBuild" => Self::CommitIndexBuild,
            b"dropIndexes" | b"deleteIndexes" => Self::DropIndexes,
            b"collMod" => Self::CollMod,
            b"importCollection" | b"truncateRange" => Self::BulkChange,
            b"abortIndexBuild"
            | b"abortTransaction"
            | b"commitTransaction"
            | b"createDatabaseMetadata"
            | b"dbCheck"
            | b"dropDatabaseMetadata"
            | b"dropIdent"
            | b"invalidateAllCollectionMetadata"
            | b"invalidateAllDatabaseMetadata"
            | b"invalidateCollectionMetadata"
            | b"modifyCollectionShardingIndexCatalog"
            | b"setAllowChunkOperations"
            | b"setMultikeyMetadata"
            | b"startIndexBuild"
            | b"updateCollectionMetadata"
            // The buckets of a time series move to or from `system.buckets`, and to its users it stays as it was.
            | b"upgradeDowngradeViewlessTimeseries" => Self::Bookkeeping,
            _ => return None,
        })
    }
}
