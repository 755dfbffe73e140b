//! Reads the next page of a sharded collection.

use super::keys::owned_by;
use super::ranges::read_keys;
use super::routing::Routing;
use crate::mongo::{Mongos, Reply};
use crate::snapshot::collections::ScanError;
use crate::snapshot::scan::by_ids::read_by_ids;
use crate::snapshot::scan::natural::read_natural;
use crate::snapshot::scan::scanner::{ServerScanner, Target};
use crate::state::{Layout, ShardedStep, Sharding};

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
        ShardedStep::RereadIds(mut ids) => {
            let wanted = routing.wanted_bounds(layout).await?;
            let owned = wanted.map(|bounds| owned_by(&layout.sharding.key, &bounds));
            ids.truncate(limit as usize);
            let (reply, read) = read_by_ids(scanner, target, &ids, owned).await?;
            ids.truncate(read);
            Ok((Some(reply), ShardedStep::RereadIds(ids)))
        }
    }
}
