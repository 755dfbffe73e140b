//! Reads a range of shard keys through `mongos`.
//!
//! Many documents can have the same shard key, and their order changes when their chunk migrates. So a page ends
//! between two keys, and a probe of the index finds that end first.

use bson::{RawDocumentBuf, cstr, rawdoc};

use super::keys::{between, differs_from, duplicate_key_order, in_index, is_hashed, may_be_same, raw};
use super::routing::Routing;
use crate::mongo::Reply;
use crate::raw::{Document, DocumentBuf, Value};
use crate::snapshot::collections::ScanError;
use crate::snapshot::scan::scanner::{ServerScanner, Target};
use crate::state::{DuplicateKeys, Key, KeyRange, Layout};

pub async fn read_keys(
    scanner: &ServerScanner,
    routing: Routing<'_>,
    layout: &Layout,
    mut range: KeyRange,
    limit: u32,
) -> Result<(Option<Reply>, KeyRange), ScanError> {
    let target = routing.target;
    let chunk_end = match range.chunk_end.clone() {
        Some(end) => end,
        None => {
            let Some([from, end]) = routing.next_chunk(layout, &range).await? else {
                return Ok((None, KeyRange { from: range.to.clone(), ..range }));
            };
            range.from = from;
            // The greatest key is read now and not in the plan, because only from now on is a document reread if its
            // key rises past it.
            if range.greatest.is_none() && range.to.is_top() {
                range.greatest = greatest_key(scanner, target, &layout.index).await?;
            }
            end
        }
    };
    let (to, greatest, was_top) = (range.to.clone(), range.greatest.clone(), range.from.is_top());
    let past = |end: Key| {
        let top_is_left =
            end.is_top() && !was_top && !layout.sharding.key.fields().any(|(_, how)| is_hashed(how));
        KeyRange {
            chunk_end: (end != chunk_end || top_is_left).then(|| chunk_end.clone()),
            duplicates: top_is_left.then(|| DuplicateKeys { end: end.clone(), after: None }),
            from: end,
            to: to.clone(),
            greatest: greatest.clone(),
        }
    };

    let DuplicateKeys { end, after } = match range.duplicates.take() {
        Some(duplicates) => duplicates,
        None => {
            let (end, is_one_key) = find_end(scanner, target, layout, &range, &chunk_end, limit).await?;
            if !is_one_key {
                let mut find = target.find_all(limit + 1);
                between(&mut find, layout, &range, &end, None);
                let reply = scanner.query(target, find).await?;
                // The documents may be too large for one reply, or the chunk may have been split among shards.
                if !reply.is_cut_short() && reply.documents().count() <= limit as usize {
                    return Ok((Some(reply), past(end)));
                }
            }
            DuplicateKeys { end, after: None }
        }
    };

    let (sort, condition) = duplicate_key_order(&layout.sharding.key, after.as_ref());
    let mut find = target.find_all(limit);
    between(&mut find, layout, &range, &end, condition);
    find.append(cstr!("sort"), sort);
    find.append(cstr!("allowDiskUse"), true);
    let reply = scanner.query(target, find).await?;
    let mut keys = scanner.each(&reply, |document| Some(Key(layout.sharding.key.document_key(document))))?;
    let advanced = if reply.is_cut_short() || keys.len() == limit as usize {
        KeyRange {
            chunk_end: Some(chunk_end),
            duplicates: Some(DuplicateKeys { end, after: keys.pop().or(after) }),
            ..range
        }
    } else {
        past(end)
    };
    Ok((Some(reply), advanced))
}

/// The first field of the greatest key in the index, or `None` if that field is hashed.
async fn greatest_key(
    scanner: &ServerScanner,
    target: Target<'_>,
    index: &Key,
) -> Result<Option<Key>, ScanError> {
    let Some(name) = index.names().next().filter(|_| !index.begins_with_hash()) else { return Ok(None) };
    let (mut find, mut descending) = (target.find(1), DocumentBuf::default());
    descending.push_int64(name, -1);
    find.append(cstr!("sort"), raw(&descending));
    find.append(cstr!("hint"), raw(&index.0));
    find.append(cstr!("collation"), rawdoc! { "locale": "simple" });
    let first_field = |document: Document<'_>| {
        let mut key = DocumentBuf::default();
        key.push(name, document.at(name).unwrap_or(Value::NULL));
        Some(Key(key))
    };
    Ok(scanner.each(&scanner.query(target, find).await?, first_field)?.pop())
}

/// Returns the key at which a page of about `limit` documents ends, and whether the page covers only its first key. In
/// that case the key may have more than `limit` documents.
async fn find_end(
    scanner: &ServerScanner,
    target: Target<'_>,
    layout: &Layout,
    range: &KeyRange,
    to: &Key,
    limit: u32,
) -> Result<(Key, bool), ScanError> {
    let from = in_index(&layout.index, &range.from);
    let key_after = async |skip: u32, condition: Option<RawDocumentBuf>| {
        // mongos may do the skipping itself, and then fetches a batch at a time.
        let mut find = rawdoc! { "find": target.collection(), "limit": 1, "batchSize": i64::from(skip) + 1 };
        between(&mut find, layout, range, to, condition);
        find.append(cstr!("skip"), i64::from(skip));
        // A clustered collection gives no key for `_id`.
        if layout.index.names().eq([b"_id"]) && !layout.index.begins_with_hash() {
            find.append(cstr!("projection"), rawdoc! { "_id": 1 });
        } else {
            find.append(cstr!("returnKey"), true);
        }
        let reply = scanner.query(target, find).await?;
        Ok::<_, ScanError>(scanner.each(&reply, |key| Some(Key(key.into())))?.pop())
    };
    match key_after(limit, None).await? {
        Some(end) if may_be_same(&end, &from) => {
            let next = key_after(0, Some(differs_from(&layout.index, &from))).await?;
            Ok((next.unwrap_or_else(|| to.clone()), true))
        }
        end => Ok((end.unwrap_or_else(|| to.clone()), false)),
    }
}
