//! Reads back the earlier entries of a transaction when its commit is reached.
//!
//! Nothing is kept from when those entries went by, so a transaction of any size needs the memory of one entry,
//! and a stream that resumes between a transaction's entries takes the same path as one that never stopped.

use std::time::Duration;

use bson::{RawDocumentBuf, doc};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tracing::warn;

use super::member::Member;
use super::{LostHistory, Roster, TailError};
use crate::event::Timestamp;
use crate::failure::Result;
use crate::oplog::Entry;
use crate::order::Follow;
use crate::raw::Document;
use crate::retry::{Backoff, Reminder};

/// An entry can be 16 MB.
const REPLY_LIMIT: Duration = Duration::from_secs(60);

pub struct Chain {
    roster: Roster,
    /// How long each member gets before the next is asked as well.
    head_start: Duration,
    preferred: Option<String>,
}

enum Answer {
    Found(RawDocumentBuf),
    Gone { oldest: Timestamp },
    NotYet,
}

impl Chain {
    pub(super) fn new(roster: Roster, follow: Follow, preferred: Option<&str>) -> Self {
        let head_start = Duration::from_millis(if follow == Follow::All { 300 } else { 5000 });
        Self { roster, head_start, preferred: preferred.map(str::to_owned) }
    }

    /// The times of the entries that lead up to and include `last`, oldest first.
    pub async fn links(&mut self, last: Timestamp) -> Result<Vec<Timestamp>, TailError> {
        let mut links = Vec::new();
        let mut next = Some(last);
        while let Some(ts) = next {
            links.push(ts);
            let (member, link) = self.fetch(ts, doc! { "ts": 1, "prevOpTime": 1 }).await?;
            let previous = Document::new(link.as_bytes()).map_err(Into::into).and_then(Entry::previous_of);
            next =
                previous.map_err(|error| member.unexpected_reply(format!("the entry at {ts}: {error}")))?;
        }
        links.reverse();
        Ok(links)
    }

    pub async fn entry(&mut self, ts: Timestamp) -> Result<RawDocumentBuf, TailError> {
        Ok(self.fetch(ts, doc! {}).await?.1)
    }

    async fn fetch(
        &mut self,
        ts: Timestamp,
        projection: bson::Document,
    ) -> Result<(Member, RawDocumentBuf), TailError> {
        let (mut backoff, mut reminder) = (Backoff::default(), Reminder::default());
        loop {
            let mut members: Vec<_> = self.roster.seats().iter().map(|seat| seat.member.clone()).collect();
            members.sort_by_key(|member| self.preferred.as_deref() != Some(member.address()));
            let mut waiting = members.iter();
            let mut asked = FuturesUnordered::new();
            let mut gone = Vec::new();
            loop {
                asked.extend(
                    waiting
                        .next()
                        .map(|member| async { (member.clone(), ask(member, ts, projection.clone()).await) }),
                );
                match tokio::time::timeout(self.head_start, asked.next()).await {
                    Ok(Some((member, Ok(Answer::Found(entry))))) => {
                        self.preferred = Some(member.address().to_owned());
                        return Ok((member, entry));
                    }
                    Ok(Some((_, Ok(Answer::Gone { oldest })))) => gone.push(oldest),
                    Ok(Some(_)) | Err(_) => {}
                    Ok(None) => break,
                }
            }
            match gone.iter().min() {
                Some(&oldest) if gone.len() == members.len() => {
                    return Err(TailError::Lost(LostHistory { needed: ts, oldest }));
                }
                _ if reminder.is_due() => {
                    warn!("waiting for a member that has the transaction entry at {ts}")
                }
                _ => {}
            }
            tokio::time::sleep(backoff.next_pause()).await;
        }
    }
}

async fn ask(member: &Member, ts: Timestamp, projection: bson::Document) -> Result<Answer> {
    let find =
        doc! { "filter": { "ts": ts }, "projection": projection, "readConcern": { "level": "majority" } };
    Ok(match member.find_entry(REPLY_LIMIT, find).await? {
        Some(entry) => Answer::Found(entry),
        None => match member.oldest().await?.ts {
            oldest if oldest > ts => Answer::Gone { oldest },
            _ => Answer::NotYet,
        },
    })
}
