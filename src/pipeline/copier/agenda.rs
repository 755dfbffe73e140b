//! Turns requests into jobs, and jobs into the names of collections.

use std::collections::VecDeque;
use std::sync::Arc;

use tracing::{info, warn};

use super::errands::Errands;
use crate::code::Code;
use crate::event::{Namespace, Pattern, Timestamp};
use crate::failure::{Failure, Result};
use crate::pipeline::attempt::{SnapshotRequest, Stream};
use crate::retry::Retries;
use crate::snapshot::{Job, Snapshots, Wanted};
use crate::source::snapshot::{Survey, await_rename, glance, survey};
use crate::source::{Collection, Topology};

pub struct Agenda {
    stream: Arc<Stream>,
    topology: Arc<Topology>,
    errands: Errands<News>,
    is_surveying: bool,
    /// The job that was last surveyed, and the collections that it has yet to begin, or why it cannot.
    listing: Option<(u32, Result<VecDeque<Collection>>)>,
    /// No copy goes on until the stream has come this far. An earlier attempt may have published changes up to here,
    /// which a copy must not undo; and a name in the listing may stand for another collection before then.
    horizon: Option<Timestamp>,
}

enum News {
    /// With the number of collections that it matches.
    Request(SnapshotRequest, Result<usize>),
    Surveyed {
        job: Option<u32>,
        outcome: Result<Survey>,
    },
    /// The job's one collection cannot be listed or read. That stops the stream only if the job is still owed at `time`,
    /// since the oplog may already hold the drop that ends it.
    Refused {
        job: u32,
        failure: Failure,
        time: Timestamp,
    },
    Replied,
}

impl Agenda {
    pub fn new(stream: Arc<Stream>, topology: Arc<Topology>) -> Self {
        let mut agenda = Self {
            stream,
            topology,
            errands: Errands::default(),
            is_surveying: false,
            listing: None,
            horizon: None,
        };
        agenda.await_request();
        agenda
    }

    pub async fn has_news(&mut self) {
        self.errands.any_done().await;
    }

    pub fn horizon(&self) -> Option<Timestamp> {
        self.horizon
    }

    pub fn allows_copies_at(&self, time: Timestamp) -> bool {
        self.horizon.is_some_and(|horizon| horizon <= time)
    }

    pub fn tend(&mut self, snapshots: &mut Snapshots, position: Timestamp) -> Result<()> {
        for news in self.errands.take_done() {
            match news {
                News::Request(request, matches) => {
                    self.answer(request, matches, snapshots);
                    self.await_request();
                }
                News::Surveyed { job, outcome } => {
                    let Survey { collections, time } = outcome?;
                    self.horizon = self.horizon.max(Some(time));
                    self.listing = job.map(|job| (job, Ok(collections.into())));
                    self.is_surveying = false;
                }
                News::Refused { job, failure, time } => {
                    self.horizon = self.horizon.max(Some(time));
                    self.listing = Some((job, Err(failure)));
                    self.is_surveying = false;
                }
                News::Replied => {}
            }
        }
        let listed = self.listing.as_ref().map(|&(job, _)| job);
        let unlisted = snapshots.next_job().filter(|job| listed != Some(job.number));
        if !self.is_surveying && (unlisted.is_some() || (snapshots.is_busy() && self.horizon.is_none())) {
            self.is_surveying = true;
            let (stream, topology, job) =
                (Arc::clone(&self.stream), Arc::clone(&self.topology), unlisted.cloned());
            self.errands.spawn(async move { survey_job(&stream, &topology, job, position).await });
        }
        Ok(())
    }

    /// The next collection to begin. One that is being copied already must finish first.
    pub fn next_collection(&mut self, snapshots: &mut Snapshots) -> Result<Option<String>> {
        let Some((number, collections)) = &mut self.listing else { return Ok(None) };
        let Some(job) = snapshots.next_job().filter(|job| job.number == *number) else { return Ok(None) };
        let collections = collections.as_mut().map_err(|failure| failure.clone())?;
        while let Some(collection) = collections.front() {
            if job.wants(&collection.name) {
                match reason_to_pass_over(&self.stream, collection) {
                    Some(reason) => {
                        warn!(
                            code = %Code::SnapshotSkipped,
                            ns = collection.namespace().full_name(),
                            "{} is not copied: {reason}",
                            collection.namespace()
                        )
                    }
                    None if snapshots.copies().iter().any(|copy| copy.name == collection.name) => {
                        return Ok(None);
                    }
                    None => return Ok(collections.pop_front().map(|collection| collection.name)),
                }
            }
            collections.pop_front();
        }
        snapshots.close_job();
        Ok(None)
    }

    fn await_request(&mut self) {
        let (stream, topology) = (Arc::clone(&self.stream), Arc::clone(&self.topology));
        self.errands.spawn(async move {
            let Some(request) = stream.requests.lock().await.recv().await else {
                return std::future::pending().await;
            };
            let matches = vet_request(&stream, &topology, &request.patterns).await;
            News::Request(request, matches)
        });
    }

    /// A request is confirmed once a checkpoint holds it.
    fn answer(&mut self, request: SnapshotRequest, matches: Result<usize>, snapshots: &mut Snapshots) {
        if matches.is_err() || request.reply.is_closed() {
            return drop(request.reply.send(matches));
        }
        info!(
            code = %Code::SnapshotRequested,
            "asked to copy {:?}",
            Vec::from_iter(request.patterns.iter().map(|pattern| pattern.as_str()))
        );
        let (job, stream) = (snapshots.add(Wanted::Matching(request.patterns)), Arc::clone(&self.stream));
        self.errands.spawn(async move {
            stream.progress.saved(|checkpoint| checkpoint.snapshots.knows(job)).await;
            drop(request.reply.send(matches));
            News::Replied
        });
    }
}

async fn survey_job(stream: &Stream, topology: &Topology, job: Option<Job>, position: Timestamp) -> News {
    let outcome = survey_patiently(stream, topology, job.as_ref(), position).await;
    if let (Some(job), Err(failure)) = (&job, &outcome)
        && let Some(name) = job.wanted.name()
        && let Ok(Survey { time, .. }) = survey_patiently(stream, topology, None, position).await
    {
        return News::Refused { job: job.number, failure: naming_the_copy(name, failure), time };
    }
    News::Surveyed { job: job.map(|job| job.number), outcome }
}

/// Tries until it succeeds or fails for good. The daemon is not ready meanwhile.
async fn survey_patiently(
    stream: &Stream,
    topology: &Topology,
    job: Option<&Job>,
    position: Timestamp,
) -> Result<Survey> {
    let wanted = job.map(|job| &job.wanted);
    let attempt = async || {
        if let Some(rename) = job.and_then(|job| job.rename.as_ref()) {
            await_rename(topology, rename).await?;
        }
        survey(topology, &stream.settings.decoder.filter, wanted, position).await
    };
    let (mut retries, mut _fault) = (Retries::default(), None);
    loop {
        match attempt().await {
            Err(failure) if failure.is_transient() => {
                _fault = Some(stream.progress.activity.faults.report(&failure.cause));
                retries.pause_after(&failure).await;
            }
            outcome => return outcome,
        }
    }
}

/// Nobody asked for such a copy, and the account may never have needed to read a collection before.
fn naming_the_copy(name: &str, failure: &Failure) -> Failure {
    let namespace = Namespace::parse(name.as_bytes());
    Failure {
        cause: format!(
            "{namespace} has documents that only a snapshot can publish, as after $out or a rename, but {}",
            failure.cause
        ),
        fix: format!(
            "{}. To go on without the copy, --exclude {namespace}, leave out its inserts with a rule, or drop it",
            failure.fix
        ),
        ..failure.clone()
    }
    .with_ns(name)
}

/// A request that cannot be met must not reach the checkpoint, where it would stop the stream.
pub async fn vet_request(stream: &Stream, topology: &Topology, patterns: &[Pattern]) -> Result<usize> {
    let wanted = Wanted::Matching(patterns.to_vec());
    let found = glance(topology, &stream.settings.decoder.filter, &wanted).await?;
    let is_copied = |collection: &&Collection| reason_to_pass_over(stream, collection).is_none();
    for pattern in patterns {
        let mut matching =
            found.iter().filter(|collection| pattern.matches(collection.namespace())).peekable();
        let reason = matching.peek().and_then(|first| reason_to_pass_over(stream, first));
        if !matching.any(|collection| is_copied(&collection)) {
            return Err(Failure::usage(
                Code::PatternUnmatched,
                format!(
                    "there is nothing to copy for {}: {}",
                    Namespace::parse(pattern.as_str().as_bytes()),
                    reason.unwrap_or("it matches no collection that exists and that the daemon watches")
                ),
                "check the name, with its letter case, and the daemon's --include and --exclude",
            ));
        }
    }
    Ok(found.iter().filter(is_copied).count())
}

fn reason_to_pass_over(stream: &Stream, collection: &Collection) -> Option<&'static str> {
    match collection.kind.as_str() {
        "view" => Some("it is a view, which has no changes of its own"),
        _ if !collection.holds_documents() => Some("it is a time series, whose changes are not published"),
        _ if !stream.settings.rules.plan(collection.namespace()).keeps("insert") => {
            Some("a rule leaves out its inserts")
        }
        _ => None,
    }
}
