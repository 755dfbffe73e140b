//! Reads the next page of a scan.

use std::time::Duration;

use bson::{RawDocumentBuf, cstr, rawdoc};
use tokio::time::Instant;

use super::natural::read_natural;
use super::scanner::{ServerScanner, Target};
use super::sharded::{confirm_sharding, read_sharded};
use crate::event::Timestamp;
use crate::failure::Result;
use crate::mongo::Reply;
use crate::raw::{Decoded, Document, DocumentBuf, Malformed};
use crate::snapshot::collections::{Page, ScanError};
use crate::state::{Advance, Id, Range, Step};

pub async fn read_page(
    scanner: &ServerScanner,
    name: &str,
    step: Step,
    time: Timestamp,
    limit: u32,
) -> Result<Page, ScanError> {
    let began = Instant::now();
    let target = Target { name, time, exact: true };
    let (reply, advance) = match step {
        Step::Natural(natural) => {
            let (reply, advanced) = read_natural(scanner, target, natural, None, limit).await?;
            (reply, Advance::Natural(advanced))
        }
        Step::Range { range, exact } => {
            confirm_sharding(scanner, target, None).await?;
            scanner
                .supervised(
                    time,
                    Duration::ZERO,
                    read_range(scanner, Target { exact, ..target }, range, limit),
                )
                .await?
        }
        Step::Sharded(layout, step) => {
            confirm_sharding(scanner, target, Some(&layout.sharding)).await?;
            let router = scanner.router.as_ref().ok_or(ScanError::Outdated)?;
            let (reply, advanced) = read_sharded(scanner, router, target, (&layout, step), limit).await?;
            (reply, Advance::Sharded(advanced))
        }
    };
    let documents = reply.as_ref().map_or(Ok(Vec::new()), Reply::shared_documents);
    let documents = documents.map_err(|error| scanner.server.unexpected_reply(error))?;
    Ok(Page { documents, advance, took: began.elapsed().saturating_sub(2 * scanner.round_trip) })
}

async fn read_range(
    scanner: &ServerScanner,
    target: Target<'_>,
    Range { from, from_is_read, to }: Range,
    limit: u32,
) -> Result<(Option<Reply>, Advance), ScanError> {
    let raw = |document: Document<'_>| {
        RawDocumentBuf::from_bytes(document.bytes().to_vec())
            .map_err(|error| scanner.server.unexpected_reply(error))
    };
    // A query's comparison matches only ids of its own type, while index bounds cover all types.
    let mut find = target.find(if to.is_some() { limit } else { 1 });
    find.append(cstr!("hint"), rawdoc! { "_id": 1 });
    if let Some(from) = &from {
        // Nothing lies above MaxKey, and the server refuses a range that says so.
        if from.value().decode() == Ok(Decoded::MaxKey) {
            find.append(cstr!("filter"), raw(from.document())?);
        } else {
            find.append(cstr!("min"), raw(from.document())?);
        }
        // Only a range with an end has a second page, so `from` is never MaxKey here.
        if from_is_read {
            let others = DocumentBuf::of("_id", DocumentBuf::of("$ne", from.value()).view());
            find.append(cstr!("filter"), raw(others.view())?);
        }
    }
    if let Some(to) = &to {
        find.append(cstr!("max"), raw(to.document())?);
    }
    let reply = scanner.query(target, find).await?;
    let last = reply.documents().last().map(|last| Id::of(last?).ok_or(Malformed::Length)).transpose();
    let last = last.map_err(|error| scanner.server.unexpected_reply(error))?;
    Ok((Some(reply), Advance::Range { to, last }))
}
