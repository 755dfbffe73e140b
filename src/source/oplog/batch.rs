//! One reply of an oplog cursor.

use std::ops::Range;

use bytes::Bytes;

use crate::event::{Position, Timestamp};
use crate::oplog::{DecodeError, Entry};
use crate::order::{BatchBounds, BatchBudget, Lineage, SortedBatch};
use crate::raw::{Document, Value};

const BACKLOG_BYTES: usize = 1 << 20;

/// All the wanted entries from its cursor's previous reply up to `bounds.through`.
pub struct OplogBatch {
    reply: Bytes,
    times: Vec<Timestamp>,
    /// Where each entry lies in the reply.
    entries: Vec<Range<usize>>,
    pub bounds: BatchBounds,
    pub lineage: Lineage,
    /// For the next reply.
    pub budget: BatchBudget,
    /// The reply was over its budget, so its cursor has gone further than this batch does.
    pub is_cut_short: bool,
}

impl OplogBatch {
    /// `start` is where the cursor was opened, if this is the reply that has to prove it. `lineage` is the cursor's.
    pub fn new(
        mut reply: Bytes,
        start: Option<Position>,
        mut lineage: Lineage,
        budget: BatchBudget,
    ) -> Result<Self, DecodeError> {
        let cursor = Document::new(&reply)?.get("cursor")?.and_then(Value::as_document);
        let cursor = cursor.ok_or(DecodeError::Field("cursor"))?;
        let batch = cursor.at(b"nextBatch").or_else(|| cursor.at(b"firstBatch")).and_then(Value::as_array);
        let (mut times, mut entries) = (Vec::new(), Vec::new());
        for field in batch.ok_or(DecodeError::Field("cursor"))?.fields() {
            let entry = field?.1.as_document().ok_or(DecodeError::Field("cursor"))?;
            let start = entry.bytes().as_ptr().addr() - reply.as_ptr().addr();
            times.push(Entry::ts_of(entry)?);
            entries.push(start..start + entry.bytes().len());
        }
        let scanned =
            cursor.at(b"postBatchResumeToken").and_then(|token| Entry::ts_of(token.as_document()?).ok());

        // The entry that only proves the start is no sign of a backlog, however large it is.
        let first_new = entries.get(usize::from(matches!(start, Some(Position::After { .. }))));
        let bytes = first_new.zip(entries.last()).map_or(0, |(first, last)| last.end - first.start);
        let mut bounds = BatchBounds {
            through: times.last().copied().max(scanned).unwrap_or(Timestamp::ZERO),
            backlog: times.len() >= budget.entries || bytes >= BACKLOG_BYTES,
        };
        let ends = Vec::from_iter(entries.iter().map(|entry| entry.end));
        let (kept, next_budget) = (budget.keeps(&ends), budget.after(&ends));
        if let Some(last) = kept.checked_sub(1) {
            let term = Document::new(&reply[entries[last].clone()])?.get("t")?;
            lineage.term = term.and_then(Value::as_integer).or(lineage.term);
        }
        let is_cut_short = kept < times.len();
        if is_cut_short {
            times.truncate(kept);
            bounds = BatchBounds { through: times[kept - 1], backlog: true };
            // A slice would keep all of the reply in memory.
            reply = Bytes::copy_from_slice(&reply[..ends[kept - 1]]);
        }
        Ok(Self { reply, times, entries, bounds, lineage, budget: next_budget, is_cut_short })
    }

    #[inline]
    pub fn entry(&self, place: usize) -> Bytes {
        self.reply.slice(self.entries[place].clone())
    }
}

impl SortedBatch for OplogBatch {
    type Time = Timestamp;

    fn times(&self) -> &[Timestamp] {
        &self.times
    }

    fn bytes(&self) -> usize {
        self.reply.len()
    }
}
