//! A copy begins, is planned, may have to be planned again, and ends.

use std::time::Instant;

use tracing::{info, warn};

use super::round::Answer;
use super::{Copier, events};
use crate::code::Code;
use crate::event::{Change, Namespace, Timestamp};
use crate::failure::Result;
use crate::pipeline::outlet::Outlet;
use crate::snapshot::{CollectionCopy, Scan, ScanChoice, Snapshots};
use crate::source::snapshot::{Absence, Plan, Wishes};

impl Copier {
    /// The marker comes before the plan, so whatever the scan leaves out is inserted after the marker.
    pub(super) async fn begin_copies(&mut self, outlet: &mut Outlet<'_>, time: Timestamp) -> Result<()> {
        while outlet.snapshots.copies().len() < self.stream.settings.snapshot.parallelism.into()
            && let Some(name) = self.agenda.next_collection(&mut outlet.snapshots)?
        {
            let copy = outlet.snapshots.begin(name);
            self.mark(outlet, &copy, time, Change::SnapshotBegin).await?;
        }
        Ok(())
    }

    pub(super) fn start_plans(&mut self, snapshots: &mut Snapshots, time: Timestamp) {
        let settings = self.stream.settings.snapshot;
        for copy in snapshots.copies().to_vec() {
            if self.has_lost_its_member(&copy) {
                warn!(
                    code = %Code::SnapshotRestarted,
                    ns = copy.namespace().full_name(),
                    documents = copy.copied,
                    "the member that {} was read from in natural order is gone or has restarted, and no other has \
                     that order; copying it again by ranges, which repeats {} documents",
                    copy.namespace(),
                    copy.copied
                );
                snapshots.fall_back(copy.number);
                self.efforts.remove(&copy.number);
            }
            let Some(scanner) = self.members.best() else {
                if self.waiting.is_due() {
                    info!(
                        code = %Code::SnapshotWaitsForMember,
                        "the snapshot waits for a member that it may read"
                    );
                }
                continue;
            };
            if copy.scan.is_none()
                && self.efforts.entry(copy.number).or_default().is_ready_at(time)
                && self.is_near_the_head(time)
            {
                self.efforts.entry(copy.number).or_default().is_planning = true;
                let choice =
                    if copy.fell_back || copy.only.is_some() { ScanChoice::Ranges } else { settings.scan };
                let wishes = Wishes {
                    choice,
                    shards: (choice == ScanChoice::Natural).then(|| self.members.best_of_each_shard()),
                    ranges: settings.parallelism.into(),
                    reads_set_the_pace: self.stream.settings.kafka.is_none() && settings.rate.is_none(),
                };
                self.plans.spawn(async move {
                    let outcome = scanner.plan(&copy.name, time, wishes).await;
                    Answer::new(copy, &scanner, outcome)
                });
            }
        }
    }

    pub(super) fn take_plans(&mut self, snapshots: &mut Snapshots) -> Result<()> {
        for answer in self.plans.take_done() {
            let (number, address) = (answer.number, answer.address.clone());
            self.efforts.entry(number).or_default().is_planning = false;
            if let Some(plan) = self.unless_missed(answer, snapshots)?
                && let Some(copy) = snapshots.copy(number)
            {
                // Most units of a pool have no part in most collections.
                if plan.expected > 0 || self.topology.unit.is_none() {
                    announce(copy.namespace(), &plan, &address);
                }
                snapshots.plan(number, plan.scan, plan.expected);
                self.efforts.remove(&number);
            }
        }
        Ok(())
    }

    pub(super) async fn end_copies(
        &mut self,
        outlet: &mut Outlet<'_>,
        time: Timestamp,
        oldest_prepared: Option<Timestamp>,
    ) -> Result<()> {
        for copy in outlet.snapshots.copies().to_vec() {
            // A transaction that was open at the last read may yet turn out to have changed a shard key.
            let read_at = self.efforts.get(&copy.number).and_then(|effort| effort.read_at).or(self.horizon());
            let awaits_commit =
                copy.shard_key().is_some() && oldest_prepared.is_some() && oldest_prepared <= read_at;
            if copy.scan.as_ref().is_some_and(Scan::is_complete) && !awaits_commit {
                if copy.copied > 0 || self.topology.unit.is_none() {
                    info!(
                        code = %Code::SnapshotCollectionRead,
                        ns = copy.namespace().full_name(),
                        documents = copy.copied,
                        "read all of {}; documents: {}",
                        copy.namespace(),
                        copy.copied
                    );
                }
            } else if self.efforts.get(&copy.number).is_some_and(|effort| effort.trouble.is_gone_at(time)) {
                warn!(
                    code = %Code::SnapshotSkipped,
                    ns = copy.namespace().full_name(),
                    "{} is not copied: there is no longer a collection of that name",
                    copy.namespace()
                );
            } else {
                continue;
            }
            outlet.snapshots.end(copy.number);
            self.mark(outlet, &copy, time, Change::SnapshotEnd).await?;
        }
        Ok(())
    }

    fn has_lost_its_member(&mut self, copy: &CollectionCopy) -> bool {
        let trouble = &mut self.efforts.entry(copy.number).or_default().trouble;
        copy.scan.iter().flat_map(Scan::naturals).any(|natural| {
            match self.members.running(&natural.process) {
                Ok(_) => false,
                Err(Absence::ForNow) => trouble.has_waited_enough_for_member(copy.copied, Instant::now()),
                Err(Absence::ForGood) => true,
            }
        })
    }

    async fn mark(
        &self,
        outlet: &mut Outlet<'_>,
        copy: &CollectionCopy,
        time: Timestamp,
        marker: Change<'_>,
    ) -> Result<()> {
        if self.stream.settings.snapshot.markers {
            events::publish_marker(outlet, copy, time, marker).await
        } else {
            Ok(())
        }
    }
}

/// A copy may have become owed under other settings. It goes before it is listed, which the account may not be allowed.
pub(super) fn give_up_unpublished(outlet: &mut Outlet<'_>) {
    let gives_up = |outlet: &mut Outlet<'_>, name: &str| {
        let namespace = Namespace::parse(name.as_bytes());
        let is_unpublished = !outlet.publishes_inserts(namespace);
        if is_unpublished {
            warn!(
                code = %Code::SnapshotAbandoned,
                ns = namespace.full_name(),
                "the copy of {namespace} is given up, as its inserts are no longer published"
            );
            outlet.snapshots.note_drop(name);
        }
        is_unpublished
    };
    for name in Vec::from_iter(outlet.snapshots.copies().iter().map(|copy| copy.name.clone())) {
        gives_up(outlet, &name);
    }
    while let Some(name) = outlet.snapshots.next_job().and_then(|job| job.wanted.name()).map(str::to_owned)
        && gives_up(outlet, &name)
    {}
}

fn announce(namespace: Namespace<'_>, Plan { scan, expected }: &Plan, address: &str) {
    let (how, source) = match scan {
        Scan::Natural(_) => ("in natural order", address),
        Scan::Ranges { .. } => ("by ranges of _id", address),
        Scan::Sharded(scan) if scan.layout.unmoved.is_some() => ("in natural order", "each of its shards"),
        Scan::Sharded(_) => ("by ranges of its shard key", address),
    };
    info!(
        code = %Code::SnapshotCollectionStarted,
        ns = namespace.full_name(),
        expected,
        "copying {namespace} {how} from {source}; documents: about {expected}"
    );
    if matches!(scan, Scan::Ranges { exact: false, .. }) {
        warn!(
            code = %Code::SnapshotCapped,
            ns = namespace.full_name(),
            "{namespace} is capped, and MongoDB before 8.0 cannot read that as of a time: a copy may already show \
             changes that follow it"
        );
    }
}
