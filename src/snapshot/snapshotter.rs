//! Takes each collection's snapshot from its beginning to its end.
//!
//! Invariant: a page is read as of a watermark, and is published while the stream stands at that watermark. So it
//! follows every change that it shows, and precedes every change that it lacks. A crash cannot break this, because a
//! page and the scan's progress past it are committed together, and pages that were only read are forgotten.
//!
//! The snapshotter keeps no copy of the [`Snapshots`]. The pipeline lends them for each call, and publishes the batches
//! that the call returns before it queues them in a checkpoint.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::collections::Collections;
use super::events::{Marker, marker_batch};
use super::jobs::JobScheduler;
use super::planner::Planner;
use super::rate_limit::RateLimiter;
use super::reader::{FinishedReads, PageReader, Reads};
use super::requests::Requests;
use super::retry::ScanRetries;
use crate::code::Code;
use crate::config::{Framing, Settings};
use crate::event::{EventBatch, Namespace, Timestamp};
use crate::failure::Result;
use crate::runtime::Faults;
use crate::state::{Checkpoint, CollectionSnapshot, Scan, SnapshotPurpose, Snapshots};

/// How often a snapshot that waits, for the rate limit or for a member, looks again.
const TICK: Duration = Duration::from_millis(20);

pub struct Snapshotter {
    settings: Arc<Settings>,
    requests: Requests,
    jobs: JobScheduler,
    planner: Planner,
    reader: PageReader,
    retries: ScanRetries,
    /// Most tasks of a pool have no part in most collections, which is not worth a line in the log.
    logs_empty_collections: bool,
    /// The last poll changed something, so the next may have more to do.
    is_dirty: bool,
}

impl Snapshotter {
    pub fn new(
        settings: Arc<Settings>,
        collections: Arc<dyn Collections>,
        faults: Faults,
        is_task: bool,
        overlap_ends: Option<Instant>,
    ) -> Self {
        Self {
            requests: Requests::new(Arc::clone(&settings), Arc::clone(&collections)),
            jobs: JobScheduler::new(
                Arc::clone(&settings),
                Arc::clone(&collections),
                faults.clone(),
                overlap_ends,
            ),
            planner: Planner::new(&settings, Arc::clone(&collections), !is_task),
            reader: PageReader::new(&settings, Arc::clone(&collections)),
            retries: ScanRetries::new(collections, faults),
            logs_empty_collections: !is_task,
            is_dirty: true,
            settings,
        }
    }

    /// Returns when [`poll`](Self::poll) may have something to do. It is cancel safe.
    pub async fn has_work(&mut self, snapshots: &Snapshots) {
        if !self.reader.has_pages() && !self.is_dirty {
            tokio::select! {
                biased;
                () = self.requests.any_checked() => {}
                () = self.jobs.any_listed() => {}
                () = self.planner.any_planned() => {}
                () = sleep(TICK), if snapshots.is_busy() => {}
            }
        }
    }

    /// The watermark that the stream must reach before any snapshot goes on.
    pub fn earliest_time(&self) -> Option<Timestamp> {
        self.jobs.earliest_time()
    }

    pub fn requests(&mut self) -> &mut Requests {
        &mut self.requests
    }

    /// Sweeps count against it too.
    pub fn rate_limit(&mut self) -> &mut RateLimiter {
        &mut self.reader.rate_limit
    }

    /// Starts to read the next pages as of `time`. The stream must not pass that time until they have been published.
    pub fn start_reads(&mut self, time: Timestamp, snapshots: &Snapshots) -> Option<Reads> {
        let may_read = !snapshots.running().is_empty()
            && self.jobs.allows_reads_at(time)
            && self.retries.is_near_the_head(time);
        may_read.then(|| self.reader.start(time, snapshots, &self.retries)).flatten()
    }

    pub async fn finish_reads(&self, reads: Reads) -> FinishedReads {
        self.reader.finish(reads).await
    }

    /// `unsettled` are the documents of the open cross-shard transactions.
    pub fn keep_pages(
        &mut self,
        reads: FinishedReads,
        unsettled: &HashSet<u64>,
        snapshots: &mut Snapshots,
    ) -> Result<()> {
        self.reader.keep_pages(reads, unsettled, &mut self.retries, snapshots)
    }

    /// The next page that has been read, with `snapshots` moved exactly past it.
    pub fn next_page(&mut self, snapshots: &mut Snapshots) -> Result<Option<EventBatch>> {
        self.reader.next_page(snapshots)
    }

    /// Tells how large the last page was once encoded, which bounds the next pages of its collection.
    pub fn note_encoded(&mut self, bytes: usize) {
        self.reader.note_encoded(bytes);
    }

    /// Ends, begins and plans snapshots, with the stream at the watermark `time` and every page published. Returns the
    /// markers to publish.
    pub async fn poll(
        &mut self,
        Checkpoint { snapshots, sweeps, printed, .. }: &mut Checkpoint,
        time: Timestamp,
        oldest_prepared: Option<Timestamp>,
    ) -> Result<Vec<EventBatch>> {
        let (before, mut markers) = (snapshots.clone(), Vec::new());
        self.abandon_unpublished(snapshots);
        self.jobs.poll(snapshots, time).await?;
        for (number, document_bytes) in self.planner.take_plans(snapshots, &mut self.retries).await? {
            self.reader.begin_scan(number, document_bytes);
        }
        if self.jobs.allows_reads_at(time) {
            for ended in self.end_finished(snapshots, time, oldest_prepared) {
                markers.push((ended, Marker::End));
            }
            // The marker comes before the plan, so whatever the scan leaves out is inserted after the marker.
            while snapshots.running().len() < self.reader.reads_at_once()
                && let Some(name) = self.jobs.next_collection(snapshots, sweeps)?
            {
                markers.push((snapshots.begin(name), Marker::Begin));
            }
            self.planner.start_plans(snapshots, time, &mut self.retries);
        }
        self.retries.retain(snapshots);
        self.reader.retain(snapshots);
        self.is_dirty = *snapshots != before;
        markers.retain(|(snapshot, _)| match snapshot.purpose {
            SnapshotPurpose::Only(_) => false,
            // Stdout cannot be swept.
            SnapshotPurpose::Reshape if self.settings.framing() == Framing::Lines => true,
            _ => self.settings.snapshot.markers || printed.follows_gap(),
        });
        Ok(markers.into_iter().map(|(snapshot, marker)| marker_batch(&snapshot, time, marker)).collect())
    }

    fn end_finished(
        &self,
        snapshots: &mut Snapshots,
        time: Timestamp,
        oldest_prepared: Option<Timestamp>,
    ) -> Vec<CollectionSnapshot> {
        let mut ended = Vec::new();
        for snapshot in snapshots.running() {
            let (namespace, documents) = (snapshot.namespace(), snapshot.documents);
            // A transaction that was open at the last read may yet turn out to have changed a shard key.
            let read_at = self.reader.last_read_at(snapshot.number).or(self.earliest_time());
            let awaits_commit =
                snapshot.shard_key().is_some() && oldest_prepared.is_some() && oldest_prepared <= read_at;
            if snapshot.scan.as_ref().is_some_and(Scan::is_complete) && !awaits_commit {
                if documents > 0 || self.logs_empty_collections {
                    info!(
                        code = %Code::SnapshotCollectionRead,
                        ns = snapshot.name,
                        documents,
                        "read all of {namespace}; documents: {documents}"
                    );
                }
            } else if self.retries.is_gone_at(snapshot.number, time) {
                warn!(
                    code = %Code::SnapshotSkipped,
                    ns = snapshot.name,
                    "{namespace} gets no snapshot: there is no longer a collection of that name"
                );
            } else {
                continue;
            }
            ended.push(snapshot.clone());
        }
        ended.iter().for_each(|snapshot| snapshots.end(snapshot.number));
        ended
    }

    /// A snapshot may have been scheduled under other settings. It is abandoned before its collection is listed, which
    /// the account may not be allowed to do.
    fn abandon_unpublished(&self, snapshots: &mut Snapshots) {
        let abandon = |snapshots: &mut Snapshots, name: &str| {
            let namespace = Namespace::parse(name.as_bytes());
            let is_unpublished = !self.settings.publishes_inserts(namespace);
            if is_unpublished {
                warn!(
                    code = %Code::SnapshotAbandoned,
                    ns = name,
                    "the snapshot of {namespace} is abandoned, as its inserts are no longer published"
                );
                snapshots.note_drop(name);
            }
            is_unpublished
        };
        for name in Vec::from_iter(snapshots.running().iter().map(|snapshot| snapshot.name.clone())) {
            abandon(snapshots, &name);
        }
        while let Some(name) = snapshots.next_job().and_then(|job| job.selector.name()).map(str::to_owned)
            && abandon(snapshots, &name)
        {}
    }
}
