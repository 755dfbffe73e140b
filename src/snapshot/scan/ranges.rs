//! Reads the next page of a range of `_id`.

use bson::{RawDocumentBuf, cstr, rawdoc};
use bytes::Bytes;

use super::by_ids::read_by_ids;
use super::scanner::{ServerScanner, Target};
use crate::failure::Result;
use crate::raw::{Decoded, Document, DocumentBuf, Malformed};
use crate::snapshot::collections::ScanError;
use crate::state::{Advance, Id, Range};

pub async fn read_range(
    scanner: &ServerScanner,
    target: Target<'_>,
    range: Range,
    limit: u32,
) -> Result<(Vec<Bytes>, Advance), ScanError> {
    let malformed = |error| scanner.server.unexpected_reply(error);
    let id_of = |document: &Bytes| Id::of(Document::new(document)?).ok_or(Malformed::Length);
    let reply = scanner.query(target, find_in(scanner, target, &range, limit)?).await?;
    let mut documents = reply.shared_documents().map_err(malformed)?;
    let (to, last) = (range.to, documents.last().map(id_of).transpose().map_err(malformed)?);
    let Some(last) = last.clone().filter(|_| scanner.lone_router.is_some()) else {
        // A page that is not full ends its range, which spares a read that would find nothing.
        let may_have_more = documents.len() >= limit as usize || reply.is_cut_short();
        return Ok((documents, Advance::Range { to, last: last.filter(|_| may_have_more) }));
    };

    // Documents on different shards can have the same `_id`, and a page must not end between two such.
    while documents.pop_if(|document| id_of(document).is_ok_and(|id| id == last)).is_some() {}
    if !documents.is_empty() {
        return Ok((documents, Advance::RangeUpTo { to, next: last }));
    }
    let (reply, _) = read_by_ids(scanner, target, std::slice::from_ref(&last), None).await?;
    Ok((reply.shared_documents().map_err(malformed)?, Advance::Range { to, last: Some(last) }))
}

fn find_in(
    scanner: &ServerScanner,
    target: Target<'_>,
    Range { from, from_is_read, to }: &Range,
    limit: u32,
) -> Result<RawDocumentBuf> {
    let raw = |document: Document<'_>| {
        RawDocumentBuf::from_bytes(document.bytes().to_vec())
            .map_err(|error| scanner.server.unexpected_reply(error))
    };
    // A query's comparison matches only ids of its own type, while index bounds cover all types.
    let mut find = target.find_all(if to.is_some() { limit } else { 1 });
    find.append(cstr!("hint"), rawdoc! { "_id": 1 });
    if scanner.lone_router.is_some() {
        find.append(cstr!("sort"), rawdoc! { "_id": 1 });
    }
    if let Some(from) = from {
        // Nothing lies above MaxKey, and the server refuses a range that says so.
        if from.value().decode() == Ok(Decoded::MaxKey) {
            find.append(cstr!("filter"), raw(from.document())?);
        } else {
            find.append(cstr!("min"), raw(from.document())?);
        }
        // Only a range with an end has a second page, so `from` is never MaxKey here.
        if *from_is_read {
            let others = DocumentBuf::of("_id", DocumentBuf::of("$ne", from.value()).view());
            find.append(cstr!("filter"), raw(others.view())?);
        }
    }
    if let Some(to) = to {
        find.append(cstr!("max"), raw(to.document())?);
    }
    Ok(find)
}
