//! A tailable cursor on one member, which yields nothing until it has proved that no history is missing.
//!
//! The proof is needed because a `find` whose start has expired from the oplog does not fail: it begins at the oldest
//! entry left. Once a cursor has moved, the server itself fails it if the oplog overtakes it.
//!
//! In a long backlog the cursor is closed and [`ReadAhead`] takes its place, until a new cursor goes on from there.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::batch::OplogBatch;
use super::member::OplogMember;
use super::query::OplogQuery;
use super::read_ahead::{Limits, ReadAhead};
use super::reply::OplogReply;
use crate::code::Code;
use crate::event::{Position, Timestamp};
use crate::failure::Failure;
use crate::mongo::{Oldest, has_replaced, reinitiated, unexpected_reply};
use crate::order::{BatchBudget, Lineage, SortedBatch};
use crate::source::lost::RolledBack;
use crate::state::SetIdentity;

/// In this time another server may have taken the member's address. That would end a cursor, but not a series of spans.
const TIME_TO_REPLACE_A_SERVER: Duration = Duration::from_millis(500);

/// Why a member gives no entries.
#[derive(Debug, Clone)]
pub enum CursorError {
    Failed(Failure),
    /// Its oplog begins after the position.
    Expired {
        oldest: Timestamp,
    },
    /// It does not have the entry at the position, though no entry from that time has expired.
    RolledBack(RolledBack),
    /// It is in another replica set. The text follows the member's address in a message.
    Foreign(String),
}

impl From<Failure> for CursorError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub struct Cursor<M: OplogMember> {
    member: M,
    set: SetIdentity,
    query: Arc<OplogQuery>,
    /// `None` while the backlog is read ahead.
    replies: Option<M::Cursor>,
    read_ahead: ReadAhead<M>,
    /// Where it started, until that is proved.
    unproved: Option<Position>,
    /// Where it stands, and in which term.
    lineage: Lineage,
    budget: BatchBudget,
    last_batch_at: Instant,
}

impl<M: OplogMember> Cursor<M> {
    /// `limit` bounds the wait for a reply.
    pub async fn open(
        member: M,
        set: &SetIdentity,
        query: Arc<OplogQuery>,
        start: Position,
        budget: BatchBudget,
        limit: Duration,
    ) -> Result<Self, CursorError> {
        // This proves nothing, as the oplog may roll on. It spares a member that lacks the start a full reply.
        check_reaches_back(oldest_in_set(&member, set).await?, start)?;
        Ok(Self {
            replies: Some(member.open_cursor(&query, start.ts(), budget.entries as u32, limit).await?),
            read_ahead: ReadAhead::new(member.clone(), Arc::clone(&query), budget),
            member,
            set: set.clone(),
            query,
            unproved: Some(start),
            lineage: Lineage { from: start, term: None },
            budget,
            last_batch_at: Instant::now(),
        })
    }

    /// The cursor comes back unless it has to be opened anew, with the batch's budget.
    pub async fn next(mut self, limits: Limits) -> Result<(Option<Self>, OplogBatch), CursorError> {
        let batch = match self.replies.take() {
            Some(replies) => self.next_reply(replies, limits).await?,
            None => {
                let batch = self.next_spans(limits).await?;
                if self.last_batch_at.elapsed() >= TIME_TO_REPLACE_A_SERVER {
                    oldest_in_set(&self.member, &self.set).await?;
                }
                batch
            }
        };
        (self.lineage, self.last_batch_at) = (batch.lineage, Instant::now());
        self.lineage.from.pass(batch.bounds.through);
        Ok((batch.is_followed_by(self.budget).then_some(self), batch))
    }

    async fn next_spans(&mut self, limits: Limits) -> Result<OplogBatch, CursorError> {
        let replies = self.read_ahead.next(self.lineage, limits).await?;
        if !replies.is_empty() {
            return Ok(OplogBatch::of_spans(replies, self.lineage, self.budget));
        }
        let (start, batch_size) = (self.lineage.from, self.budget.entries as u32);
        self.read_ahead.stop();
        self.unproved = Some(start);
        let replies = self.member.open_cursor(&self.query, start.ts(), batch_size, limits.wait).await?;
        self.next_reply(replies, limits).await
    }

    async fn next_reply(&mut self, replies: M::Cursor, limits: Limits) -> Result<OplogBatch, CursorError> {
        let (member, began) = (&self.member, Instant::now());
        let (replies, reply) =
            member.next_reply(replies, limits.wait).await?.ok_or_else(|| reopen(member))?;
        let took = began.elapsed();
        let mut batch = OplogReply::parse(reply)
            .and_then(|reply| OplogBatch::of_cursor(reply, self.unproved, self.lineage, self.budget))
            .map_err(|error| unexpected_reply(member.address(), error))?;
        match self.unproved {
            Some(start) if batch.bounds.through < start.ts() => batch.bounds.through = Timestamp::ZERO,
            Some(start) => {
                prove(member, start, batch.times().first().copied()).await?;
                self.unproved = None;
            }
            None => {}
        }
        let is_backlog = batch.bounds.backlog && self.unproved.is_none() && batch.is_followed_by(self.budget);
        match is_backlog {
            true => batch.replies().for_each(|reply| self.read_ahead.observe(reply, took)),
            false => self.read_ahead.stop(),
        }
        let reads_ahead = is_backlog && self.read_ahead.try_start(batch.bounds.through, limits);
        self.replies = (!reads_ahead).then_some(replies);
        Ok(batch)
    }
}

/// The member's oldest entry, if it is a member of this replica set.
async fn oldest_in_set(member: &impl OplogMember, set: &SetIdentity) -> Result<Oldest, CursorError> {
    let (found, oldest) = tokio::join!(biased; member.identity(), member.oldest_entry());
    match found? {
        found if has_replaced(&found, set, 0) => Err(reinitiated(&found).into()),
        found if found.is_same_as(set) => Ok(oldest?),
        found => Err(CursorError::Foreign(format!(
            "is in {found}, not {set}, and its oplog starts at {}",
            oldest?.ts
        ))),
    }
}

/// `first` is the time of the cursor's first entry.
async fn prove(
    member: &impl OplogMember,
    start: Position,
    first: Option<Timestamp>,
) -> Result<(), CursorError> {
    if first == Some(start.ts()) {
        return Ok(());
    }
    if !start.names_entry() {
        return check_reaches_back(member.oldest_entry().await?, start);
    }
    if member.has_entry(start.ts()).await? {
        return Err(reopen(member).into());
    }
    let next = member.entry_after(start.ts()).await?.ok_or_else(|| reopen(member))?;
    // This comes last, as the oplog may have rolled over meanwhile.
    check_reaches_back(member.oldest_entry().await?, start)?;
    Err(CursorError::RolledBack(RolledBack { missing: start.ts(), next }))
}

fn check_reaches_back(oldest: Oldest, start: Position) -> Result<(), CursorError> {
    match oldest {
        _ if oldest.ts <= start.ts() => Ok(()),
        Oldest { starts_the_set: true, .. } if !start.names_entry() => Ok(()),
        Oldest { starts_the_set: true, ts } => {
            Err(CursorError::RolledBack(RolledBack { missing: start.ts(), next: ts }))
        }
        Oldest { ts, .. } => Err(CursorError::Expired { oldest: ts }),
    }
}

fn reopen(member: &impl OplogMember) -> Failure {
    let cause = format!("the oplog cursor on {} has to be opened again", member.address());
    Failure::transient(Code::OplogCursorLost, cause, "try again")
}
