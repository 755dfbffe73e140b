//! Decides how a collection is scanned, and where the scan ends.

use std::time::Duration;

use bson::{cstr, rawdoc};

use super::natural::plan_natural;
use super::scanner::{ServerScanner, Target, ids_only, record_id};
use super::sharded::plan_sharded;
use crate::event::Timestamp;
use crate::raw::Document;
use crate::snapshot::collections::{ScanError, ScanOptions, ScanPlan};
use crate::state::{Id, Scan, ScanChoice, is_scattered};

/// How many of the first ids are read to see whether the index follows the order on disk. A smaller collection is not
/// split into ranges.
const PROBE_LENGTH: u32 = 1000;
const SAMPLES_PER_RANGE: usize = 32;
/// The boundaries of the ranges are stored in every checkpoint, so a large `_id` is not used as one.
const MAX_BOUNDARY_BYTES: usize = 1024;
/// A collection of up to this many documents is read quickly by either kind of scan.
const SMALL_COLLECTION: u64 = 100_000;

/// The scan takes in every document that exists at `time`.
pub async fn plan_scan(
    scanner: &ServerScanner,
    name: &str,
    time: Timestamp,
    options: ScanOptions,
) -> Result<ScanPlan, ScanError> {
    scanner
        .supervised(time, Duration::ZERO, async {
            let target = Target { name, time, exact: true };
            if let Some(router) = &scanner.router
                && let expected = scanner.server.count(name).await?
                && let Some(plan) = plan_sharded(scanner, router, target, &options, expected).await?
            {
                return Ok(plan);
            }
            let mut plan = plan_unsharded(scanner, target, options).await?;
            if let Scan::Ranges { shard_key, .. } = &mut plan.scan {
                *shard_key = scanner.visible_shard_key(target).await?;
            }
            Ok(plan)
        })
        .await
}

async fn plan_unsharded(
    scanner: &ServerScanner,
    mut target: Target<'_>,
    options: ScanOptions,
) -> Result<ScanPlan, ScanError> {
    // For a small collection on a distant server, round trips are all that a snapshot costs.
    let (expected, greatest, first) = tokio::join!(biased; scanner.server.count(target.name), greatest_id(scanner, target), first_records(scanner, target));
    let expected = expected?;
    let greatest = match greatest {
        Err(ScanError::Unavailable) if scanner.describe(target).await?.is_capped => {
            target.exact = false;
            greatest_id(scanner, target).await?
        }
        found => found?,
    };
    let document_bytes = greatest.as_ref().map(|&(_, bytes)| bytes);
    let scan = match greatest {
        None => Scan::of_nothing(),
        Some((greatest, _)) if !target.exact => Scan::by_ranges(vec![greatest], 1, false),
        Some((greatest, _)) => choose_scan(scanner, target, options, expected, first?, greatest).await?,
    };
    Ok(ScanPlan { scan, expected, document_bytes })
}

async fn choose_scan(
    scanner: &ServerScanner,
    target: Target<'_>,
    ScanOptions { choice, ranges, server_sets_the_pace }: ScanOptions,
    expected: u64,
    first: Vec<Option<i64>>,
    greatest: Id,
) -> Result<Scan, ScanError> {
    let is_large = first.len() == PROBE_LENGTH as usize;
    let in_natural_order = Option::<Vec<_>>::from_iter(first).is_some_and(|records| match choice {
        ScanChoice::Auto => {
            (server_sets_the_pace && expected > SMALL_COLLECTION)
                || is_scattered(&records)
                || greatest.value().size() > MAX_BOUNDARY_BYTES
        }
        choice => choice == ScanChoice::Natural,
    });
    if let Some(process) = scanner.process.filter(|_| in_natural_order) {
        return plan_natural(scanner, target, process.to_hex()).await.map(Scan::Natural);
    }
    let mut ids = if is_large && ranges > 1 {
        sample(scanner, target, ranges * SAMPLES_PER_RANGE).await?
    } else {
        Vec::new()
    };
    ids.retain(|id| id.value().size() <= MAX_BOUNDARY_BYTES);
    ids.push(greatest);
    Ok(Scan::by_ranges(ids, ranges, true))
}

/// With the size of its document.
async fn greatest_id(scanner: &ServerScanner, target: Target<'_>) -> Result<Option<(Id, usize)>, ScanError> {
    let mut find = target.find(1);
    find.append(cstr!("projection"), rawdoc! { "_id": 1, "bytes": { "$bsonSize": "$$ROOT" } });
    find.append(cstr!("sort"), rawdoc! { "_id": -1 });
    let id_and_size = |it: Document<'_>| Some((Id::of(it)?, it.at(b"bytes")?.as_integer()?.try_into().ok()?));
    Ok(scanner.each(&scanner.query(target, find).await?, id_and_size)?.pop())
}

/// The [`record_id`] of each document with one of the lowest ids.
async fn first_records(scanner: &ServerScanner, target: Target<'_>) -> Result<Vec<Option<i64>>, ScanError> {
    let mut find = ids_only(target.find(PROBE_LENGTH));
    find.append(cstr!("sort"), rawdoc! { "_id": 1 });
    Ok(scanner.each(&scanner.query(target, find).await?, |it| Some(record_id(it)))?)
}

/// A sorted random sample of ids. The server sorts them, because only the server knows the collation.
async fn sample(scanner: &ServerScanner, target: Target<'_>, size: usize) -> Result<Vec<Id>, ScanError> {
    let aggregate = rawdoc! {
        "aggregate": target.collection(),
        "pipeline": [{ "$sample": { "size": size as i64 } }, { "$project": { "_id": 1 } }, { "$sort": { "_id": 1 } }],
        "allowDiskUse": true,
        "cursor": { "batchSize": size as i64 + 1 },
    };
    Ok(scanner.each(&scanner.query(target, aggregate).await?, Id::of)?)
}
