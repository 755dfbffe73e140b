//! Reads the next page of a sharded collection.

use bson::{RawDocumentBuf, cstr, rawbson, rawdoc};

use super::keys::{owned_by, raw};
use super::ranges::read_keys;
use super::routing::Routing;
use crate::mongo::{Mongos, Reply};
use crate::raw::{DocumentBuf, Value};
use crate::snapshot::collections::ScanError;
use crate::snapshot::scan::natural::read_natural;
use crate::snapshot::scan::scanner::{ServerScanner, Target, matching};
use crate::state::{Id, Layout, ShardedStep, Sharding};

/// Returns `Outdated` if the sharding has changed since the plan, or if an unsharded collection has left this task's
/// shard.
pub async fn confirm_sharding(
    scanner: &ServerScanner,
    target: Target<'_>,
    planned: Option<&Sharding>,
) -> Result<(), ScanError> {
    let Some(router) = &scanner.router else { return Ok(()) };
    let routing = Routing::new(scanner, router, target);
    let holds =
        routing.sharding().await?.as_ref() == planned && (planned.is_some() || routing.is_wanted().await?);
    if holds { Ok(()) } else { Err(ScanError::Outdated) }
}

pub async fn read_sharded(
    scanner: &ServerScanner,
    router: &Mongos,
    target: Target<'_>,
    (layout, step): (&Layout, ShardedStep),
    limit: u32,
) -> Result<(Option<Reply>, ShardedStep), ScanError> {
    let routing = Routing::new(scanner, router, target);
    match step {
        ShardedStep::Direct { shard, natural } => {
            let owned = owned_by(&layout.sharding.key, &routing.unmoved_bounds(layout, &shard).await?);
            let (reply, natural) = read_natural(scanner, target, natural, Some(owned), limit).await?;
            Ok((reply, ShardedStep::Direct { shard, natural }))
        }
        ShardedStep::Range(range) => {
            let (reply, range) = read_keys(scanner, routing, layout, range, limit).await?;
            Ok((reply, ShardedStep::Range(range)))
        }
        ShardedStep::RereadIds(ids) => {
            let wanted = routing.wanted_bounds(layout).await?;
            reread_ids(
                scanner,
                target,
                ids,
                wanted.map(|bounds| owned_by(&layout.sharding.key, &bounds)),
                limit,
            )
            .await
        }
    }
}

async fn reread_ids(
    scanner: &ServerScanner,
    target: Target<'_>,
    mut ids: Vec<Id>,
    wanted: Option<RawDocumentBuf>,
    limit: u32,
) -> Result<(Option<Reply>, ShardedStep), ScanError> {
    ids.truncate(limit as usize);
    while !ids.is_empty() {
        let list = DocumentBuf::list(ids.iter().map(Id::value));
        let mut find = target.find_all(i32::MAX as u32 - 1);
        let mut filter = rawdoc! { "_id": raw(&DocumentBuf::of("$in", Value::array(list.view()))) };
        match wanted.clone() {
            Some(wanted) => {
                filter.append(cstr!("$and"), rawbson!([wanted]));
                matching(&mut find, filter);
            }
            None => find.append(cstr!("filter"), filter),
        }
        let reply = scanner.query(target, find).await?;
        if !reply.is_cut_short() {
            return Ok((Some(reply), ShardedStep::RereadIds(ids)));
        }
        ids.truncate(ids.len() / 2);
    }
    Err(scanner
        .server
        .unexpected_reply("the documents with one _id add up to more than one reply holds")
        .into())
}
