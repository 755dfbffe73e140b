//! Reads a backlog as consecutive spans of time, with one `find` for each and several under way at once.
//!
//! A cursor serves one request at a time, so the server and the network stand idle between a reply and the next request.
//! Spans keep both busy. Their ends are estimated, and a bad estimate costs only speed.
//!
//! Invariant: the spans give what one cursor would, with no entry missing. Each begins where the one before ends, and is
//! read only once the member has committed all of it. Two things would end a cursor and go unnoticed by a new `find`,
//! so each span rules them out itself:
//!
//! - Its entries may have expired. So it must have the entry at its very start, or else the member's oplog must reach
//!   back that far after the read.
//! - The member may have taken on another history. So it must end in the election term in which the cursor stood, as
//!   the entries of one term are one history.
//!
//! Whatever is in doubt is dropped, and left to a cursor, which proves its start.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::Instant;

use super::member::OplogMember;
use super::query::OplogQuery;
use super::reply::OplogReply;
use crate::event::Timestamp;
use crate::failure::Result;
use crate::mongo::unexpected_reply;
use crate::order::{BatchBudget, Density, Lineage};
use crate::runtime::outcome_of;

/// What a span is meant to hold, from a near server and from a far one.
const SPAN_BYTES: [usize; 2] = [3 << 19, 4 << 20];
/// A span that has this many times as much is cut short, which bounds memory.
const OVERLONG: usize = 3;
/// The server works on about so many spans at a time. Any others are on the network.
const SPANS_AT_THE_SERVER: usize = 2;
/// More in a row are a pause in the writes, which a cursor passes in one step.
const MAX_EMPTY_SPANS: usize = 8;

pub struct ReadAhead<M> {
    member: M,
    query: Arc<OplogQuery>,
    budget: BatchBudget,
    density: Density,
    /// The average of the latest reply.
    entry_bytes: usize,
    /// How long the latest span took from its request to its reply.
    took: Duration,
    /// In order of time, each with its last time. Dropping one abandons its read.
    spans: VecDeque<(Timestamp, JoinSet<Result<Span>>)>,
}

struct Span {
    reply: OplogReply,
    term: Option<i64>,
    may_have_expired: bool,
    took: Duration,
}

/// What the member and the tail know at the moment.
#[derive(Clone, Copy)]
pub struct Limits {
    /// For each reply.
    pub wait: Duration,
    /// The member has committed all up to here.
    pub committed: Timestamp,
}

impl<M: OplogMember> ReadAhead<M> {
    pub fn new(member: M, query: Arc<OplogQuery>, budget: BatchBudget) -> Self {
        let (density, spans) = Default::default();
        Self { member, query, budget, density, entry_bytes: 1, took: Duration::ZERO, spans }
    }

    /// Takes each reply of a backlog in turn.
    pub fn observe(&mut self, reply: &OplogReply) {
        self.density.observe(reply.times_and_sizes());
        self.entry_bytes = reply.size().checked_div(reply.times.len()).unwrap_or(self.entry_bytes);
    }

    pub fn stop(&mut self) {
        self.spans.clear();
        self.density.forget_batches();
    }

    /// Begins to read after the entry at `last`, unless the backlog is too short or too little is known of it.
    pub fn try_start(&mut self, last: Timestamp, limits: Limits) -> bool {
        let worthwhile = self.density.time_after(last, SPANS_AT_THE_SERVER * self.span_bytes());
        if worthwhile.is_some_and(|end| end < limits.committed) {
            self.request_spans(last, limits);
        }
        !self.spans.is_empty()
    }

    /// The replies that follow `lineage`, of which the last has an entry. There are none if a cursor has to go on.
    pub async fn next(&mut self, lineage: Lineage, limits: Limits) -> Result<Vec<OplogReply>> {
        // Each batch costs its lookups one round trip, so a far server's replies are handed on together.
        let batch_bytes = self.member.round_trip().scale([0, self.budget.bytes]);
        let (mut replies, mut bytes, mut empty_spans) = (Vec::new(), 0, 0);
        while let Some((end, read)) = self.spans.front_mut() {
            let joined = match replies.is_empty() {
                true => read.join_next().await,
                false => (bytes < batch_bytes).then(|| read.try_join_next()).flatten(),
            };
            let Some(joined) = joined else { break };
            let (end, Span { reply, term, may_have_expired, took }) = (*end, outcome_of(joined).await?);
            empty_spans = if reply.times.is_empty() { empty_spans + 1 } else { 0 };
            let is_of_same_history = reply.times.is_empty() || (term.is_some() && term == lineage.term);
            let read_through = if reply.has_more { reply.times.last().copied() } else { Some(end) };
            let Some(read_through) = read_through
                .filter(|_| is_of_same_history && !may_have_expired && empty_spans <= MAX_EMPTY_SPANS)
            else {
                self.stop();
                break;
            };
            // The spans after one that was cut short would leave a gap.
            self.spans.drain(..if reply.has_more { self.spans.len() } else { 1 });
            if !reply.times.is_empty() {
                self.observe(&reply);
                (self.took, bytes) = (took, bytes + reply.size());
                replies.push(reply);
            }
            self.request_spans(read_through, limits);
        }
        Ok(replies)
    }

    fn span_bytes(&self) -> usize {
        self.member.round_trip().scale(SPAN_BYTES).min(self.budget.bytes / 4)
    }

    /// A server that is slow to scan gets few spans at once, however far away it is.
    fn wanted_spans(&self) -> usize {
        let round_trip = self.member.round_trip();
        let most = round_trip.scale([SPANS_AT_THE_SERVER, self.budget.bytes / self.span_bytes()]);
        let at_the_server = self.took.saturating_sub(round_trip.0).max(Duration::from_millis(1));
        let on_the_network = 2.0 * SPANS_AT_THE_SERVER as f64 * round_trip.0.div_duration_f64(at_the_server);
        (SPANS_AT_THE_SERVER + on_the_network as usize).min(most)
    }

    fn request_spans(&mut self, read_through: Timestamp, limits: Limits) {
        let batch_size = (OVERLONG * self.span_bytes() / self.entry_bytes).max(2) as u32;
        while self.spans.len() < self.wanted_spans()
            && let last = self.spans.back().map_or(read_through, |&(end, _)| end)
            && last < limits.committed
            && let Some(end) = self.density.time_after(last, self.span_bytes())
        {
            let (end, mut read) = (end.min(limits.committed), JoinSet::new());
            let (member, query) = (self.member.clone(), Arc::clone(&self.query));
            read.spawn(async move {
                read_span(&member, &query, last.next()..=end, batch_size, limits.wait).await
            });
            self.spans.push_back((end, read));
        }
    }
}

async fn read_span(
    member: &impl OplogMember,
    query: &OplogQuery,
    span: RangeInclusive<Timestamp>,
    batch_size: u32,
    limit: Duration,
) -> Result<Span> {
    let (start, began) = (*span.start(), Instant::now());
    let malformed = |error| unexpected_reply(member.address(), error);
    let bytes = member.read_span(query, span, batch_size, limit).await?;
    let (took, reply) = (began.elapsed(), OplogReply::parse(bytes).map_err(malformed)?);
    let may_have_expired = reply.times.first() != Some(&start) && member.oldest_entry().await?.ts > start;
    Ok(Span { term: reply.last_term().map_err(malformed)?, reply, may_have_expired, took })
}
