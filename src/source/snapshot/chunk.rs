//! Reads the next documents of a scan.

use std::time::{Duration, Instant};

use bson::{RawDocumentBuf, cstr, rawdoc};

use super::scanner::{Target, ids_only, matching, record_id};
use super::{Miss, Scanner};
use crate::event::Timestamp;
use crate::failure::Result;
use crate::raw::{Decoded, Document, DocumentBuf, Malformed, Value};
use crate::snapshot::{Advance, Id, Natural, Range, Step};
use crate::source::reply::Reply;

const RECORDS_A_SEEK: u32 = 20_000;

/// No other member can stand in during a natural scan, so it is worth a longer wait.
const NATURAL_LAG_LIMIT: Duration = Duration::from_secs(3);

pub struct Chunk {
    reply: Option<Reply>,
    pub count: u32,
    pub advance: Advance,
    /// How long the server worked on it, roughly.
    pub took: Duration,
}

impl Chunk {
    pub fn documents(&self) -> impl Iterator<Item = Result<Document<'_>, Malformed>> {
        self.reply.iter().flat_map(Reply::documents)
    }

    pub fn bytes(&self) -> usize {
        self.reply.as_ref().map_or(0, Reply::bytes)
    }
}

impl Scanner {
    pub async fn read(&self, name: &str, step: Step, time: Timestamp, limit: u32) -> Result<Chunk, Miss> {
        let began = Instant::now();
        let target = Target { name, time, exact: true };
        let (reply, advance) = match step {
            Step::Natural(natural) => {
                let (reply, further) = self.read_natural(target, natural, None, limit).await?;
                (reply, Advance::Natural(further))
            }
            Step::Range { range, exact } => {
                self.confirm_sharding(target, None).await?;
                self.supervised(
                    time,
                    Duration::ZERO,
                    self.read_range(Target { exact, ..target }, range, limit),
                )
                .await?
            }
            Step::Sharded(layout, piece) => {
                self.confirm_sharding(target, Some(&layout.sharding)).await?;
                let router = self.router.as_ref().ok_or(Miss::Outdated)?;
                let (reply, further) = self.read_piece(router, target, (&layout, piece), limit).await?;
                (reply, Advance::Sharded(further))
            }
        };
        let count = reply.as_ref().map_or(0, |reply| reply.documents().count() as u32);
        Ok(Chunk { reply, count, advance, took: began.elapsed().saturating_sub(2 * self.round_trip) })
    }

    /// `wanted` is a filter.
    pub(super) async fn read_natural(
        &self,
        target: Target<'_>,
        natural: Natural,
        wanted: Option<RawDocumentBuf>,
        limit: u32,
    ) -> Result<(Option<Reply>, Natural), Miss> {
        let mut find =
            if natural.is_seeking() { ids_only(target.find(RECORDS_A_SEEK)) } else { target.find(limit) };
        if let Some(wanted) = wanted.filter(|_| !natural.is_seeking()) {
            matching(&mut find, wanted);
        }
        find.append(cstr!("hint"), rawdoc! { "$natural": 1 });
        find.append(cstr!("$_requestResumeToken"), true);
        if let Some(anchor) = natural.anchor() {
            find.append(cstr!("$_resumeAfter"), rawdoc! { "$recordId": anchor });
        }
        let read = async {
            let answer = self.query(target, find).await;
            // Before 8.0 another process would take the record id without complaint.
            self.confirm_process(&natural.process).await?;
            answer
        };
        Ok(match self.supervised(target.time, NATURAL_LAG_LIMIT, read).await {
            Err(Miss::NoAnchor) if natural.anchor().is_some() => (None, natural.without_anchor()),
            Err(miss) => return Err(miss),
            Ok(reply) if natural.is_seeking() => (None, natural.sought(&self.each(&reply, record_id)?)),
            Ok(reply) => {
                let token = reply.resume_token();
                if token.is_none() && !reply.is_empty() {
                    return Err(self.member.unexpected_reply("it gives no place to go on from").into());
                }
                let further = natural.copied(token.and_then(Value::as_document).and_then(record_id));
                (Some(reply), further)
            }
        })
    }

    async fn read_range(
        &self,
        target: Target<'_>,
        Range { from, from_is_copied, to }: Range,
        limit: u32,
    ) -> Result<(Option<Reply>, Advance), Miss> {
        let raw = |document: Document<'_>| {
            RawDocumentBuf::from_bytes(document.bytes().to_vec())
                .map_err(|error| self.member.unexpected_reply(error))
        };
        // A comparison matches only ids of its own type. The bounds of an index take in all.
        let mut find = target.find(if to.is_some() { limit } else { 1 });
        find.append(cstr!("hint"), rawdoc! { "_id": 1 });
        if let Some(from) = &from {
            // Nothing lies above MaxKey, and the server refuses a range that says so.
            if from.value().decode() == Ok(Decoded::MaxKey) {
                find.append(cstr!("filter"), raw(from.document())?);
            } else {
                find.append(cstr!("min"), raw(from.document())?);
            }
            // Only a range with an end is read twice, so this is never MaxKey.
            if from_is_copied {
                let others = DocumentBuf::of("_id", DocumentBuf::of("$ne", from.value()).view());
                find.append(cstr!("filter"), raw(others.view())?);
            }
        }
        if let Some(to) = &to {
            find.append(cstr!("max"), raw(to.document())?);
        }
        let reply = self.query(target, find).await?;
        let last = reply.documents().last().map(|last| Id::of(last?).ok_or(Malformed::Length)).transpose();
        let last = last.map_err(|error| self.member.unexpected_reply(error))?;
        Ok((Some(reply), Advance::Range { to, last }))
    }
}
