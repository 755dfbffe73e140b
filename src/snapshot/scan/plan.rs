//! Decides how a collection is scanned, and where the scan ends.

use std::time::Duration;

use bson::{cstr, rawdoc};

use super::scanner::{ServerScanner, Target, ids_only, record_id};
use crate::event::Timestamp;
use crate::mongo::Reply;
use crate::snapshot::collections::{ScanError, ScanOptions, ScanPlan};
use crate::state::{Id, Natural, Scan, ScanChoice, is_scattered};

/// How many of the first ids show whether the index follows the order on disk. No fewer are worth cutting up.
const PROBE_LENGTH: u32 = 1000;
const SAMPLES_A_RANGE: usize = 32;
/// Each cut is in every checkpoint.
const MAX_CUT_BYTES: usize = 1024;
/// No more than this many documents are soon copied, whichever the scan.
const QUICKLY_COPIED: u64 = 100_000;

impl ServerScanner {
    /// The scan takes in every document that exists at `time`.
    pub async fn plan_scan(
        &self,
        name: &str,
        time: Timestamp,
        options: ScanOptions,
    ) -> Result<ScanPlan, ScanError> {
        self.supervised(time, Duration::ZERO, async {
            let (target, expected) = (Target { name, time, exact: true }, self.server.count(name).await?);
            if let Some(router) = &self.router
                && let Some(plan) = self.plan_sharded(router, target, &options, expected).await?
            {
                return Ok(plan);
            }
            Ok(ScanPlan { scan: self.choose_scan(target, options, expected).await?, expected })
        })
        .await
    }

    async fn choose_scan(
        &self,
        mut target: Target<'_>,
        ScanOptions { choice, ranges, reads_set_the_pace, .. }: ScanOptions,
        expected: u64,
    ) -> Result<Scan, ScanError> {
        let greatest = match self.by_id(target, -1, 1).await {
            Err(ScanError::Unavailable) if self.describe(target).await?.is_capped => {
                target.exact = false;
                self.by_id(target, -1, 1).await?
            }
            found => found?,
        };
        let Some(greatest) = self.each(&greatest, Id::of)?.pop() else { return Ok(Scan::of_nothing()) };
        if !target.exact {
            return Ok(Scan::by_ranges(vec![greatest], 1, false));
        }

        let first = self.each(&self.by_id(target, 1, PROBE_LENGTH).await?, |it| Some(record_id(it)))?;
        let is_large = first.len() == PROBE_LENGTH as usize;
        let in_natural_order = Option::<Vec<_>>::from_iter(first).is_some_and(|records| match choice {
            ScanChoice::Auto => {
                (reads_set_the_pace && expected > QUICKLY_COPIED)
                    || is_scattered(&records)
                    || greatest.value().size() > MAX_CUT_BYTES
            }
            choice => choice == ScanChoice::Natural,
        });
        if let Some(process) = self.process.filter(|_| in_natural_order) {
            return self.natural(target, process.to_hex()).await.map(Scan::Natural);
        }
        let mut ids = if is_large && ranges > 1 {
            self.sample(target, ranges * SAMPLES_A_RANGE).await?
        } else {
            Vec::new()
        };
        ids.retain(|id| id.value().size() <= MAX_CUT_BYTES);
        ids.push(greatest);
        Ok(Scan::by_ranges(ids, ranges, true))
    }

    async fn by_id(&self, target: Target<'_>, direction: i32, limit: u32) -> Result<Reply, ScanError> {
        let mut find = ids_only(target.find(limit));
        find.append(cstr!("sort"), rawdoc! { "_id": direction });
        self.query(target, find).await
    }

    pub(super) async fn natural(&self, target: Target<'_>, process: String) -> Result<Natural, ScanError> {
        let mut find = ids_only(target.find(1));
        find.append(cstr!("hint"), rawdoc! { "$natural": -1 });
        let last = self.each(&self.query(target, find).await?, record_id)?.pop();
        self.confirm_process(&process).await?;
        Ok(Natural::new(process, last.unwrap_or(0)))
    }

    /// The server sorts them, as only it knows the collation.
    async fn sample(&self, target: Target<'_>, size: usize) -> Result<Vec<Id>, ScanError> {
        let aggregate = rawdoc! {
            "aggregate": target.collection(),
            "pipeline": [{ "$sample": { "size": size as i64 } }, { "$project": { "_id": 1 } }, { "$sort": { "_id": 1 } }],
            "allowDiskUse": true,
            "cursor": { "batchSize": size as i64 + 1 },
        };
        Ok(self.each(&self.query(target, aggregate).await?, Id::of)?)
    }
}
