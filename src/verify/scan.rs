//! Reads collections a page at a time, each page as of its own time, and notes a digest of every document.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tracing::{info, warn};

use super::spill::{DocumentRead, Entry, Spill};
use super::target::{Scanned, Target};
use super::wait::with_retries;
use crate::code::Code;
use crate::config::{Settings, Start};
use crate::event::{DocumentKey, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::{Deployment, Topology};
use crate::raw::{Document, DocumentBuf, Malformed, Value};
use crate::runtime::LogThrottle;
use crate::runtime::RoundTrip;
use crate::snapshot::{
    Collections, LiveCollections, Page, PageSizer, RateLimiter, ScanError, ScanOptions, Scanner,
};
use crate::source::oplog::resolve_start;
use crate::state::{Key, Scan, ScanChoice};

/// How often a scan that waits for `--snapshot-rate` looks again.
const TICK: Duration = Duration::from_millis(20);

/// The scan of one collection, while it lasts.
#[derive(Default)]
struct ScanProgress {
    scanned: Scanned,
    /// `None` until the scan is planned.
    scan: Option<Scan>,
    page_sizer: PageSizer,
    read: u64,
    expected: u64,
}

pub struct Scans<'a> {
    settings: &'a Settings,
    reads_oplog: bool,
    topology: Arc<Topology>,
    collections: LiveCollections,
    rate_limiter: RateLimiter,
    timeout: Duration,
    latest: Timestamp,
}

impl<'a> Scans<'a> {
    pub fn new(
        settings: &'a Settings,
        deployment: &Deployment,
        topology: Arc<Topology>,
        timeout: Duration,
    ) -> Self {
        let collections = LiveCollections::new(Arc::clone(&topology), settings);
        Self {
            settings,
            reads_oplog: deployment.reads_oplog(),
            topology,
            collections,
            rate_limiter: RateLimiter::new(settings.snapshot.rate),
            timeout,
            latest: Timestamp::ZERO,
        }
    }

    /// A time after every change that any read so far can show. The time of the last page would not do: a read shows a
    /// cross-shard transaction whose commit entry comes later, and an inexact read can show any later change.
    pub async fn latest_visible_change(&self) -> Result<Timestamp> {
        Ok(self.topology.fresh_last_write().await?.max(self.latest))
    }

    /// The last majority-committed write on any shard. The result never goes back, though a new primary may know less.
    async fn now(&mut self) -> Result<Timestamp> {
        self.latest = self.latest.max(match self.reads_oplog {
            true => resolve_start(&self.topology, Start::Now).await?.position.reached(),
            false => self.topology.fresh_last_committed().await?,
        });
        Ok(self.latest)
    }

    pub async fn scan(&mut self, target: &Target, spill: &mut Spill) -> Result<Scanned> {
        let (mut progress, mut throttle) = (ScanProgress::default(), LogThrottle::default());
        while !progress.scan.as_ref().is_some_and(Scan::is_complete) {
            with_retries(self.timeout, async || self.advance(target, &mut progress, spill).await).await?;
            if throttle.is_due() {
                let ScanProgress { read, expected, .. } = progress;
                let so_far = if read > 0 { format!(", of which {read} so far") } else { String::new() };
                info!(
                    code = %Code::VerifyProgress,
                    ns = target.namespace().full_name(),
                    expected,
                    "reading {}; documents: about {expected}{so_far}",
                    target.namespace()
                );
            }
        }
        Ok(progress.scanned)
    }

    /// Takes one step on the best member. After a transient failure, the call can be repeated.
    async fn advance(
        &mut self,
        target: &Target,
        progress: &mut ScanProgress,
        spill: &mut Spill,
    ) -> Result<()> {
        let absent = || {
            Failure::transient(
                Code::NoEligibleMember,
                "no member can be read",
                "bring one back, or change --follow",
            )
        };
        let (scanner, namespace) = (self.collections.scanner().ok_or_else(absent)?, target.namespace());
        match self.take_step(&*scanner, target, progress, spill).await {
            Ok(()) => Ok(()),
            Err(ScanError::Gone { .. }) => {
                (progress.scanned.began, progress.scan) = (self.now().await?, Some(Scan::of_nothing()));
                warn!(
                    code = %Code::CollectionChanged,
                    ns = namespace.full_name(),
                    "{namespace} was dropped or renamed meanwhile; only what had been read is compared"
                );
                Ok(())
            }
            Err(ScanError::Outdated) => {
                progress.scan = None;
                Err(Failure::transient(
                    Code::CollectionChanged,
                    format!("{namespace} is being sharded anew"),
                    "try again afterwards",
                )
                .with_ns(namespace.full_name()))
            }
            Err(ScanError::NoRouting(failure)) => Err(failure),
            Err(ScanError::Failed(failure)) => {
                self.collections.avoid(scanner.address(), true);
                Err(failure)
            }
            Err(ScanError::Expired | ScanError::Unavailable | ScanError::RecordDeleted) => {
                Err(Failure::transient(
                    Code::SnapshotReadFailed,
                    format!("{namespace} cannot be read as of a time"),
                    "try again, and check that minSnapshotHistoryWindowInSeconds is not near zero",
                )
                .with_ns(namespace.full_name()))
            }
        }
    }

    /// Plans the scan, or takes it further by one round of reads.
    async fn take_step(
        &mut self,
        scanner: &dyn Scanner,
        target: &Target,
        progress: &mut ScanProgress,
        spill: &mut Spill,
    ) -> Result<(), ScanError> {
        while self.rate_limiter.allowance() == 0 {
            tokio::time::sleep(TICK).await;
        }
        let (time, parallelism) =
            (self.now().await?, self.settings.snapshot.reads_at_once(RoundTrip::default()));
        let Some(scan) = &mut progress.scan else {
            // Any member can go on with a scan by ranges.
            let (choice, ranges) = (ScanChoice::Ranges, parallelism);
            let options = ScanOptions { choice, ranges, server_sets_the_pace: false };
            let plan = scanner.plan(&target.name, time, options).await?;
            progress.scanned = Scanned {
                began: time,
                is_inexact: matches!(plan.scan, Scan::Ranges { exact: false, .. }),
                shard_key: plan.scan.shard_key().cloned(),
            };
            (progress.scan, progress.read, progress.expected) = (Some(plan.scan), 0, plan.expected);
            return Ok(());
        };

        let (mut steps, allowance) = (scan.steps(), self.rate_limiter.allowance());
        steps.truncate(parallelism.min(allowance as usize));
        let limit = progress.page_sizer.limit().min(allowance / steps.len().max(1) as u32);
        let reads = steps.into_iter().map(|step| scanner.read(&target.name, step, time, limit));
        for page in try_join_all(reads).await? {
            note(target, progress.scanned.shard_key.as_ref(), &page, time, spill)?;
            scan.advance(&page.advance);
            progress.page_sizer.learn_from(&page);
            progress.read += u64::from(page.count());
            self.rate_limiter.spend(page.count());
        }
        Ok(())
    }
}

fn note(
    target: &Target,
    shard_key: Option<&Key>,
    page: &Page,
    time: Timestamp,
    spill: &mut Spill,
) -> Result<()> {
    let key_and_read = |document: Document<'_>| {
        let fields = shard_key.map(|key| key.document_key(document));
        let key = match &fields {
            Some(fields) => DocumentKey::Fields(fields.view()),
            None => DocumentKey::Id(document.get("_id")?.unwrap_or(Value::NULL)),
        };
        let codec = &target.codec;
        let redacted = target.route.plan.shaped(document)?;
        let redacted = redacted.as_ref().map_or(document, DocumentBuf::view);
        let (digest, placed_by) = (codec.published(key, redacted)?.digest(), codec.placed_by(key, document)?);
        let kept = if codec.awaits_column(document) { redacted.bytes().to_vec() } else { Vec::new() };
        Ok((codec.key(key)?, Entry::DocumentRead(DocumentRead { time, digest, placed_by }, kept)))
    };
    let documents = page.documents.iter().map(|raw| Document::new(raw));
    for document in documents.filter(|it| !it.is_ok_and(|it| !target.route.plan.matches(it))) {
        let (key, read) = document.and_then(key_and_read).map_err(|error: Malformed| {
            Failure::fatal(
                Code::DocumentInvalid,
                format!("{} has a document that cannot be published: {error}", target.namespace()),
                "fix it, or name only the other collections",
            )
            .with_ns(target.namespace().full_name())
        })?;
        spill.add(target.number, &key, &read)?;
    }
    Ok(())
}
