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
//! Whatever is in doubt is dropped, and left to a cursor, which proves its start. After a pause, the cursor also checks that
//! the member is still of the same replica set.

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
/// If a reply takes longer than this beyond a few round trips, the link or the server is the limit, and spans cannot help.
const SLOW_REPLY: Duration = Duration::from_secs(1);

pub struct ReadAhead<M> {
    member: M,
    query: Arc<OplogQuery>,
    budget: BatchBudget,
    density: Density,
    /// Of the latest reply: its average entry, and the time from its request to its end.
    entry_bytes: usize,
    took: Duration,
    /// It grows with each span that arrives, so that a link of unknown bandwidth is not flooded.
    most_spans: usize,
    /// In order of time, each with its last time. A read that is dropped still runs to its end, unseen.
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
    /// For one reply that has the link to itself.
    pub wait: Duration,
    /// The member has committed all up to here.
    pub committed: Timestamp,
}

impl<M: OplogMember> ReadAhead<M> {
    pub fn new(member: M, query: Arc<OplogQuery>, budget: BatchBudget) -> Self {
        let (density, spans, took) = Default::default();
        Self { member, query, budget, density, entry_bytes: 1, took, most_spans: SPANS_AT_THE_SERVER, spans }
    }

    /// Takes each reply of a backlog in turn.
    pub fn observe(&mut self, reply: &OplogReply, took: Duration) {
        self.density.observe(reply.times_and_sizes());
        self.entry_bytes = reply.size().checked_div(reply.times.len()).unwrap_or(self.entry_bytes);
        self.took = took;
    }

    pub fn stop(&mut self) {
        self.drop_spans();
        self.density.forget_batches();
    }

    /// Begins to read after the entry at `last`, unless that is unlikely to be faster than the cursor.
    pub fn try_start(&mut self, last: Timestamp, limits: Limits) -> bool {
        let worthwhile = self.density.time_after(last, SPANS_AT_THE_SERVER * self.span_bytes());
        let is_slow = self.took > SLOW_REPLY + 4 * self.member.round_trip().0;
        if !is_slow && worthwhile.is_some_and(|end| end < limits.committed) {
            self.request_more(last, limits);
        }
        !self.spans.is_empty()
    }

    /// The replies that follow `lineage`, each of which has an entry. There are none if a cursor has to go on.
    pub async fn next(&mut self, lineage: Lineage, limits: Limits) -> Result<Vec<OplogReply>> {
        // A far server's replies are handed on together if that saves round trips. Otherwise it would only take memory.
        let most_bytes = if self.query.needs_images { self.budget.bytes } else { 0 };
        let batch_bytes = self.member.round_trip().scale([0, most_bytes]);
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
            self.spans.pop_front();
            if !reply.times.is_empty() {
                self.observe(&reply, took);
                (self.most_spans, bytes) = (self.most_spans + 2, bytes + reply.size());
                replies.push(reply);
            }
            if read_through < end {
                self.request_rest(read_through, end, limits);
            }
            self.request_more(read_through, limits);
        }
        Ok(replies)
    }

    fn span_bytes(&self) -> usize {
        self.member.round_trip().scale(SPAN_BYTES).min(self.budget.bytes / 4)
    }

    /// A server that is slow to scan gets few spans at once, however far away it is.
    fn wanted_spans(&self) -> usize {
        let round_trip = self.member.round_trip();
        let fitting = round_trip.scale([SPANS_AT_THE_SERVER, self.budget.bytes / self.span_bytes()]);
        let at_the_server = self.took.saturating_sub(round_trip.0).max(Duration::from_millis(1));
        let on_the_network = 2.0 * SPANS_AT_THE_SERVER as f64 * round_trip.0.div_duration_f64(at_the_server);
        (SPANS_AT_THE_SERVER + on_the_network as usize).min(fitting).min(self.most_spans)
    }

    fn drop_spans(&mut self) {
        (self.spans, self.most_spans) = (VecDeque::new(), SPANS_AT_THE_SERVER);
    }

    /// For a span that was cut short. If much of it is left, the later spans are likely to be too long as well.
    fn request_rest(&mut self, read_through: Timestamp, end: Timestamp, limits: Limits) {
        let within_reach = self.density.time_after(read_through, OVERLONG * self.span_bytes());
        match within_reach.is_some_and(|reach| end <= reach) {
            true => self.spans.push_front((end, self.request(read_through, end, limits))),
            false => self.drop_spans(),
        }
    }

    fn request_more(&mut self, read_through: Timestamp, limits: Limits) {
        while self.spans.len() < self.wanted_spans()
            && let last = self.spans.back().map_or(read_through, |&(end, _)| end)
            && last < limits.committed
            && let Some(end) = self.density.time_after(last, self.span_bytes())
        {
            let end = end.min(limits.committed);
            self.spans.push_back((end, self.request(last, end, limits)));
        }
    }

    fn request(&self, after: Timestamp, end: Timestamp, limits: Limits) -> JoinSet<Result<Span>> {
        let (member, query, bytes) =
            (self.member.clone(), Arc::clone(&self.query), OVERLONG * self.span_bytes());
        let budget = BatchBudget { bytes, entries: (bytes / self.entry_bytes).max(2) };
        // It shares the link with the others.
        let wait = limits.wait * (self.spans.len() as u32 + 2);
        JoinSet::from_iter([
            async move { read_span(&member, &query, after.next()..=end, budget, wait).await },
        ])
    }
}

async fn read_span(
    member: &impl OplogMember,
    query: &OplogQuery,
    span: RangeInclusive<Timestamp>,
    budget: BatchBudget,
    limit: Duration,
) -> Result<Span> {
    let (start, began) = (*span.start(), Instant::now());
    let malformed = |error| unexpected_reply(member.address(), error);
    let bytes = member.read_span(query, span, budget.entries as u32, limit).await?;
    let (took, mut reply) = (began.elapsed(), OplogReply::parse(bytes).map_err(malformed)?);
    // A request can limit only the number of entries, and these may be larger than the last.
    let kept = budget.keeps(&reply.ends());
    if kept < reply.times.len() {
        reply.truncate(kept);
    }
    let may_have_expired = reply.times.first() != Some(&start) && member.oldest_entry().await?.ts > start;
    Ok(Span { term: reply.last_term().map_err(malformed)?, reply, may_have_expired, took })
}
