//! Hedged reads: asks one member after another until one answers, so that a frozen or lagging member causes only a
//! short delay.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::ReplicaSet;
use super::member::Member;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::order::{Follow, Role};

pub struct HedgedReader<M> {
    replica_set: ReplicaSet<M>,
    /// How long each member gets before the next is asked as well.
    hedge_delay: Duration,
    /// The member to ask first. After each read it is the member that answered.
    preferred: RefCell<Option<Arc<str>>>,
}

impl<M: Member> HedgedReader<M> {
    pub fn new(replica_set: ReplicaSet<M>, follow: Follow) -> Self {
        let hedge_delay = Duration::from_millis(if follow == Follow::All { 300 } else { 5000 });
        Self { replica_set, hedge_delay, preferred: RefCell::default() }
    }

    pub fn prefer(&self, address: Option<Arc<str>>) {
        self.preferred.replace(address);
    }

    /// The first answer and who gave it, or each member's reason for giving none.
    pub async fn ask<T, E>(&self, question: impl AsyncFn(&M) -> Result<T, E>) -> Result<(M, T), Vec<E>> {
        let mut members: Vec<_> =
            self.replica_set.members().iter().map(|description| description.member.clone()).collect();
        members.sort_by_key(|member| self.preferred.borrow().as_deref() != Some(member.address()));
        let (mut waiting, mut asked, mut reasons) = (members.iter(), FuturesUnordered::new(), Vec::new());
        let question = &question;
        loop {
            asked.extend(waiting.next().map(|member| async move { (member, question(member).await) }));
            match tokio::time::timeout(self.hedge_delay, asked.next()).await {
                Ok(Some((member, Ok(answer)))) => {
                    self.preferred.replace(Some(member.address().into()));
                    return Ok((member.clone(), answer));
                }
                Ok(Some((_, Err(reason)))) => reasons.push(reason),
                Ok(None) => return Err(reasons),
                Err(_) => {}
            }
        }
    }

    /// Like [`ask`](Self::ask), but returns one failure for the whole replica set. A member that is syncing may lack
    /// the account or its roles, so a refusal is fatal only if it comes from the primary or from every member.
    pub async fn answer<T>(&self, question: impl AsyncFn(&M) -> Result<T>) -> Result<(M, T)> {
        let members = self.replica_set.members();
        let primary = members
            .iter()
            .find(|description| description.role == Some(Role::Primary))
            .map(|it| it.member.address());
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
    pub fn others(&self, than: &M) -> Vec<M> {
        let members = self.replica_set.members();
        let ready = members.iter().filter(|description| description.role != Some(Role::Unavailable));
        ready
            .map(|description| description.member.clone())
            .filter(|member| member.address() != than.address())
            .collect()
    }
}
