//! Reads the next page of a scan.

use std::time::Duration;

use tokio::time::Instant;

use super::natural::read_natural;
use super::ranges::read_range;
use super::scanner::{ServerScanner, Target};
use super::sharded::{confirm_sharding, read_sharded};
use crate::event::Timestamp;
use crate::failure::Result;
use crate::mongo::Reply;
use crate::snapshot::collections::{Page, ScanError};
use crate::state::{Advance, Step};

pub async fn read_page(
    scanner: &ServerScanner,
    name: &str,
    step: Step,
    time: Timestamp,
    limit: u32,
) -> Result<Page, ScanError> {
    let began = Instant::now();
    let target = Target { name, time, exact: true };
    let documents_of = |reply: Option<Reply>| {
        let documents = reply.as_ref().map_or(Ok(Vec::new()), Reply::shared_documents);
        documents.map_err(|error| scanner.server.unexpected_reply(error))
    };
    let (documents, advance) = match step {
        Step::Natural(natural) => {
            let (reply, advanced) = read_natural(scanner, target, natural, None, limit).await?;
            (documents_of(reply)?, Advance::Natural(advanced))
        }
        Step::Range { range, exact, across_shards } => {
            // A scan that was planned through `mongos` alone goes on so, also once the stream reads the shards' oplogs.
            let through_mongos = across_shards.then(|| scanner.through_mongos_alone());
            let scanner = through_mongos.as_ref().unwrap_or(scanner);
            confirm_sharding(scanner, target, None).await?;
            let read = read_range(scanner, Target { exact, ..target }, range, limit);
            scanner.supervised(time, Duration::ZERO, read).await?
        }
        Step::Sharded(layout, step) => {
            confirm_sharding(scanner, target, Some(&layout.sharding)).await?;
            let router = scanner.router.as_ref().ok_or(ScanError::Outdated)?;
            let (reply, advanced) = read_sharded(scanner, router, target, (&layout, step), limit).await?;
            (documents_of(reply)?, Advance::Sharded(advanced))
        }
    };
    Ok(Page { documents, advance, took: began.elapsed().saturating_sub(2 * scanner.round_trip) })
}
