//! Reads one change stream, and says up to which time it has given every event.
//!
//! A cursor is always opened at a time, never from a token. So it needs no event to resume after, and the position that
//! it starts from may be one that the oplog source has reached.

use std::time::Duration;

use bytes::Bytes;
use futures_util::StreamExt;
use mongodb::raw_batch_cursor::RawBatchCursor;
use tokio::time::Instant;
use tracing::warn;

use super::request::{Request, StreamError};
use crate::change_stream::{Fragments, ResumeToken, without_tenant_prefix};
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::Failure;
use crate::mongo::{Reply, other_service};
use crate::oplog::DecodeError;
use crate::order::BatchBudget;
use crate::raw::{Document, Value};

/// A server that scans a long backlog and finds nothing is as silent as a connection that hangs. So a cursor that is behind
/// waits long for its reply, and longer at each further try. A server that has stopped is noticed by its heartbeats.
const FIRST_SCAN_LIMIT: Duration = Duration::from_secs(300);
const BACKLOG_BYTES: usize = 1 << 20;

/// A whole event, as the server sent it.
#[derive(Clone)]
pub struct RawEvent {
    pub bytes: Bytes,
    pub time: Timestamp,
    /// See [`ResumeToken::index`].
    pub index: u32,
}

impl RawEvent {
    pub fn token(&self) -> Option<ResumeToken<'_>> {
        ResumeToken::of_event(Document::new(&self.bytes).ok()?)
    }
}

pub struct CursorBatch {
    pub events: Vec<RawEvent>,
    /// No later batch has an event at this time or before it.
    pub complete: Timestamp,
    /// More is likely to be waiting.
    pub is_backlog: bool,
}

pub struct Cursor {
    request: Request,
    budget: BatchBudget,
    replies: Option<RawBatchCursor>,
    complete: Timestamp,
    /// The time of the last event given, and how many have been given at that time.
    given: (Timestamp, usize),
    /// How many of those the server has yet to send again, since the cursor was opened anew.
    repeats: usize,
    fragments: Fragments,
    opened_at: Timestamp,
    /// The time in the last reply's token.
    scanned: Option<Timestamp>,
    was_invalidated: bool,
    /// The last reply was not full, so the next is due at once.
    is_at_head: bool,
    scan_limit: Duration,
}

impl Cursor {
    /// Gives every event after the time `complete`.
    pub fn new(request: Request, complete: Timestamp, budget: BatchBudget) -> Self {
        Self {
            request,
            budget,
            replies: None,
            complete,
            given: (complete, 0),
            repeats: 0,
            fragments: Fragments::default(),
            opened_at: complete,
            scanned: None,
            was_invalidated: false,
            is_at_head: false,
            scan_limit: FIRST_SCAN_LIMIT,
        }
    }

    /// It is not cancel safe.
    pub async fn next(&mut self) -> Result<CursorBatch, StreamError> {
        let (replies, reply) = loop {
            let limit = if self.is_at_head { self.request.server.timeout() } else { self.scan_limit };
            let asked_at = Instant::now();
            match self.next_reply(limit).await {
                Err(StreamError::Failed(silence))
                    if silence.is_transient() && asked_at.elapsed() >= limit =>
                {
                    warn!(code = %silence.code, "{}; opening the change stream again, to wait longer", silence.cause);
                    (self.is_at_head, self.scan_limit) = (false, self.scan_limit.max(4 * limit));
                }
                outcome => break outcome?,
            }
        };
        self.replies = Some(replies);
        match self.take(reply) {
            Ok(Some(batch)) => Ok(batch),
            Ok(None) => {
                Err(other_service(self.request.server.address(), "has no resume tokens of MongoDB").into())
            }
            Err(error) => Err(self.request.server.unexpected_reply(error).into()),
        }
    }

    async fn next_reply(&mut self, limit: Duration) -> Result<(RawBatchCursor, Bytes), StreamError> {
        match self.replies.take() {
            Some(replies) => self.fetch(replies, limit).await,
            None if self.was_invalidated => self.open(self.complete.next(), limit).await,
            // Opened one tick early, a stream whose token moves has surely read the first time that is wanted. But the
            // oplog may begin at exactly that time.
            None => match self.open(self.complete.max(Timestamp::ZERO.next()), limit).await {
                Err(StreamError::HistoryLost) => self.open(self.complete.next(), limit).await,
                opened => opened,
            },
        }
    }

    /// Returns the first reply that the server has scanned the oplog for.
    async fn open(
        &mut self,
        from: Timestamp,
        limit: Duration,
    ) -> Result<(RawBatchCursor, Bytes), StreamError> {
        (self.opened_at, self.scanned, self.fragments) = (from, None, Fragments::default());
        self.repeats = if self.given.0 > self.complete { self.given.1 } else { 0 };
        let replies = self.request.open(Some(from), self.budget.entries as u32).await?;
        let (replies, _empty) = self.fetch(replies, limit).await?;
        self.fetch(replies, limit).await
    }

    async fn fetch(
        &mut self,
        mut replies: RawBatchCursor,
        limit: Duration,
    ) -> Result<(RawBatchCursor, Bytes), StreamError> {
        let next = async move |_| Ok(replies.next().await.transpose()?.map(|reply| (replies, reply)));
        let Some((replies, reply)) = self.request.call(limit, next).await? else {
            let cause = format!("MongoDB at {} has closed the change stream", self.request.server.address());
            return Err(Failure::transient(Code::OplogCursorLost, cause, "try again").into());
        };
        let reply = Reply::from(reply).into_bytes();
        self.request.server.clock().advance_by_reply(&reply);
        Ok((replies, reply))
    }

    /// `None` if a token is not MongoDB's own.
    fn take(&mut self, reply: Bytes) -> Result<Option<CursorBatch>, DecodeError> {
        let cursor = Document::new(&reply)?.get("cursor")?.and_then(Value::as_document);
        let cursor = cursor.ok_or(DecodeError::Field("cursor"))?;
        let batch =
            cursor.get("nextBatch")?.and_then(Value::as_array).ok_or(DecodeError::Field("nextBatch"))?;
        let (mut events, mut ends) = (Vec::new(), Vec::new());
        for field in batch.fields() {
            let event = field?.1.as_document().ok_or(DecodeError::Field("nextBatch"))?;
            ends.push(ends.last().unwrap_or(&0) + event.bytes().len());
            let Some(ResumeToken { time, index, .. }) = ResumeToken::of_event(event) else { return Ok(None) };
            let bytes = match Fragments::is_fragment(event) {
                true => self.fragments.push(event)?.map(Bytes::from),
                false => Some(reply.slice_ref(event.bytes())),
            };
            events.extend(bytes.filter(|_| self.is_new(time)).map(|bytes| RawEvent { bytes, time, index }));
        }
        self.remove_tenant_prefixes(&mut events);
        let token = cursor.get("postBatchResumeToken")?.and_then(Value::as_document);
        let Some(token) = token.and_then(ResumeToken::parse) else { return Ok(None) };

        // After the drop or the rename of its target, the server closes a stream with an `invalidate` event.
        let is_closed = cursor.get("id")?.and_then(Value::as_integer) == Some(0);
        let is_complete = is_closed || (ends.is_empty() && self.has_read_all_of(token));
        self.complete = self.complete.max(if is_complete { token.time } else { token.time.previous() });
        self.scanned = Some(token.time);
        let is_backlog = ends.len() >= self.budget.entries || ends.last() >= Some(&BACKLOG_BYTES);
        // A new budget takes a new cursor, which reads its first time anew. If that time has both large and small events,
        // a budget that could shrink there would go up and down for ever.
        let may_shrink = self.complete > self.opened_at;
        let budget =
            Some(self.budget.after(&ends)).filter(|it| may_shrink || it.entries > self.budget.entries);
        let budget = budget.unwrap_or(self.budget);
        self.is_at_head = !is_backlog && !is_closed;
        if is_closed || budget != self.budget {
            (self.replies, self.budget, self.was_invalidated) = (None, budget, is_closed);
        }
        Ok(Some(CursorBatch { events, complete: self.complete, is_backlog }))
    }

    /// A cursor names its database in one way, so the last event speaks for its reply.
    fn remove_tenant_prefixes(&self, events: &mut [RawEvent]) {
        let mended = |it: &RawEvent| {
            without_tenant_prefix(Document::new(&it.bytes).ok()?, self.request.target.database())
        };
        if events.last().and_then(mended).is_some() {
            for event in events {
                event.bytes = mended(event).map_or_else(|| event.bytes.clone(), Bytes::from);
            }
        }
    }

    fn is_new(&mut self, time: Timestamp) -> bool {
        if time <= self.complete {
            return false;
        }
        if time == self.given.0 && self.repeats > 0 {
            self.repeats -= 1;
            return false;
        }
        self.given = (time, if time == self.given.0 { self.given.1 + 1 } else { 1 });
        true
    }

    /// For a reply without events. A `mongos` may still be fetching more of the token's time from a shard, and a member's
    /// first token repeats the start whether or not it has read that far.
    fn has_read_all_of(&self, token: ResumeToken<'_>) -> bool {
        !self.request.server.is_router()
            && self.scanned == Some(token.time)
            && (token.names_event || token.time > self.opened_at)
    }
}
