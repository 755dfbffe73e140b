//! Turns jobs into the names of collections. The listing goes on in the background, beside the stream.

use std::collections::VecDeque;
use std::sync::Arc;

use futures_util::future::{FutureExt, OptionFuture};
use tokio::time::{Instant, sleep_until};
use tracing::warn;

use super::collections::{Collections, Listing};
use crate::code::Code;
use crate::config::Settings;
use crate::event::{Collection, Namespace, Timestamp};
use crate::failure::{Failure, Result};
use crate::runtime::{BackgroundWork, Faults};
use crate::state::{CollectionSelector, Job, SnapshotPurpose, Snapshots, SweepCause, Sweeps};

pub struct JobScheduler {
    settings: Arc<Settings>,
    collections: Arc<dyn Collections>,
    faults: Faults,
    listings: BackgroundWork<Result<Listed>>,
    is_listing: bool,
    current: Option<ListedJob>,
    /// No snapshot goes on until the watermark is here. An earlier session may have published changes up to this time,
    /// which a page must not undo. And before this time, a listed name may stand for another collection.
    earliest_time: Option<Timestamp>,
    /// No listing begins before this, so that its time is also past every change that a replaced daemon may deliver.
    overlap_ends: Option<Instant>,
}

struct Listed {
    /// `None` if only the time was asked for.
    job: Option<ListedJob>,
    time: Timestamp,
}

struct ListedJob {
    number: u32,
    /// Those that it has yet to begin. A failure stops the stream only if the job is still pending at the listing's
    /// time, since the oplog may already hold the drop that ends the job.
    collections: Result<VecDeque<Collection>>,
}

impl JobScheduler {
    pub fn new(
        settings: Arc<Settings>,
        collections: Arc<dyn Collections>,
        faults: Faults,
        overlap_ends: Option<Instant>,
    ) -> Self {
        let listings = BackgroundWork::default();
        Self {
            settings,
            collections,
            faults,
            listings,
            is_listing: false,
            current: None,
            earliest_time: None,
            overlap_ends,
        }
    }

    pub async fn any_listed(&mut self) {
        self.listings.any_done().await;
    }

    pub fn earliest_time(&self) -> Option<Timestamp> {
        self.earliest_time
    }

    pub fn allows_reads_at(&self, time: Timestamp) -> bool {
        self.earliest_time.is_some_and(|earliest| earliest <= time)
    }

    /// Takes in a listing that has ended, and starts the one that is needed next.
    pub async fn poll(&mut self, snapshots: &Snapshots, watermark: Timestamp) -> Result<()> {
        for listed in self.listings.take_done().await {
            let Listed { job, time } = listed?;
            (self.current, self.is_listing) = (job, false);
            self.earliest_time = self.earliest_time.max(Some(time));
        }
        let listed = self.current.as_ref().map(|job| job.number);
        let unlisted = snapshots.next_job().filter(|job| listed != Some(job.number)).cloned();
        if !self.is_listing && (unlisted.is_some() || (snapshots.is_busy() && self.earliest_time.is_none())) {
            self.is_listing = true;
            let listing = list(Arc::clone(&self.collections), unlisted, watermark, self.faults.clone());
            let overlap = OptionFuture::from(self.overlap_ends.map(sleep_until));
            self.listings.spawn(overlap.then(|_| listing));
        }
        Ok(())
    }

    /// The next collection to begin. If a snapshot of it is running already, that one must finish first. A job that has
    /// begun its last collection leaves its sweep in `sweeps`.
    pub fn next_collection(
        &mut self,
        snapshots: &mut Snapshots,
        sweeps: &mut Sweeps,
    ) -> Result<Option<String>> {
        let Some(ListedJob { number, collections }) = &mut self.current else { return Ok(None) };
        let Some(job) = snapshots.next_job_mut().filter(|job| job.number == *number) else { return Ok(None) };
        // A record from before the listing does not show that its document exists. The drop of its collection may lie in
        // history that another shard has lost.
        if !job.has_begun() {
            job.since = job.since.map(|since| since.max(self.earliest_time.unwrap_or(since)));
        }
        let job = job.clone();
        let collections = collections.as_mut().map_err(|failure| failure.clone())?;
        while let Some(collection) = collections.front() {
            if job.wants(&collection.name) {
                let plan = self.settings.rules.plan(collection.namespace());
                // A topic without deletes is a log of messages. New rules are no reason to repeat those.
                let is_spared = job.purpose == SnapshotPurpose::Reshape && !plan.keeps("delete");
                let spared = "it has no deletes, so its new rule applies only to changes from now on";
                match reason_to_skip(&self.settings, collection).or(is_spared.then_some(spared)) {
                    Some(reason) => warn!(
                        code = %Code::SnapshotSkipped,
                        ns = collection.name,
                        "{} gets no snapshot: {reason}",
                        collection.namespace()
                    ),
                    None if snapshots.running().iter().any(|it| it.name == collection.name) => {
                        return Ok(None);
                    }
                    None => {
                        plan.check_collation(collection, false)?;
                        if let (CollectionSelector::OfShard(_), Some(since)) = (&job.selector, job.since) {
                            let selector = CollectionSelector::Named(collection.name.clone());
                            sweeps.owe(selector, SweepCause::Snapshot, since);
                        }
                        return Ok(collections.pop_front().map(|collection| collection.name));
                    }
                }
            }
            collections.pop_front();
        }
        // A job for one collection that has not found it follows a drop, which owes any sweep itself.
        if let Some(job) =
            snapshots.close_job().filter(|job| job.selector.name().is_none() || job.has_begun())
            && let Some(since) = job.since.filter(|_| job.owes_sweep())
        {
            sweeps.owe(job.selector, SweepCause::Snapshot, since);
        }
        Ok(None)
    }
}

pub fn reason_to_skip(settings: &Settings, collection: &Collection) -> Option<&'static str> {
    match collection.kind.as_str() {
        "view" => Some("it is a view, which has no changes of its own"),
        _ if !collection.holds_documents() => Some("it is a time series, whose changes are not published"),
        _ if !settings.rules.plan(collection.namespace()).keeps("insert") => {
            Some("a rule leaves out its inserts")
        }
        _ => None,
    }
}

async fn list(
    collections: Arc<dyn Collections>,
    job: Option<Job>,
    watermark: Timestamp,
    faults: Faults,
) -> Result<Listed> {
    let outcome = faults.retrying(|| collections.list(job.as_ref(), watermark)).await;
    if let (Some(job), Err(failure)) = (&job, &outcome)
        && let Some(name) = job.selector.name()
        && let Ok(Listing { time, .. }) = faults.retrying(|| collections.list(None, watermark)).await
    {
        let job = ListedJob { number: job.number, collections: Err(explain_unrequested(name, failure)) };
        return Ok(Listed { job: Some(job), time });
    }
    let Listing { collections, time } = outcome?;
    Ok(Listed {
        job: job.map(|job| ListedJob { number: job.number, collections: Ok(collections.into()) }),
        time,
    })
}

/// Nobody asked for the snapshot of a single collection, and the account may never have had to read one before.
fn explain_unrequested(name: &str, failure: &Failure) -> Failure {
    let namespace = Namespace::parse(name.as_bytes());
    Failure {
        cause: format!(
            "{namespace} has documents that only a snapshot can publish, as after $out or a rename, but {}",
            failure.cause
        ),
        fix: format!(
            "{}. To go on without the snapshot, --exclude {namespace}, leave out its inserts with a rule, or drop it",
            failure.fix
        ),
        ..failure.clone().with_ns(name)
    }
}
