//! The progress of the scan of one collection.
//!
//! A scan ends at the last document that existed when it was planned. Later documents arrive as insert events, and a
//! scan that followed them might never end.

use serde::{Deserialize, Serialize};

use super::key::{Id, Key};
use super::natural::Natural;
use super::{Layout, Sharded, ShardedStep};
use crate::raw::Decoded;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum ScanChoice {
    /// Ranges, unless the order on disk would save time
    Auto,
    /// In the order on disk, from one member; on a cluster, from one of each shard, directly
    Natural,
    /// Ranges of _id, or of the shard key, side by side
    Ranges,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Scan {
    Natural(Natural),
    /// The unfinished ranges of `_id`. `exact` is false if the server cannot read the collection at a given cluster
    /// time.
    Ranges {
        ranges: Vec<Range>,
        exact: bool,
        /// For a sharded collection that is read through `mongos` alone, if the account may know its key.
        #[serde(rename = "shardKey", default, skip_serializing_if = "Option::is_none")]
        shard_key: Option<Key>,
    },
    Sharded(Sharded),
}

/// The next read of a scan.
#[derive(Debug, Clone)]
pub enum Step {
    Natural(Natural),
    /// It goes `across_shards` if it is of a sharded collection.
    Range {
        range: Range,
        exact: bool,
        across_shards: bool,
    },
    Sharded(Layout, ShardedStep),
}

/// The progress that one page has made.
#[derive(Debug, Clone)]
pub enum Advance {
    Natural(Natural),
    /// The page came from the range that ends at `to`. `last` is its last `_id`, or `None` if the range had no more
    /// documents.
    Range {
        to: Option<Id>,
        last: Option<Id>,
    },
    /// The page came from the range that ends at `to`, and has none of the documents whose `_id` is `next`.
    RangeUpTo {
        to: Option<Id>,
        next: Id,
    },
    Sharded(ShardedStep),
}

impl Scan {
    /// Splits a collection into up to `count` ranges, at the quantiles of `ids`. The ids must ascend and end with the
    /// collection's greatest.
    pub fn by_ranges(mut ids: Vec<Id>, count: usize, exact: bool) -> Self {
        ids.dedup();
        let boundaries =
            (1..=count).filter_map(|part| ids.get((part * ids.len()).div_ceil(count).checked_sub(1)?));
        // Nothing lies below MinKey, and the server refuses a range that says so.
        let mut boundaries: Vec<_> =
            boundaries.filter(|id| id.value().decode() != Ok(Decoded::MinKey)).map(Some).collect();
        boundaries.dedup();
        let starts = [None].into_iter().chain(boundaries.iter().copied());
        let ranges = starts.zip(boundaries.iter().copied().chain([None]));
        let ranges =
            ranges.map(|(from, to)| Range { from: from.cloned(), from_is_read: false, to: to.cloned() });
        Self::Ranges { ranges: ranges.collect(), exact, shard_key: None }
    }

    pub fn of_nothing() -> Self {
        Self::Ranges { ranges: Vec::new(), exact: true, shard_key: None }
    }

    /// The pattern by which the documents' keys are made, if the collection is sharded.
    pub fn shard_key(&self) -> Option<&Key> {
        match self {
            Self::Natural(_) => None,
            Self::Ranges { shard_key, .. } => shard_key.as_ref(),
            Self::Sharded(scan) => Some(&scan.layout.sharding.key),
        }
    }

    /// The reads that can run in parallel. A complete scan has none.
    pub fn steps(&self) -> Vec<Step> {
        match self {
            _ if self.is_complete() => Vec::new(),
            Self::Natural(natural) => vec![Step::Natural(natural.clone())],
            Self::Ranges { ranges, exact, shard_key } => {
                let (exact, across_shards) = (*exact, shard_key.is_some());
                ranges
                    .iter()
                    .map(|range| Step::Range { range: range.clone(), exact, across_shards })
                    .collect()
            }
            Self::Sharded(scan) => {
                scan.steps().into_iter().map(|step| Step::Sharded(scan.layout.clone(), step)).collect()
            }
        }
    }

    pub fn is_complete(&self) -> bool {
        match self {
            Self::Natural(natural) => natural.is_complete(),
            Self::Ranges { ranges, .. } => ranges.is_empty(),
            Self::Sharded(scan) => scan.is_complete(),
        }
    }

    /// The parts of the scan that only one `mongod` process can continue.
    pub fn naturals(&self) -> Vec<&Natural> {
        match self {
            Self::Natural(natural) => vec![natural],
            Self::Ranges { .. } => Vec::new(),
            Self::Sharded(scan) => scan.naturals().collect(),
        }
    }

    pub fn advance(&mut self, advance: &Advance) -> bool {
        match (self, advance) {
            (Self::Natural(natural), Advance::Natural(further)) => natural.clone_from(further),
            (Self::Ranges { ranges, .. }, Advance::Range { to, last }) => {
                let Some(index) = ranges.iter().position(|range| range.to == *to) else { return false };
                if to.is_some() && last.is_some() {
                    ranges[index] = Range { from: last.clone(), from_is_read: true, to: to.clone() };
                } else {
                    ranges.remove(index);
                }
            }
            (Self::Ranges { ranges, .. }, Advance::RangeUpTo { to, next }) => {
                let Some(range) = ranges.iter_mut().find(|range| range.to == *to) else { return false };
                (range.from, range.from_is_read) = (Some(next.clone()), false);
            }
            (Self::Sharded(scan), Advance::Sharded(read)) => return scan.advance(read),
            _ => return false,
        }
        true
    }
}

/// A range in the order of the `_id` index, which spans all types and follows the collection's collation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Range {
    pub from: Option<Id>,
    #[serde(rename = "fromIsCopied")]
    pub from_is_read: bool,
    /// Exclusive. The last range has no end, and stands for the greatest `_id` alone.
    pub to: Option<Id>,
}
