//! What one fetch from a member gives: a reply of its tailable cursor, or the replies for consecutive spans of a backlog.

use bytes::Bytes;

use super::reply::OplogReply;
use crate::event::{Position, Timestamp};
use crate::oplog::DecodeError;
use crate::order::{BatchBounds, BatchBudget, Lineage, SortedBatch};

const BACKLOG_BYTES: usize = 1 << 20;

/// All the wanted entries from its cursor's previous batch up to `bounds.through`.
pub struct OplogBatch {
    /// Each with the place of its first entry in the batch.
    replies: Vec<(usize, OplogReply)>,
    times: Vec<Timestamp>,
    pub bounds: BatchBounds,
    pub lineage: Lineage,
    /// For the next reply.
    pub budget: BatchBudget,
    /// The reply was over its budget, so its cursor has gone further than this batch does.
    is_cut_short: bool,
}

impl OplogBatch {
    /// `start` is where the cursor was opened, if this is the reply that has to prove it. `lineage` is the cursor's.
    pub fn of_cursor(
        mut reply: OplogReply,
        start: Option<Position>,
        mut lineage: Lineage,
        budget: BatchBudget,
    ) -> Result<Self, DecodeError> {
        let OplogReply { times, entries, scanned, .. } = &reply;
        // The entry that only proves the start is no sign of a backlog, however large it is.
        let first_new = entries.get(usize::from(matches!(start, Some(Position::After { .. }))));
        let bytes = first_new.zip(entries.last()).map_or(0, |(first, last)| last.end - first.start);
        let mut bounds = BatchBounds {
            through: times.last().copied().max(*scanned).unwrap_or(Timestamp::ZERO),
            backlog: times.len() >= budget.entries || bytes >= BACKLOG_BYTES,
        };
        let ends = reply.ends();
        let (kept, budget) = (budget.keeps(&ends), budget.after(&ends));
        let is_cut_short = kept < times.len();
        if is_cut_short {
            bounds = BatchBounds { through: times[kept - 1], backlog: true };
            reply.truncate(kept);
        }
        lineage.term = reply.last_term()?.or(lineage.term);
        Ok(Self { is_cut_short, ..Self::new(vec![reply], bounds, lineage, budget) })
    }

    /// The replies must follow each other without a gap.
    pub fn of_spans(replies: Vec<OplogReply>, lineage: Lineage, budget: BatchBudget) -> Self {
        let last = replies.iter().rev().find_map(|reply| reply.times.last());
        let bounds = BatchBounds { through: last.copied().unwrap_or(Timestamp::ZERO), backlog: true };
        Self::new(replies, bounds, lineage, budget)
    }

    fn new(replies: Vec<OplogReply>, bounds: BatchBounds, lineage: Lineage, budget: BatchBudget) -> Self {
        let mut times = Vec::new();
        let with_place = |reply: OplogReply| {
            times.extend(&reply.times);
            (times.len() - reply.times.len(), reply)
        };
        let replies = replies.into_iter().map(with_place).collect();
        Self { replies, times, bounds, lineage, budget, is_cut_short: false }
    }

    #[inline]
    pub fn entry(&self, place: usize) -> Bytes {
        let (first, reply) = &self.replies[self.replies.partition_point(|&(first, _)| first <= place) - 1];
        reply.entry(place - first)
    }

    /// Whether a cursor with this budget can give the next batch.
    pub fn is_followed_by(&self, budget: BatchBudget) -> bool {
        self.budget == budget && !self.is_cut_short
    }

    pub fn replies(&self) -> impl Iterator<Item = &OplogReply> {
        self.replies.iter().map(|(_, reply)| reply)
    }
}

impl SortedBatch for OplogBatch {
    type Time = Timestamp;

    fn times(&self) -> &[Timestamp] {
        &self.times
    }

    fn bytes(&self) -> usize {
        self.replies().map(OplogReply::size).sum()
    }
}
