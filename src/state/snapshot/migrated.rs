//! Limits a snapshot to the chunks that have migrated to a shard.

use serde::{Deserialize, Serialize};

use super::key::Key;
use super::reread::RereadIds;
use crate::event::{Change, Timestamp};

/// Limits the snapshot of a sharded collection to the chunks that have migrated to the task's shard since a time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MigratedChunks {
    pub since: Timestamp,
    /// A key with the field names of the shard key. `None` if no chunk has migrated, so that only unsharded collections
    /// are read.
    shard_key: Option<Key>,
    /// Before the scan begins, a change of shard key can move a document from a migrated chunk to one that the scan
    /// leaves out.
    #[serde(rename = "strays")]
    pub(super) reread: RereadIds,
}

impl MigratedChunks {
    /// Covers the migrations of both. `self` is the older, and so has the ids that were noted so far.
    pub(super) fn widened(self, newer: Self) -> Self {
        Self { since: self.since.min(newer.since), reread: self.reread, ..newer }
    }

    pub fn new(since: Timestamp, shard_key: Option<Key>) -> Self {
        Self { since, shard_key: shard_key.as_ref().map(Key::without_values), reread: RereadIds::default() }
    }
}

/// If there are too many ids to reread, the limit is dropped and the snapshot reads all chunks.
pub(super) fn note_change(only: &mut Option<MigratedChunks>, change: &Change<'_>) {
    if let Some(MigratedChunks { shard_key: Some(key), reread, .. }) = only
        && !reread.note(change, key, key)
    {
        *only = None;
    }
}
