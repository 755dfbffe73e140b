//! Looks up the documents that a sweep would delete.

use super::by_ids::read_by_ids;
use super::scanner::{ServerScanner, Target};
use super::sharded::Routing;
use crate::event::Timestamp;
use crate::snapshot::collections::{FoundDocuments, ScanError};
use crate::state::Id;

pub async fn look_up(
    scanner: &ServerScanner,
    name: &str,
    ids: &[Id],
    time: Timestamp,
) -> Result<FoundDocuments, ScanError> {
    let target = Target { name, time, exact: true };
    let (reply, ids) = match read_by_ids(scanner, target, ids, None).await {
        // Before 8.0 a capped collection can be read only as it is now.
        Err(ScanError::Unavailable) if scanner.describe(target).await?.is_capped => {
            read_by_ids(scanner, Target { exact: false, ..target }, ids, None).await?
        }
        read => read?,
    };
    let documents = reply.shared_documents().map_err(|error| scanner.server.unexpected_reply(error))?;
    let shard_key = match &scanner.router {
        _ if documents.is_empty() => None,
        Some(router) => Routing::new(scanner, router, target).sharding().await?.map(|sharding| sharding.key),
        None => scanner.visible_shard_key(target).await?,
    };
    Ok(FoundDocuments { documents, ids, shard_key })
}
