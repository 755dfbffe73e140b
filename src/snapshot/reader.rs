//! Reads pages side by side as of one time, and keeps them until they are published.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::timeout;
use tracing::warn;

use super::collections::{Collections, Page, Scanner};
use super::events::document_batch;
use super::page_size::{PageBounds, PageSizer};
use super::rate_limit::RateLimiter;
use super::retry::{Attempt, ScanRetries};
use crate::code::Code;
use crate::config::{Framing, Settings, SnapshotSettings};
use crate::event::{EventBatch, Namespace, Timestamp, document_hash};
use crate::failure::Result;
use crate::raw::{Document, Value};
use crate::runtime::RoundTrip;
use crate::state::{CollectionSnapshot, Scan, ShardedStep, Snapshots, Step};

const SLOW_READ: Duration = Duration::from_secs(5);

pub struct PageReader {
    collections: Arc<dyn Collections>,
    settings: SnapshotSettings,
    framing: Framing,
    pub rate_limit: RateLimiter,
    /// By the number of the snapshot.
    scans: BTreeMap<u32, ScanReads>,
    pages: VecDeque<ReadPage>,
    /// The snapshot and the number of documents of the page that was last given out.
    last_given: Option<(u32, u32)>,
}

/// How the reads of one scan have gone in this session.
#[derive(Default)]
struct ScanReads {
    sizer: PageSizer,
    /// The time as of which it was last read.
    read_at: Option<Timestamp>,
    /// At this time, its next document is in a transaction that is still open.
    blocked_at: Option<Timestamp>,
}

struct ReadPage {
    number: u32,
    time: Timestamp,
    page: Page,
}

/// Reads that are under way. Dropping this abandons them.
pub struct Reads {
    time: Timestamp,
    /// Each comes back with its place among them.
    reads: JoinSet<(usize, Attempt<Page>)>,
}

impl Reads {
    pub fn time(&self) -> Timestamp {
        self.time
    }
}

pub struct FinishedReads {
    time: Timestamp,
    attempts: Vec<Attempt<Page>>,
}

impl FinishedReads {
    /// The collection and the `_id` of each document that was read.
    pub fn documents(&self) -> impl Iterator<Item = (Namespace<'_>, Value<'_>)> {
        self.attempts.iter().flat_map(|attempt| {
            let documents = attempt.found().into_iter().flat_map(|page| &page.documents);
            documents.filter_map(|it| Some((Namespace::parse(attempt.name.as_bytes()), id_of(it)?)))
        })
    }
}

impl PageReader {
    pub fn new(settings: &Settings, collections: Arc<dyn Collections>) -> Self {
        Self {
            collections,
            settings: settings.snapshot,
            framing: settings.framing(),
            rate_limit: RateLimiter::new(settings.snapshot.rate),
            scans: BTreeMap::new(),
            pages: VecDeque::new(),
            last_given: None,
        }
    }

    pub fn has_pages(&self) -> bool {
        !self.pages.is_empty()
    }

    pub fn last_read_at(&self, number: u32) -> Option<Timestamp> {
        self.scans.get(&number)?.read_at
    }

    pub fn reads_at_once(&self) -> usize {
        self.settings.reads_at_once(self.collections.round_trip())
    }

    pub fn begin_scan(&mut self, number: u32, document_bytes: Option<usize>) {
        let sizer = PageSizer::for_scan(self.page_bounds(), document_bytes);
        self.scans.insert(number, ScanReads { sizer, ..ScanReads::default() });
    }

    pub fn retain(&mut self, snapshots: &Snapshots) {
        self.scans.retain(|&number, _| snapshots.snapshot(number).is_some());
    }

    /// The reads go on from the pages that are still to be published, so that the server works while they are encoded.
    pub fn start(&mut self, time: Timestamp, snapshots: &Snapshots, retries: &ScanRetries) -> Option<Reads> {
        let mut after_pages = snapshots.clone();
        for ReadPage { number, page, .. } in &self.pages {
            after_pages.advance(*number, &page.advance, page.count().into());
        }
        let (allowance, mut steps) =
            (self.rate_limit.allowance(), self.possible_steps(&after_pages, time, retries));
        // Memory is bounded by so many whole pages. More reads than that, of many shards or a far server, are each for less.
        let whole_pages = self.settings.reads_at_once(RoundTrip::default());
        let limit_of =
            |snapshot: &CollectionSnapshot| self.scans.get(&snapshot.number)?.sizer.documents_that_fit();
        let fitting = steps.iter().map(|(snapshot, ..)| limit_of(snapshot).unwrap_or(1)).min().unwrap_or(1);
        let most = self.reads_at_once().min(whole_pages * fitting).max(self.collections.shard_count());
        steps.truncate(most.min(allowance as usize));
        let (count, whole_pages, mut reads) = (steps.len() as u32, whole_pages as u32, JoinSet::new());
        for (place, (snapshot, step, scanner)) in steps.into_iter().enumerate() {
            let bounds = self.page_bounds();
            let sizer = &mut self.scans.entry(snapshot.number).or_default().sizer;
            sizer.bounds = bounds;
            let limit = (sizer.limit() * whole_pages / count.max(whole_pages)).clamp(1, allowance / count);
            let snapshot = snapshot.clone();
            reads.spawn(async move {
                let outcome = scanner.read(&snapshot.name, step, time, limit).await;
                (place, Attempt::new(snapshot, &*scanner, outcome))
            });
        }
        (count > 0).then_some(Reads { time, reads })
    }

    pub async fn finish(&self, Reads { time, reads }: Reads) -> FinishedReads {
        let servers = if self.collections.is_sharded() {
            "mongos and the shards, and that they answer"
        } else {
            "the replica set"
        };
        let mut all = pin!(reads.join_all());
        let mut attempts = loop {
            match timeout(SLOW_READ, &mut all).await {
                Ok(attempts) => break attempts,
                Err(_) => warn!(
                    code = %Code::SnapshotSlowsStream,
                    "changes are held up by a slow read for the snapshot; check the load on {servers}"
                ),
            }
        };
        attempts.sort_by_key(|&(place, _)| place);
        FinishedReads { time, attempts: attempts.into_iter().map(|(_, attempt)| attempt).collect() }
    }

    pub fn keep_pages(
        &mut self,
        FinishedReads { time, attempts }: FinishedReads,
        unsettled: &HashSet<u64>,
        retries: &mut ScanRetries,
        snapshots: &mut Snapshots,
    ) -> Result<()> {
        for attempt in attempts {
            let (number, name) = (attempt.number, attempt.name.clone());
            let Some(page) = retries.unless_failed(attempt, snapshots)? else { continue };
            let scan = self.scans.entry(number).or_default();
            if let Some(usable) = first_unsettled(&page, Namespace::parse(name.as_bytes()), unsettled) {
                if !scan.sizer.shrink_to(usable as u32) {
                    scan.blocked_at = Some(time);
                }
                continue;
            }
            retries.forget(number);
            self.rate_limit.spend(page.count());
            scan.sizer.learn_from(&page);
            scan.read_at = Some(time);
            self.pages.push_back(ReadPage { number, time, page });
        }
        Ok(())
    }

    pub fn next_page(&mut self, snapshots: &mut Snapshots) -> Result<Option<EventBatch>> {
        while let Some(ReadPage { number, time, page }) = self.pages.pop_front() {
            // The snapshot may have been abandoned, or have started again, since the read.
            if snapshots.advance(number, &page.advance, page.count().into())
                && let Some(snapshot) = snapshots.snapshot(number)
            {
                self.last_given = Some((number, page.count()));
                return document_batch(snapshot, time, page.documents.into_iter()).map(Some);
            }
        }
        Ok(None)
    }

    pub fn note_encoded(&mut self, bytes: usize) {
        if let Some((number, documents)) = self.last_given.take() {
            self.scans.entry(number).or_default().sizer.note_encoded(documents, bytes);
        }
    }

    fn page_bounds(&self) -> PageBounds {
        PageBounds::new(self.collections.round_trip(), self.framing)
    }

    /// Every snapshot's first step comes before any snapshot's second.
    fn possible_steps<'s>(
        &self,
        snapshots: &'s Snapshots,
        time: Timestamp,
        retries: &ScanRetries,
    ) -> Vec<(&'s CollectionSnapshot, Step, Arc<dyn Scanner>)> {
        let is_blocked = |number| self.scans.get(&number).is_some_and(|scan| scan.blocked_at == Some(time));
        let mut possible = Vec::new();
        for snapshot in snapshots.running() {
            if is_blocked(snapshot.number) || !retries.is_ready_at(snapshot.number, time) {
                continue;
            }
            for (rank, step) in snapshot.scan.iter().flat_map(Scan::steps).enumerate() {
                let scanner = match &step {
                    Step::Natural(natural) | Step::Sharded(_, ShardedStep::Direct { natural, .. }) => {
                        self.collections.scanner_of(&natural.process).ok()
                    }
                    Step::Range { .. } | Step::Sharded(..) => self.collections.scanner(),
                };
                possible.extend(scanner.map(|scanner| (rank, (snapshot, step, scanner))));
            }
        }
        possible.sort_by_key(|&(rank, _)| rank);
        possible.into_iter().map(|(_, step)| step).collect()
    }
}

/// A read shows a cross-shard transaction from its commit timestamp, which comes before its commit entries. A page with
/// such a document would be ahead of its place in the stream.
fn first_unsettled(page: &Page, namespace: Namespace<'_>, unsettled: &HashSet<u64>) -> Option<usize> {
    if unsettled.is_empty() {
        return None;
    }
    let mut ids = page.documents.iter().map(|document| id_of(document));
    ids.position(|id| id.is_some_and(|id| unsettled.contains(&document_hash(namespace, id))))
}

fn id_of(document: &[u8]) -> Option<Value<'_>> {
    Document::new(document).ok()?.at(b"_id")
}
