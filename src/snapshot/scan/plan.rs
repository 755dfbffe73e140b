//! Decides how a collection is scanned, and where the scan ends.

use std::time::Duration;

use bson::{cstr, rawdoc};

use super::natural::plan_natural;
use super::scanner::{ServerScanner, Target, ids_only, record_id};
use super::sharded::plan_sharded;
use crate::event::Timestamp;
use crate::mongo::Reply;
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
            let (target, expected) = (Target { name, time, exact: true }, scanner.server.count(name).await?);
            if let Some(router) = &scanner.router
                && let Some(plan) = plan_sharded(scanner, router, target, &options, expected).await?
            {
                return Ok(plan);
            }
            let mut scan = choose_scan(scanner, target, options, expected).await?;
            if let Scan::Ranges { shard_key, .. } = &mut scan {
                *shard_key = scanner.visible_shard_key(target).await?;
            }
            Ok(ScanPlan { scan, expected })
        })
        .await
}

async fn choose_scan(
    scanner: &ServerScanner,
    mut target: Target<'_>,
    ScanOptions { choice, ranges, reads_set_the_pace, .. }: ScanOptions,
    expected: u64,
) -> Result<Scan, ScanError> {
    let greatest = match by_id(scanner, target, -1, 1).await {
        Err(ScanError::Unavailable) if scanner.describe(target).await?.is_capped => {
            target.exact = false;
            by_id(scanner, target, -1, 1).await?
        }
        found => found?,
    };
    let Some(greatest) = scanner.each(&greatest, Id::of)?.pop() else { return Ok(Scan::of_nothing()) };
    if !target.exact {
        return Ok(Scan::by_ranges(vec![greatest], 1, false));
    }

    let first = scanner.each(&by_id(scanner, target, 1, PROBE_LENGTH).await?, |it| Some(record_id(it)))?;
    let is_large = first.len() == PROBE_LENGTH as usize;
    let in_natural_order = Option::<Vec<_>>::from_iter(first).is_some_and(|records| match choice {
        ScanChoice::Auto => {
            (reads_set_the_pace && expected > SMALL_COLLECTION)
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

async fn by_id(
    scanner: &ServerScanner,
    target: Target<'_>,
    direction: i32,
    limit: u32,
) -> Result<Reply, ScanError> {
    let mut find = ids_only(target.find(limit));
    find.append(cstr!("sort"), rawdoc! { "_id": direction });
    scanner.query(target, find).await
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
