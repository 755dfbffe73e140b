//! Limits a snapshot to the chunks that have migrated to a shard.

use serde::{Deserialize, Serialize};

use super::key::Key;
use super::reread::RereadIds;
use crate::event::{Change, Timestamp};

/// Limits a copy of a sharded collection to the chunks that have come to its shard since a time.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MigratedChunks {
    pub since: Timestamp,
    /// Any key with its fields. `None` if no chunk has come, so that only unsharded collections are copied.
    shard_key: Option<Key>,
    /// Until the scan begins, a change of key can carry a document from those chunks to an older one.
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

/// With too many strays to keep, all is copied.
pub(super) fn note_change(only: &mut Option<MigratedChunks>, change: &Change<'_>) {
    if let Some(MigratedChunks { shard_key: Some(key), reread, .. }) = only
        && !reread.note(change, key, key)
    {
        *only = None;
    }
}
