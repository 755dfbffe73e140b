//! A tailable cursor on one member, which yields nothing until it has proved that no history is missing.
//!
//! The proof is needed because a `find` whose start has expired from the oplog does not fail: it begins at the oldest
//! entry left. Once a cursor has moved, the server itself fails it if the oplog overtakes it.

use std::time::Duration;

use super::batch::OplogBatch;
use super::member::OplogMember;
use super::query::OplogQuery;
use crate::code::Code;
use crate::event::{Position, Timestamp};
use crate::failure::Failure;
use crate::mongo::{Oldest, has_replaced, reinitiated, unexpected_reply};
use crate::order::{BatchBudget, Lineage, SortedBatch};
use crate::source::lost::RolledBack;
use crate::state::SetIdentity;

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
    replies: M::Cursor,
    /// Where it started, until that is proved.
    unproved: Option<Position>,
    /// Where it stands, and in which term.
    lineage: Lineage,
    budget: BatchBudget,
}

impl<M: OplogMember> Cursor<M> {
    /// `limit` bounds the wait for a reply, here and in `next`.
    pub async fn open(
        member: M,
        set: &SetIdentity,
        query: &OplogQuery,
        start: Position,
        budget: BatchBudget,
        limit: Duration,
    ) -> Result<Self, CursorError> {
        let found = member.identity().await?;
        if has_replaced(&found, set, 0) {
            return Err(reinitiated(&found).into());
        }
        if !found.is_same_as(set) {
            let oldest = member.oldest_entry().await?.ts;
            return Err(CursorError::Foreign(format!(
                "is in {found}, not {set}, and its oplog starts at {oldest}"
            )));
        }
        // This proves nothing, as the oplog may roll on. It spares a member that lacks the start a full reply.
        check_reaches_back(member.oldest_entry().await?, start)?;
        let replies = member.open_cursor(query, start.ts(), budget.entries as u32, limit).await?;
        Ok(Self {
            replies,
            member,
            unproved: Some(start),
            lineage: Lineage { from: start, term: None },
            budget,
        })
    }

    /// The cursor comes back unless it has to be opened anew, with the batch's budget.
    pub async fn next(self, limit: Duration) -> Result<(Option<Self>, OplogBatch), CursorError> {
        let Self { member, replies, mut unproved, lineage, budget } = self;
        let (replies, reply) = member.next_reply(replies, limit).await?.ok_or_else(|| reopen(&member))?;
        let mut batch = OplogBatch::new(reply, unproved, lineage, budget)
            .map_err(|error| unexpected_reply(member.address(), error))?;
        match unproved {
            Some(start) if batch.bounds.through < start.ts() => batch.bounds.through = Timestamp::ZERO,
            Some(start) => {
                prove(&member, start, batch.times().first().copied()).await?;
                unproved = None;
            }
            None => {}
        }
        let mut lineage = batch.lineage;
        lineage.from.pass(batch.bounds.through);
        let goes_on = batch.budget == budget && !batch.is_cut_short;
        Ok((goes_on.then_some(Self { member, replies, unproved, lineage, budget }), batch))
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
