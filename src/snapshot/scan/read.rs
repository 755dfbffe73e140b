//! Reads the next documents of a scan.

use std::time::Duration;

use bson::{RawDocumentBuf, cstr, rawdoc};
use tokio::time::Instant;

use super::scanner::{ServerScanner, Target, ids_only, matching, record_id};
use crate::event::Timestamp;
use crate::failure::Result;
use crate::mongo::Reply;
use crate::raw::{Decoded, Document, DocumentBuf, Malformed, Value};
use crate::snapshot::collections::{Page, ScanError};
use crate::state::{Advance, Id, Natural, Range, Step};

const RECORDS_A_SEEK: u32 = 20_000;

/// No other member can stand in during a natural scan, so it is worth a longer wait.
const NATURAL_LAG_LIMIT: Duration = Duration::from_secs(3);

impl ServerScanner {
    pub async fn read_page(
        &self,
        name: &str,
        step: Step,
        time: Timestamp,
        limit: u32,
    ) -> Result<Page, ScanError> {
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
            Step::Sharded(layout, step) => {
                self.confirm_sharding(target, Some(&layout.sharding)).await?;
                let router = self.router.as_ref().ok_or(ScanError::Outdated)?;
                let (reply, further) = self.read_sharded(router, target, (&layout, step), limit).await?;
                (reply, Advance::Sharded(further))
            }
        };
        let documents = reply.as_ref().map_or(Ok(Vec::new()), Reply::shared_documents);
        let documents = documents.map_err(|error| self.server.unexpected_reply(error))?;
        Ok(Page { documents, advance, took: began.elapsed().saturating_sub(2 * self.round_trip) })
    }

    /// `wanted` is a filter.
    pub(super) async fn read_natural(
        &self,
        target: Target<'_>,
        natural: Natural,
        wanted: Option<RawDocumentBuf>,
        limit: u32,
    ) -> Result<(Option<Reply>, Natural), ScanError> {
        let mut find =
            if natural.is_seeking() { ids_only(target.find(RECORDS_A_SEEK)) } else { target.find(limit) };
        if let Some(wanted) = wanted.filter(|_| !natural.is_seeking()) {
            matching(&mut find, wanted);
        }
        find.append(cstr!("hint"), rawdoc! { "$natural": 1 });
        find.append(cstr!("$_requestResumeToken"), true);
        if let Some(resume_after) = natural.resume_after() {
            find.append(cstr!("$_resumeAfter"), rawdoc! { "$recordId": resume_after });
        }
        let read = async {
            let answer = self.query(target, find).await;
            // Before 8.0 another process would take the record id without complaint.
            self.confirm_process(&natural.process).await?;
            answer
        };
        Ok(match self.supervised(target.time, NATURAL_LAG_LIMIT, read).await {
            Err(ScanError::RecordDeleted) if natural.resume_after().is_some() => {
                (None, natural.without_resume_record())
            }
            Err(miss) => return Err(miss),
            Ok(reply) if natural.is_seeking() => (None, natural.after_seek(&self.each(&reply, record_id)?)),
            Ok(reply) => {
                let token = reply.resume_token();
                if token.is_none() && !reply.is_empty() {
                    return Err(self.server.unexpected_reply("it gives no place to go on from").into());
                }
                let further = natural.after_read(token.and_then(Value::as_document).and_then(record_id));
                (Some(reply), further)
            }
        })
    }

    async fn read_range(
        &self,
        target: Target<'_>,
        Range { from, from_is_read, to }: Range,
        limit: u32,
    ) -> Result<(Option<Reply>, Advance), ScanError> {
        let raw = |document: Document<'_>| {
            RawDocumentBuf::from_bytes(document.bytes().to_vec())
                .map_err(|error| self.server.unexpected_reply(error))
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
            if from_is_read {
                let others = DocumentBuf::of("_id", DocumentBuf::of("$ne", from.value()).view());
                find.append(cstr!("filter"), raw(others.view())?);
            }
        }
        if let Some(to) = &to {
            find.append(cstr!("max"), raw(to.document())?);
        }
        let reply = self.query(target, find).await?;
        let last = reply.documents().last().map(|last| Id::of(last?).ok_or(Malformed::Length)).transpose();
        let last = last.map_err(|error| self.server.unexpected_reply(error))?;
        Ok((Some(reply), Advance::Range { to, last }))
    }
}
