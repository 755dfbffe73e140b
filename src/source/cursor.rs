//! A tailable cursor on one member, which yields nothing until it has proved that no history is missing.
//!
//! The proof is needed because a `find` whose start has fallen off the oplog does not fail: it begins at the
//! oldest entry left. Once a cursor has moved, the server itself fails it if it is overtaken.

use std::time::Duration;

use bson::doc;
use futures_util::StreamExt;
use mongodb::raw_batch_cursor::{RawBatch, RawBatchCursor};

use super::OplogQuery;
use super::member::{Member, Oldest};
use super::reply::resume_token;
use crate::checkpoint::SetIdentity;
use crate::event::{Position, Timestamp};
use crate::failure::Failure;
use crate::oplog::{DecodeError, Entry};
use crate::order::Offer;
use crate::raw::Document;

/// Replies of a couple of megabytes stay in the CPU's cache, and let reading and formatting overlap.
const BATCH_ENTRIES: u32 = 4096;
const BACKLOG_BYTES: usize = 1 << 20;

/// How long the server holds an idle `getMore`, and so how often the position moves past unwatched writes.
const IDLE_WAIT: Duration = Duration::from_secs(1);

/// Why a member gives no entries.
#[derive(Debug, Clone)]
pub enum Setback {
    Failed(Failure),
    /// Its oplog begins after the position.
    Lacks {
        oldest: Timestamp,
    },
    /// It has another history.
    Foreign(String),
}

impl From<Failure> for Setback {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// One reply: all the wanted entries from its cursor's previous reply up to `through`.
pub struct Span {
    reply: RawBatch,
    pub(super) offer: Offer,
}

impl Span {
    pub fn through(&self) -> Timestamp {
        self.offer.through
    }

    /// Whether more is likely to be waiting behind it.
    pub fn is_backlog(&self) -> bool {
        self.offer.backlog
    }

    pub fn entries(&self) -> Result<impl Iterator<Item = Result<Document<'_>, DecodeError>>, DecodeError> {
        let batch = self.reply.doc_slices().map_err(|_| DecodeError::Field("cursor"))?;
        let entries = Document::new(batch.as_bytes())?.fields();
        Ok(entries.map(|entry| entry?.1.as_document().ok_or(DecodeError::Field("cursor"))))
    }

    /// Fills in the offer, and returns the time of the first entry.
    fn survey(&mut self, start: Option<Position>) -> Result<Option<Timestamp>, DecodeError> {
        let (mut first, mut last, mut count, mut bytes) = (None, None, 0, 0);
        for entry in self.entries()? {
            let entry = entry?;
            first = first.or(Some(entry));
            last = Some(entry);
            count += 1;
            bytes += entry.bytes().len();
        }
        // The entry that only proves the start is no sign of a backlog, however large it is.
        if let (Some(Position::After { .. }), Some(first)) = (start, first) {
            bytes -= first.bytes().len();
        }
        let last = last.map(Entry::ts_of).transpose()?;
        let first = first.map(Entry::ts_of).transpose()?;
        self.offer = Offer {
            through: last.max(self.scanned()).unwrap_or(Timestamp::ZERO),
            backlog: count >= BATCH_ENTRIES || bytes >= BACKLOG_BYTES,
        };
        Ok(first)
    }

    fn scanned(&self) -> Option<Timestamp> {
        Entry::ts_of(resume_token(self.reply.as_raw_document())?.as_document()?).ok()
    }
}

pub struct Cursor {
    member: Member,
    replies: RawBatchCursor,
    /// Where it started, until that is proved.
    unproved: Option<Position>,
}

impl Cursor {
    /// `limit` bounds the wait for a reply, here and in `next`.
    pub async fn open(
        member: Member,
        set: &SetIdentity,
        query: &OplogQuery,
        start: Position,
        limit: Duration,
    ) -> Result<Self, Setback> {
        let found = member.sight(None).await?.identity;
        if !found.is_same_as(set) {
            let oldest = member.oldest().await?.ts;
            return Err(Setback::Foreign(format!(
                "is in {found}, not {set}, and its oplog starts at {oldest}"
            )));
        }
        // This proves nothing, as the oplog may roll on. It spares a member that lacks the start a full reply.
        check_reach(member.oldest().await?, start)?;
        let command = query.command(start.ts(), BATCH_ENTRIES);
        let replies = member.call(limit, |client| async move {
            let local = client.database("local");
            local.run_cursor_command(command).batch_size(BATCH_ENTRIES).max_time(IDLE_WAIT).batch().await
        });
        Ok(Self { replies: replies.await?, member, unproved: Some(start) })
    }

    pub async fn next(self, limit: Duration) -> Result<(Self, Span), Setback> {
        let Self { member, mut replies, mut unproved } = self;
        let fetched = member.call(limit, |_| async move { Ok((replies.next().await.transpose()?, replies)) });
        let (reply, replies) = fetched.await?;
        let reply = reply.ok_or_else(|| reopen(&member))?;
        let mut span = Span { reply, offer: Offer { through: Timestamp::ZERO, backlog: false } };
        let first = span.survey(unproved).map_err(|error| member.unexpected_reply(error))?;
        match unproved {
            Some(start) if span.through() < start.ts() => span.offer.through = Timestamp::ZERO,
            Some(start) => {
                prove(&member, start, first).await?;
                unproved = None;
            }
            None => {}
        }
        Ok((Self { member, replies, unproved }, span))
    }
}

async fn prove(member: &Member, start: Position, first: Option<Timestamp>) -> Result<(), Setback> {
    if first == Some(start.ts()) {
        return Ok(());
    }
    if !start.names_entry() {
        return check_reach(member.oldest().await?, start);
    }
    let find = doc! { "filter": { "ts": start.ts() }, "projection": { "ts": 1 } };
    if member.find_entry(member.patience(), find).await?.is_some() {
        return Err(reopen(member).into());
    }
    let oldest = member.oldest().await?;
    check_reach(oldest, start)?;
    Err(Setback::Foreign(format!("has no entry at that time, though its oplog goes back to {}", oldest.ts)))
}

fn check_reach(oldest: Oldest, start: Position) -> Result<(), Setback> {
    match oldest {
        _ if oldest.ts <= start.ts() => Ok(()),
        Oldest { starts_the_set: true, .. } if !start.names_entry() => Ok(()),
        Oldest { starts_the_set: true, ts } => {
            Err(Setback::Foreign(format!("is in a set that was created at {ts}")))
        }
        Oldest { ts, .. } => Err(Setback::Lacks { oldest: ts }),
    }
}

fn reopen(member: &Member) -> Failure {
    Failure::passing(format!("the oplog cursor on {} has to be opened again", member.address()), "try again")
}
