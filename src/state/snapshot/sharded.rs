//! The progress of the scan of a sharded collection.
//!
//! Ranges of the shard key are read through `mongos`, which finds their documents even after a chunk migration. A
//! direct scan first reads each shard in natural order, but only the chunks that have stayed on that shard since the
//! plan. Its ranges then cover only the chunks that have migrated.

use serde::{Deserialize, Serialize};

use super::key::Key;
use super::reread::RereadIds;
use super::{Id, MigratedChunks, Natural};
use crate::event::{Change, Timestamp};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sharded {
    pub layout: Layout,
    /// The unfinished direct scans, by the name of their shard.
    direct: Vec<(String, Natural)>,
    ranges: Vec<KeyRange>,
    #[serde(rename = "strays")]
    reread: RereadIds,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Layout {
    pub sharding: Sharding,
    /// The key of an index that begins with the shard key.
    pub index: Key,
    /// Present for a direct scan, to recognise the chunks that have not migrated since the plan.
    pub unmoved: Option<PlannedChunks>,
    /// In a pool's task, only the chunks that have migrated to its shard since this time are read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Timestamp>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sharding {
    /// `{uuid: ...}`, the filter for the collection's chunks. A resharding changes it.
    pub chunks: Key,
    pub key: Key,
}

/// A chunk has not migrated since the plan if its version is at most `version`, or if it has been on its shard since
/// `since` or earlier.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlannedChunks {
    pub version: Timestamp,
    pub since: Timestamp,
}

/// In the order of the index. `to` is exclusive, unless it is `MaxKey`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct KeyRange {
    pub from: Key,
    pub to: Key,
    /// The end of the chunk that `from` lies in, once that has been looked up.
    pub chunk_end: Option<Key>,
    #[serde(rename = "crowd")]
    pub duplicates: Option<DuplicateKeys>,
    /// In the last range, the first field of the greatest key when the range was first read. Greater keys arrive as
    /// change events.
    pub greatest: Option<Key>,
}

/// The keys up to `end` have too many documents for one page, so those documents are read in order of `_id`.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct DuplicateKeys {
    pub end: Key,
    /// The document key of the last document that was read.
    pub after: Option<Key>,
}

/// The next read of a sharded scan. A page reports its progress in the same form, as the state after the read.
#[derive(Debug, Clone)]
pub enum ShardedStep {
    Direct { shard: String, natural: Natural },
    Range(KeyRange),
    RereadIds(Vec<Id>),
}

impl Sharded {
    /// `bounds` ascend from the least key to the greatest.
    pub fn new(layout: Layout, mut direct: Vec<(String, Natural)>, bounds: &[Key]) -> Self {
        let range = |[from, to]: &[Key; 2]| KeyRange {
            from: from.clone(),
            to: to.clone(),
            chunk_end: None,
            duplicates: None,
            greatest: None,
        };
        direct.retain(|(_, natural)| !natural.is_complete());
        Self {
            layout,
            direct,
            ranges: bounds.array_windows().map(range).collect(),
            reread: RereadIds::default(),
        }
    }

    pub(super) fn limit_to(&mut self, MigratedChunks { since, reread, .. }: MigratedChunks) {
        (self.layout.since, self.reread) = (Some(since), reread);
    }

    pub fn naturals(&self) -> impl Iterator<Item = &Natural> {
        self.direct.iter().map(|(_, natural)| natural)
    }

    pub fn steps(&self) -> Vec<ShardedStep> {
        let reread = self.reread.ids();
        let reread = (!reread.is_empty()).then(|| ShardedStep::RereadIds(reread.iter().cloned().collect()));
        let direct =
            self.direct.iter().cloned().map(|(shard, natural)| ShardedStep::Direct { shard, natural });
        // The ranges wait for the direct scans, because only then is it known which chunks migrated meanwhile.
        let ranges = self.ranges.iter().filter(|_| self.direct.is_empty()).cloned().map(ShardedStep::Range);
        reread.into_iter().chain(direct).chain(ranges).collect()
    }

    pub fn is_complete(&self) -> bool {
        self.direct.is_empty() && self.ranges.is_empty() && self.reread.ids().is_empty()
    }

    pub(super) fn advance(&mut self, read: &ShardedStep) -> bool {
        match read {
            ShardedStep::Direct { shard, natural } => {
                let Some((_, own)) = self.direct.iter_mut().find(|(name, _)| name == shard) else {
                    return false;
                };
                own.clone_from(natural);
                self.direct.retain(|(_, natural)| !natural.is_complete());
            }
            ShardedStep::Range(further) => {
                let Some(own) = self.ranges.iter_mut().find(|range| range.to == further.to) else {
                    return false;
                };
                own.clone_from(further);
                self.ranges.retain(|range| range.from != range.to || range.duplicates.is_some());
            }
            ShardedStep::RereadIds(ids) => self.reread.remove(ids),
        }
        true
    }

    /// Makes each range look up its chunk again. The all-`MaxKey` key lies within no chunk's bounds, and belongs to the
    /// last chunk.
    pub(super) fn forget_chunks(&mut self, last_has_left: bool) {
        self.ranges.retain(|range| !(last_has_left && range.from.is_top()));
        for range in self.ranges.iter_mut().filter(|range| !range.from.is_top()) {
            (range.chunk_end, range.duplicates) = (None, None);
        }
    }

    /// Returns false if there are too many ids to reread.
    pub(super) fn note_change(&mut self, change: &Change<'_>) -> bool {
        self.reread.note(change, &self.layout.index, &self.layout.sharding.key)
    }
}
