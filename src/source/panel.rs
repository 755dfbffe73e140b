//! Puts a question to the members until one has the answer, so that a frozen or lagging one costs only a moment.

use std::cell::RefCell;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::Roster;
use super::member::Member;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::order::{Follow, Role};

pub struct Panel {
    roster: Roster,
    /// How long each member gets before the next is asked as well.
    head_start: Duration,
    /// It is asked first, and then becomes whichever answered.
    preferred: RefCell<Option<String>>,
}

impl Panel {
    pub(super) fn new(roster: Roster, follow: Follow, preferred: Option<&str>) -> Self {
        let head_start = Duration::from_millis(if follow == Follow::All { 300 } else { 5000 });
        Self { roster, head_start, preferred: RefCell::new(preferred.map(str::to_owned)) }
    }

    /// The first answer and who gave it, or each member's reason for giving none.
    pub(super) async fn ask<T, E>(
        &self,
        question: impl AsyncFn(&Member) -> Result<T, E>,
    ) -> Result<(Member, T), Vec<E>> {
        let mut members: Vec<_> = self.roster.seats().iter().map(|seat| seat.member.clone()).collect();
        members.sort_by_key(|member| self.preferred.borrow().as_deref() != Some(member.address()));
        let (mut waiting, mut asked, mut reasons) = (members.iter(), FuturesUnordered::new(), Vec::new());
        let question = &question;
        loop {
            asked.extend(waiting.next().map(|member| async move { (member, question(member).await) }));
            match tokio::time::timeout(self.head_start, asked.next()).await {
                Ok(Some((member, Ok(answer)))) => {
                    self.preferred.replace(Some(member.address().to_owned()));
                    return Ok((member.clone(), answer));
                }
                Ok(Some((_, Err(reason)))) => reasons.push(reason),
                Ok(None) => return Err(reasons),
                Err(_) => {}
            }
        }
    }

    /// Like [`ask`](Self::ask), with one failure for the whole set. A member that is syncing may lack the account or
    /// its roles, so a refusal is final only if it is the primary's, or every member's.
    pub(super) async fn answer<T>(
        &self,
        question: impl AsyncFn(&Member) -> Result<T>,
    ) -> Result<(Member, T)> {
        let seats = self.roster.seats();
        let primary =
            seats.iter().find(|seat| seat.role == Some(Role::Primary)).map(|it| it.member.address());
        let asked = self.ask(async |member| {
            question(member).await.map_err(|failure| (Some(member.address()) != primary, failure))
        });
        asked.await.map_err(|failures| {
            let deciding = failures.into_iter().min_by_key(|(is_other, it)| (*is_other, !it.is_transient()));
            deciding.map_or_else(
                || Failure::transient(Code::NoEligibleMember, "no member holds data", "try again"),
                |(_, it)| it,
            )
        })
    }

    /// The members besides this one that are likely to answer at once.
    pub(super) fn others(&self, than: &Member) -> Vec<Member> {
        let seats = self.roster.seats();
        let ready = seats.iter().filter(|seat| seat.role != Some(Role::Unavailable));
        ready.map(|seat| seat.member.clone()).filter(|member| member.address() != than.address()).collect()
    }
}
