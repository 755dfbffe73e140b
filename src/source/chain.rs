//! Reads back the earlier entries of a transaction when its commit is reached.
//!
//! Nothing is kept from when those entries went by, so a transaction of any size needs the memory of one entry,
//! and a stream that resumes between a transaction's entries takes the same path as one that never stopped.

use std::time::Duration;

use bson::{RawDocumentBuf, doc};
use tracing::warn;

use super::member::Member;
use super::{LostHistory, Panel, TailError};
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::Failure;
use crate::oplog::Entry;
use crate::raw::Document;
use crate::retry::{Backoff, LogThrottle};

/// An entry can be 16 MB.
const REPLY_LIMIT: Duration = Duration::from_secs(60);

/// Where the entries that came before a commit can be had again.
pub trait Chain {
    /// The entry before the one at `ts` in its transaction.
    async fn previous(&self, ts: Timestamp) -> Result<Option<Timestamp>, TailError>;

    async fn entry(&self, ts: Timestamp) -> Result<Vec<u8>, TailError>;
}

impl Chain for Panel {
    async fn previous(&self, ts: Timestamp) -> Result<Option<Timestamp>, TailError> {
        let (member, link) = fetch(self, ts, &doc! { "ts": 1, "prevOpTime": 1 }).await?;
        let previous = Document::new(link.as_bytes()).map_err(Into::into).and_then(Entry::previous_of);
        Ok(previous.map_err(|error| member.unexpected_reply(format!("the entry at {ts}: {error}")))?)
    }

    async fn entry(&self, ts: Timestamp) -> Result<Vec<u8>, TailError> {
        Ok(fetch(self, ts, &doc! {}).await?.1.into_bytes())
    }
}

enum Miss {
    Gone { oldest: Timestamp },
    NotYet,
    Failed(Failure),
}

async fn fetch(
    panel: &Panel,
    ts: Timestamp,
    projection: &bson::Document,
) -> Result<(Member, RawDocumentBuf), TailError> {
    let (mut backoff, mut reminder) = (Backoff::default(), LogThrottle::default());
    loop {
        let misses = match panel.ask(async |member| ask(member, ts, projection).await).await {
            Ok(found) => return Ok(found),
            Err(misses) => misses,
        };
        let oldest = |miss: &Miss| if let Miss::Gone { oldest } = *miss { Some(oldest) } else { None };
        // `None` is the least, so this finds a time only if every member has lost the entry.
        if let Some(oldest) = misses.iter().map(oldest).min().flatten() {
            return Err(TailError::Lost(LostHistory { needed: ts, oldest }));
        }
        let failures: Vec<_> = misses
            .iter()
            .filter_map(|miss| if let Miss::Failed(failure) = miss { Some(failure) } else { None })
            .collect();
        match failures.first() {
            Some(&first)
                if failures.len() == misses.len() && !failures.iter().any(|it| it.is_transient()) =>
            {
                return Err(first.clone().into());
            }
            _ if reminder.is_due() => {
                let why = String::from_iter(failures.iter().flat_map(|failure| ["; ", &failure.cause]));
                warn!(
                    code = %Code::OplogUnavailable,
                    "waiting for a member that has the transaction entry at {ts}{why}"
                );
            }
            _ => {}
        }
        tokio::time::sleep(backoff.next_pause()).await;
    }
}

async fn ask(member: &Member, ts: Timestamp, projection: &bson::Document) -> Result<RawDocumentBuf, Miss> {
    let find =
        doc! { "filter": { "ts": ts }, "projection": projection, "readConcern": { "level": "majority" } };
    match member.find_entry(REPLY_LIMIT, find).await.map_err(Miss::Failed)? {
        Some(entry) => Ok(entry),
        None => match member.oldest().await.map_err(Miss::Failed)?.ts {
            oldest if oldest > ts => Err(Miss::Gone { oldest }),
            _ => Err(Miss::NotYet),
        },
    }
}
