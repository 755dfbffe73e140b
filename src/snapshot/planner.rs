//! Has a server plan the scan of each collection. The planning goes on in the background, beside the stream.

use std::collections::BTreeSet;
use std::sync::Arc;

use tracing::{info, warn};

use super::collections::{Collections, ScanOptions, ScanPlan};
use super::retry::{Attempt, ScanRetries};
use crate::code::Code;
use crate::config::{Framing, Settings, SnapshotSettings};
use crate::event::Timestamp;
use crate::failure::Result;
use crate::runtime::{BackgroundWork, LogThrottle};
use crate::state::{CollectionSnapshot, Scan, ScanChoice, Snapshots};

pub struct Planner {
    collections: Arc<dyn Collections>,
    settings: SnapshotSettings,
    prints_lines: bool,
    plans: BackgroundWork<Attempt<ScanPlan>>,
    /// The numbers of the snapshots whose plans are under way.
    planning: BTreeSet<u32>,
    logs_empty_collections: bool,
    throttle: LogThrottle,
}

impl Planner {
    pub fn new(settings: &Settings, collections: Arc<dyn Collections>, logs_empty_collections: bool) -> Self {
        let (settings, prints_lines) = (settings.snapshot, settings.framing() == Framing::Lines);
        let (plans, planning, throttle) = Default::default();
        Self { collections, settings, prints_lines, plans, planning, logs_empty_collections, throttle }
    }

    pub async fn any_planned(&mut self) {
        self.plans.any_done().await;
    }

    pub fn start_plans(&mut self, snapshots: &mut Snapshots, time: Timestamp, retries: &mut ScanRetries) {
        for snapshot in snapshots.running().to_vec() {
            if retries.has_lost_its_member(&snapshot) {
                warn!(
                    code = %Code::SnapshotRestarted,
                    ns = snapshot.name,
                    documents = snapshot.documents,
                    "the member that {} was read from in natural order is gone or has restarted, and no other has \
                     that order; its snapshot starts again by ranges, which repeats {} documents",
                    snapshot.namespace(),
                    snapshot.documents
                );
                snapshots.fall_back(snapshot.number);
                retries.forget(snapshot.number);
            }
            let Some(scanner) = self.collections.scanner() else {
                if self.throttle.is_due() {
                    info!(code = %Code::SnapshotWaitsForMember, "the snapshot waits for a member that it may read");
                }
                continue;
            };
            if snapshot.scan.is_none()
                && retries.is_ready_at(snapshot.number, time)
                && retries.is_near_the_head(time)
                && self.planning.insert(snapshot.number)
            {
                let needs_ranges = snapshot.fell_back || snapshot.only.is_some();
                let options =
                    self.options(if needs_ranges { ScanChoice::Ranges } else { self.settings.scan });
                self.plans.spawn(async move {
                    let outcome = scanner.plan(&snapshot.name, time, options).await;
                    Attempt::new(snapshot, &*scanner, outcome)
                });
            }
        }
    }

    fn options(&self, choice: ScanChoice) -> ScanOptions {
        let round_trip = self.collections.round_trip();
        ScanOptions {
            choice,
            ranges: self.settings.reads_at_once(round_trip),
            server_sets_the_pace: self.prints_lines && self.settings.rate.is_none() && !round_trip.is_far(),
        }
    }

    /// Returns the numbers of the snapshots that have been given a scan, each with the size of one of its documents.
    pub async fn take_plans(
        &mut self,
        snapshots: &mut Snapshots,
        retries: &mut ScanRetries,
    ) -> Result<Vec<(u32, Option<usize>)>> {
        let mut planned = Vec::new();
        for attempt in self.plans.take_done().await {
            let (number, address) = (attempt.number, attempt.address.clone());
            self.planning.remove(&number);
            if let Some(plan) = retries.unless_failed(attempt, snapshots)?
                && let Some(snapshot) = snapshots.snapshot(number)
            {
                if plan.expected > 0 || self.logs_empty_collections {
                    log_plan(snapshot, &plan, &address);
                }
                snapshots.plan(number, plan.scan, plan.expected);
                retries.forget(number);
                planned.push((number, plan.document_bytes));
            }
        }
        Ok(planned)
    }
}

fn log_plan(snapshot: &CollectionSnapshot, ScanPlan { scan, expected, .. }: &ScanPlan, address: &str) {
    let (how, server) = match scan {
        Scan::Natural(_) => ("in natural order", address),
        Scan::Ranges { .. } => ("by ranges of _id", address),
        Scan::Sharded(scan) if scan.layout.unmoved.is_some() => ("in natural order", "each of its shards"),
        Scan::Sharded(_) => ("by ranges of its shard key", address),
    };
    // The faster scan needs more privileges and can repeat documents, so only the user may choose it.
    let advice = match scan {
        Scan::Sharded(scan) if scan.layout.unmoved.is_none() && scan.layout.index.begins_with_hash() => {
            ". The key is hashed, which is very slow for a collection larger than the shards' caches: see \
             --snapshot-scan"
        }
        _ => "",
    };
    let (ns, namespace) = (&snapshot.name, snapshot.namespace());
    info!(
        code = %Code::SnapshotCollectionStarted,
        ns,
        member = address,
        expected,
        "taking a snapshot of {namespace} {how} from {server}; documents: about {expected}{advice}"
    );
    if matches!(scan, Scan::Ranges { exact: false, .. }) {
        warn!(
            code = %Code::SnapshotCapped,
            ns,
            "{namespace} is capped, and MongoDB before 8.0 cannot read that as of a time: a snapshot event may already \
             show changes that follow it"
        );
    }
}
