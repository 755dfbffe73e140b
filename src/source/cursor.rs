//! A tailable cursor on one member, which yields nothing until it has proved that no history is missing.
//!
//! The proof is needed because a `find` whose start has fallen off the oplog does not fail: it begins at the
//! oldest entry left. Once a cursor has moved, the server itself fails it if it is overtaken.

use std::time::Duration;

use bson::doc;
use futures_util::StreamExt;
use mongodb::raw_batch_cursor::RawBatchCursor;

use super::member::{Member, Oldest};
use super::restore::{has_replaced, initiated_anew};
use super::span::Span;
use super::{OplogQuery, RolledBack};
use crate::checkpoint::SetIdentity;
use crate::code::Code;
use crate::event::{Position, Timestamp};
use crate::failure::Failure;
use crate::order::{Lineage, Ration, Run};

/// Why a member gives no entries.
#[derive(Debug, Clone)]
pub enum Setback {
    Failed(Failure),
    /// Its oplog begins after the position.
    Lacks {
        oldest: Timestamp,
    },
    /// It does not have the entry at the position, though it has dropped none from that time.
    RolledBack(RolledBack),
    /// It is in another set.
    Foreign(String),
}

impl From<Failure> for Setback {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

pub struct Cursor {
    member: Member,
    replies: RawBatchCursor,
    /// Where it started, until that is proved.
    unproved: Option<Position>,
    /// Where it stands, and in which term.
    lineage: Lineage,
    ration: Ration,
}

impl Cursor {
    /// `limit` bounds the wait for a reply, here and in `next`.
    pub async fn open(
        member: Member,
        set: &SetIdentity,
        query: &OplogQuery,
        start: Position,
        ration: Ration,
        limit: Duration,
    ) -> Result<Self, Setback> {
        let found = member.sight(None).await?.identity;
        if has_replaced(&found, set, 0) {
            return Err(initiated_anew(&found).into());
        }
        if !found.is_same_as(set) {
            let oldest = member.oldest().await?.ts;
            return Err(Setback::Foreign(format!(
                "is in {found}, not {set}, and its oplog starts at {oldest}"
            )));
        }
        // This proves nothing, as the oplog may roll on. It spares a member that lacks the start a full reply.
        check_reach(member.oldest().await?, start)?;
        let (entries, wait) = (ration.entries as u32, query.idle_wait);
        let command = query.command(start.ts(), entries, limit);
        let replies = member.call(limit, |client| async move {
            let local = client.database("local");
            local.run_cursor_command(command).batch_size(entries).max_time(wait).batch().await
        });
        let lineage = Lineage { from: start, term: None };
        Ok(Self { replies: replies.await?, member, unproved: Some(start), lineage, ration })
    }

    /// The cursor comes back unless it has to be opened anew, with the span's ration.
    pub async fn next(self, limit: Duration) -> Result<(Option<Self>, Span), Setback> {
        let Self { member, mut replies, mut unproved, lineage, ration } = self;
        let fetched = member.call(limit, |_| async move { Ok((replies.next().await.transpose()?, replies)) });
        let (reply, replies) = fetched.await?;
        let reply = reply.ok_or_else(|| reopen(&member))?;
        let mut span =
            Span::new(reply, unproved, lineage, ration).map_err(|error| member.unexpected_reply(error))?;
        match unproved {
            Some(start) if span.offer.through < start.ts() => span.offer.through = Timestamp::ZERO,
            Some(start) => {
                prove(&member, start, span.times().first().copied()).await?;
                unproved = None;
            }
            None => {}
        }
        let mut lineage = span.lineage;
        lineage.from.pass(span.offer.through);
        let goes_on = span.ration == ration && !span.is_cut_short();
        Ok((goes_on.then_some(Self { member, replies, unproved, lineage, ration }), span))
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
    let next = member.entry_after(start.ts()).await?.ok_or_else(|| reopen(member))?;
    // This comes last, as the oplog may have rolled over meanwhile.
    check_reach(member.oldest().await?, start)?;
    Err(Setback::RolledBack(RolledBack { missing: start.ts(), next }))
}

fn check_reach(oldest: Oldest, start: Position) -> Result<(), Setback> {
    match oldest {
        _ if oldest.ts <= start.ts() => Ok(()),
        Oldest { starts_the_set: true, .. } if !start.names_entry() => Ok(()),
        Oldest { starts_the_set: true, ts } => {
            Err(Setback::RolledBack(RolledBack { missing: start.ts(), next: ts }))
        }
        Oldest { ts, .. } => Err(Setback::Lacks { oldest: ts }),
    }
}

fn reopen(member: &Member) -> Failure {
    Failure::transient(
        Code::OplogCursorLost,
        format!("the oplog cursor on {} has to be opened again", member.address()),
        "try again",
    )
}
