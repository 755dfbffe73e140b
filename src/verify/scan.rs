//! Reads collections a chunk at a time, each as of its own time, and notes a digest of every document.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::try_join_all;
use tracing::{info, warn};

use super::spill::{Entry, Reading, Spill};
use super::subject::Subject;
use super::wait::patiently;
use crate::code::Code;
use crate::config::{Settings, Start};
use crate::event::{DocumentKey, Timestamp};
use crate::failure::{Failure, Result};
use crate::pipeline::{Effort, Pace};
use crate::raw::{Document, Malformed, Value};
use crate::retry::LogThrottle;
use crate::snapshot::{Key, Scan, ScanChoice};
use crate::source::snapshot::{Chunk, Members, Miss, Scanner, Wishes};
use crate::source::{Topology, resolve_start};

/// How often a scan that waits for `--snapshot-rate` looks again.
const TICK: Duration = Duration::from_millis(20);

#[derive(Default)]
pub struct Scanned {
    /// Every document that existed then, and did not change since, has been read.
    pub began: Timestamp,
    /// Its documents may show changes later than the time of their read.
    pub is_inexact: bool,
    pub shard_key: Option<Key>,
}

/// The scan of one collection, while it lasts.
#[derive(Default)]
struct Progress {
    scanned: Scanned,
    /// `None` until it is planned.
    scan: Option<Scan>,
    effort: Effort,
    read: u64,
    expected: u64,
}

pub struct Scans<'a> {
    settings: &'a Settings,
    topology: Arc<Topology>,
    members: Members,
    pace: Pace,
    patience: Duration,
    latest: Timestamp,
}

impl<'a> Scans<'a> {
    pub fn new(settings: &'a Settings, topology: Arc<Topology>, patience: Duration) -> Self {
        let members = Members::new(Arc::clone(&topology), settings.follow);
        Self {
            settings,
            topology,
            members,
            pace: Pace::new(settings.snapshot.rate),
            patience,
            latest: Timestamp::ZERO,
        }
    }

    /// No read so far shows a change later than this. The time of the last chunk would not do: a read shows a
    /// cross-shard transaction whose commit entry comes later, and an inexact one anything.
    pub async fn horizon(&self) -> Result<Timestamp> {
        Ok(self.topology.fresh_last_write().await?.max(self.latest))
    }

    /// The last write that a majority has, on any shard. It never goes back, though a new primary may know less.
    async fn now(&mut self) -> Result<Timestamp> {
        self.latest = self.latest.max(resolve_start(&self.topology, Start::Now).await?.position.reached());
        Ok(self.latest)
    }

    pub async fn scan(&mut self, subject: &Subject, spill: &mut Spill) -> Result<Scanned> {
        let (mut progress, mut reminder) = (Progress::default(), LogThrottle::default());
        while !progress.scan.as_ref().is_some_and(Scan::is_complete) {
            patiently(self.patience, async || self.go_on(subject, &mut progress, spill).await).await?;
            if reminder.is_due() {
                let Progress { read, expected, .. } = progress;
                let so_far = if read > 0 { format!(", of which {read} so far") } else { String::new() };
                info!(
                    code = %Code::VerifyProgress,
                    ns = subject.namespace().full_name(),
                    expected,
                    "reading {}; documents: about {expected}{so_far}",
                    subject.namespace()
                );
            }
        }
        Ok(progress.scanned)
    }

    /// One step, on the best member. After a failure that may pass, it can be tried again.
    async fn go_on(&mut self, subject: &Subject, progress: &mut Progress, spill: &mut Spill) -> Result<()> {
        let absent = || {
            Failure::transient(
                Code::NoEligibleMember,
                "no member can be read",
                "bring one back, or change --follow",
            )
        };
        let (scanner, namespace) = (self.members.best().ok_or_else(absent)?, subject.namespace());
        match self.take_step(&scanner, subject, progress, spill).await {
            Ok(()) => Ok(()),
            Err(Miss::Gone { .. }) => {
                (progress.scanned.began, progress.scan) = (self.now().await?, Some(Scan::of_nothing()));
                warn!(
                    code = %Code::CollectionChanged,
                    ns = namespace.full_name(),
                    "{namespace} was dropped or renamed meanwhile; only what had been read is compared"
                );
                Ok(())
            }
            Err(Miss::Outdated) => {
                progress.scan = None;
                Err(Failure::transient(
                    Code::CollectionChanged,
                    format!("{namespace} is being sharded anew"),
                    "try again afterwards",
                )
                .with_ns(namespace.full_name()))
            }
            Err(Miss::NoRouting(failure)) => Err(failure),
            Err(Miss::Failed(failure)) => {
                self.members.blame(scanner.address());
                Err(failure)
            }
            Err(Miss::Expired | Miss::Unavailable | Miss::NoAnchor) => Err(Failure::transient(
                Code::SnapshotReadFailed,
                format!("{namespace} cannot be read as of a time"),
                "try again, and check that minSnapshotHistoryWindowInSeconds is not near zero",
            )
            .with_ns(namespace.full_name())),
        }
    }

    /// Plans the scan, or takes it further by one round of reads.
    async fn take_step(
        &mut self,
        scanner: &Scanner,
        subject: &Subject,
        progress: &mut Progress,
        spill: &mut Spill,
    ) -> Result<(), Miss> {
        while self.pace.allowance() == 0 {
            tokio::time::sleep(TICK).await;
        }
        let (time, parallelism) = (self.now().await?, self.settings.snapshot.parallelism);
        let Some(scan) = &mut progress.scan else {
            // Any member can go on with a scan by ranges.
            let (choice, ranges) = (ScanChoice::Ranges, parallelism.into());
            let wishes = Wishes { choice, ranges, reads_set_the_pace: false, shards: None };
            let plan = scanner.plan(&subject.name, time, wishes).await?;
            progress.scanned = Scanned {
                began: time,
                is_inexact: matches!(plan.scan, Scan::Ranges { exact: false, .. }),
                shard_key: match &plan.scan {
                    Scan::Sharded(scan) => Some(scan.layout.sharding.key.clone()),
                    _ => None,
                },
            };
            (progress.scan, progress.read, progress.expected) = (Some(plan.scan), 0, plan.expected);
            return Ok(());
        };

        let (mut steps, allowance) = (scan.steps(), self.pace.allowance());
        steps.truncate(allowance.min(parallelism.into()) as usize);
        let limit = progress.effort.limit().min(allowance / steps.len().max(1) as u32);
        let reads = steps.into_iter().map(|step| scanner.read(&subject.name, step, time, limit));
        for chunk in try_join_all(reads).await? {
            note(subject, progress.scanned.shard_key.as_ref(), &chunk, time, spill)?;
            scan.advance(&chunk.advance);
            progress.effort.learn_from(&chunk);
            progress.read += u64::from(chunk.count);
            self.pace.spend(chunk.count);
        }
        Ok(())
    }
}

fn note(
    subject: &Subject,
    shard_key: Option<&Key>,
    chunk: &Chunk,
    time: Timestamp,
    spill: &mut Spill,
) -> Result<()> {
    let key_and_digest = |document: Document<'_>| {
        let fields = shard_key.map(|key| key.document_key(document));
        let key = match &fields {
            Some(fields) => DocumentKey::Fields(fields.view()),
            None => DocumentKey::Id(document.get("_id")?.unwrap_or(Value::NULL)),
        };
        Ok((subject.codec.key(key)?, subject.codec.published(key, document)?.digest()))
    };
    for document in chunk.documents() {
        let (key, digest) = document.and_then(key_and_digest).map_err(|error: Malformed| {
            Failure::fatal(
                Code::DocumentInvalid,
                format!("{} has a document that cannot be published: {error}", subject.namespace()),
                "mend it, or name only the other collections",
            )
            .with_ns(subject.namespace().full_name())
        })?;
        spill.add(subject.number, &key, &Entry::Reading(Reading { time, digest }))?;
    }
    Ok(())
}
