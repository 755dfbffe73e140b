//! How far the scan of one collection has come.
//!
//! A scan ends at the last document that existed when it was planned. Later ones come as inserts, and to chase them
//! could take for ever.

use std::cmp::Ordering;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};

use super::{Layout, Piece, Sharded};
use crate::raw::{Decoded, Document, DocumentBuf, Value};

/// How many of its last places a natural scan remembers, in case their documents are deleted.
const TRAIL_LENGTH: usize = 8;

/// Neighbours by `_id` that lie further apart than this many records each cost a random read.
const SCATTERED: u64 = 10_000;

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
    /// Those that are not finished. Where the server cannot read the collection as of a time, it is not `exact`.
    Ranges {
        ranges: Vec<Range>,
        exact: bool,
    },
    Sharded(Sharded),
}

/// The next read of a scan.
#[derive(Debug, Clone)]
pub enum Step {
    Natural(Natural),
    Range { range: Range, exact: bool },
    Sharded(Layout, Piece),
}

/// What a read did to its scan.
#[derive(Debug, Clone)]
pub enum Advance {
    Natural(Natural),
    /// In the range that ends at `to`, it came as far as `last`, or found nothing more.
    Range {
        to: Option<Id>,
        last: Option<Id>,
    },
    Sharded(Piece),
}

impl Scan {
    /// `ids` ascend, and end with the greatest. The cuts are their quantiles.
    pub fn by_ranges(mut ids: Vec<Id>, count: usize, exact: bool) -> Self {
        ids.dedup();
        let cuts = (1..=count).filter_map(|part| ids.get((part * ids.len()).div_ceil(count).checked_sub(1)?));
        // Nothing lies below MinKey, and the server refuses a range that says so.
        let mut cuts: Vec<_> =
            cuts.filter(|id| id.value().decode() != Ok(Decoded::MinKey)).map(Some).collect();
        cuts.dedup();
        let starts = [None].into_iter().chain(cuts.iter().copied());
        let ranges = starts.zip(cuts.iter().copied().chain([None]));
        let ranges =
            ranges.map(|(from, to)| Range { from: from.cloned(), from_is_copied: false, to: to.cloned() });
        Self::Ranges { ranges: ranges.collect(), exact }
    }

    pub fn of_nothing() -> Self {
        Self::Ranges { ranges: Vec::new(), exact: true }
    }

    /// Those that can be taken side by side. There are none once it is complete.
    pub fn steps(&self) -> Vec<Step> {
        match self {
            _ if self.is_complete() => Vec::new(),
            Self::Natural(natural) => vec![Step::Natural(natural.clone())],
            Self::Ranges { ranges, exact } => {
                ranges.iter().map(|range| Step::Range { range: range.clone(), exact: *exact }).collect()
            }
            Self::Sharded(scan) => {
                scan.pieces().into_iter().map(|piece| Step::Sharded(scan.layout.clone(), piece)).collect()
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

    /// The parts of it that only one process can go on with.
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
                    ranges[index] = Range { from: last.clone(), from_is_copied: true, to: to.clone() };
                } else {
                    ranges.remove(index);
                }
            }
            (Self::Sharded(scan), Advance::Sharded(read)) => return scan.advance(read),
            _ => return false,
        }
        true
    }
}

/// In the order of the `_id` index, which spans all types and follows the collection's collation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Range {
    pub from: Option<Id>,
    pub from_is_copied: bool,
    /// Exclusive. The one range without it stands for the greatest `_id` alone.
    pub to: Option<Id>,
}

/// By record id, which starts at 1 and means something only within one `mongod` process.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Natural {
    pub process: String,
    /// The server goes on only after a record that still exists. These are the latest to try, the last first.
    trail: Vec<i64>,
    copied_through: i64,
    last: i64,
}

impl Natural {
    pub fn new(process: String, last: i64) -> Self {
        Self { process, trail: Vec::new(), copied_through: 0, last }
    }

    pub fn is_complete(&self) -> bool {
        self.copied_through >= self.last
    }

    /// The record to go on after.
    pub fn anchor(&self) -> Option<i64> {
        self.trail.last().copied()
    }

    /// Whether documents after the anchor may be copied already, so that the next read should only look at ids.
    pub fn is_seeking(&self) -> bool {
        self.anchor().unwrap_or(0) < self.copied_through
    }

    /// `None` at the end of the collection.
    pub fn copied(mut self, through: Option<i64>) -> Self {
        self.copied_through = through.unwrap_or(self.last);
        self.leave_trail(through);
        self
    }

    pub fn without_anchor(mut self) -> Self {
        self.trail.pop();
        self
    }

    /// `records` are the next ones after the anchor.
    pub fn sought(mut self, records: &[i64]) -> Self {
        let (copied, new) = records.split_at(records.partition_point(|&id| id <= self.copied_through));
        self.leave_trail(copied.last().copied());
        if copied.is_empty() || !new.is_empty() {
            self.copied_through = self.anchor().unwrap_or(0);
        }
        self
    }

    fn leave_trail(&mut self, record: Option<i64>) {
        self.trail.extend(record);
        self.trail.drain(..self.trail.len().saturating_sub(TRAIL_LENGTH));
    }
}

/// `records` are the record ids of documents that follow one another by `_id`.
pub fn is_scattered(records: &[i64]) -> bool {
    let far_apart = records.windows(2).filter(|pair| pair[0].abs_diff(pair[1]) > SCATTERED).count();
    2 * far_apart > records.len()
}

/// The document `{_id: ...}`. It is stored as its bytes, because JSON does not keep every value as it is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Id(DocumentBuf);

impl Id {
    pub fn new(value: Value<'_>) -> Self {
        Self(DocumentBuf::of("_id", value))
    }

    pub fn of(document: Document<'_>) -> Option<Self> {
        document.get("_id").ok()?.map(Self::new)
    }

    pub fn document(&self) -> Document<'_> {
        self.0.view()
    }

    pub fn bytes(&self) -> &[u8] {
        self.document().bytes()
    }

    pub fn value(&self) -> Value<'_> {
        self.document().get("_id").ok().flatten().unwrap_or(Value::NULL)
    }
}

/// By their bytes, which serves for a set. It is not the server's order.
impl Ord for Id {
    fn cmp(&self, other: &Self) -> Ordering {
        self.bytes().cmp(other.bytes())
    }
}

impl PartialOrd for Id {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl TryFrom<String> for Id {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64.decode(text).unwrap_or_default();
        Document::new(&bytes).ok().and_then(Self::of).ok_or("an _id is not BSON in base64")
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        BASE64.encode(id.bytes())
    }
}
