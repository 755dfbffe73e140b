//! Looks a page of keys up as of a watermark, and decides when a lookup that has failed is tried again.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};
use tracing::{debug, warn};

use super::context::SweepContext;
use super::progress::Origin;
use super::stale_keys::StaleKeys;
use crate::code::Code;
use crate::event::{Namespace, Timestamp};
use crate::failure::{Failure, Result};
use crate::raw::{Document, Value};
use crate::runtime::{Backoff, Fault, LogThrottle, outcome_of};
use crate::snapshot::{FoundDocuments, MAX_LAG_SECONDS, ScanError, Scanner};

const FAILURES_WORTH_A_WARNING: u32 = 3;
const SLOW_LOOKUP: Duration = Duration::from_secs(5);

/// A lookup that is under way. Dropping this abandons it.
pub struct Lookup {
    collection: String,
    time: Timestamp,
    pub(super) keys: usize,
    pub(super) origin: Origin,
    is_in_shared_topic: bool,
    scanner: Arc<dyn Scanner>,
    began: Instant,
    answer: JoinSet<Result<FoundDocuments, ScanError>>,
}

pub struct FinishedLookup {
    pub(super) lookup: Lookup,
    outcome: Result<FoundDocuments, ScanError>,
    took: Duration,
}

pub enum Answer {
    Found(FoundDocuments, Duration),
    /// No collection had the name at the time of the lookup.
    Absent,
    Later,
}

/// How the lookups have gone since the last that went well.
#[derive(Default)]
pub struct Lookups {
    failures: u32,
    backoff: Backoff,
    throttle: LogThrottle,
    rests_until: Option<Instant>,
    /// It keeps the daemon from being ready.
    fault: Option<Fault>,
    /// A collection that was not found, and the server's last write then. The stream has shown no document of it since.
    absent: Option<(String, Timestamp)>,
}

impl Lookup {
    pub(super) fn start(
        context: &SweepContext,
        keys: &StaleKeys,
        limit: usize,
        origin: Origin,
        time: Timestamp,
    ) -> Option<Self> {
        let (scanner, name, count) =
            (context.collections.scanner()?, keys.collection.clone(), limit.min(keys.keys.len()));
        let ids = Vec::from_iter(keys.keys.iter().take(count).filter_map(|key| key.id.clone()));
        let (mut answer, server) = (JoinSet::new(), Arc::clone(&scanner));
        answer.spawn(async move {
            if ids.is_empty() {
                Ok(FoundDocuments::default())
            } else {
                server.look_up(&name, &ids, time).await
            }
        });
        let is_in_shared_topic = keys.tail.is_some();
        let collection = keys.collection.clone();
        Some(Self {
            collection,
            time,
            keys: count,
            origin,
            is_in_shared_topic,
            scanner,
            began: Instant::now(),
            answer,
        })
    }

    pub fn collection(&self) -> &str {
        &self.collection
    }

    pub fn is_in_shared_topic(&self) -> bool {
        self.is_in_shared_topic
    }

    pub fn time(&self) -> Timestamp {
        self.time
    }

    pub async fn finish(mut self) -> FinishedLookup {
        let (name, address) = (self.collection.as_str(), self.scanner.address());
        let namespace = Namespace::parse(name.as_bytes());
        let joined = loop {
            match timeout(SLOW_LOOKUP, self.answer.join_next()).await {
                Ok(joined) => break joined.expect("the lookup was spawned"),
                Err(_) => warn!(
                    code = %Code::SnapshotSlowsStream,
                    ns = name,
                    "changes are held up by a slow lookup for the sweep of {namespace}; check the load on {address}"
                ),
            }
        };
        FinishedLookup { outcome: outcome_of(joined).await, took: self.began.elapsed(), lookup: self }
    }
}

impl FinishedLookup {
    /// The collection and the `_id` of each document that was found.
    pub fn documents(&self) -> impl Iterator<Item = (Namespace<'_>, Value<'_>)> {
        let namespace = Namespace::parse(self.lookup.collection.as_bytes());
        let documents = self.outcome.iter().flat_map(|found| &found.documents);
        documents.filter_map(move |document| Some((namespace, Document::new(document).ok()?.at(b"_id")?)))
    }
}

impl Lookups {
    /// The watermark that the next lookup of these keys waits for.
    pub fn earliest(&self, keys: &StaleKeys) -> Timestamp {
        let absent = self.absent.as_ref().filter(|(name, _)| *name == keys.collection);
        absent.map_or(keys.earliest, |&(_, by)| by.max(keys.earliest))
    }

    /// Changes come first, and the server would refuse a read as of a time long past.
    pub fn is_ready(&self, context: &SweepContext, keys: &StaleKeys, time: Timestamp) -> bool {
        self.earliest(keys) <= time
            && self.rests_until.is_none_or(|until| until <= Instant::now())
            && context.collections.last_write().seconds.saturating_sub(time.seconds) <= MAX_LAG_SECONDS
    }

    /// Whether an event of this collection would show that it is no longer absent.
    pub fn absent(&self) -> Option<Namespace<'_>> {
        self.absent.as_ref().map(|(name, _)| Namespace::parse(name.as_bytes()))
    }

    pub fn forget_absent(&mut self) {
        self.absent = None;
    }

    /// It fails only for a fatal failure.
    pub fn judge(&mut self, context: &SweepContext, finished: FinishedLookup) -> Result<Answer> {
        let FinishedLookup { lookup, outcome, took } = finished;
        let name = lookup.collection.as_str();
        let (namespace, address) = (Namespace::parse(name.as_bytes()), lookup.scanner.address());
        let (cause, has_member_failed) = match outcome {
            Ok(found) => return Ok(self.succeed(None, Answer::Found(found, took))),
            // The drop may come after the time of the lookup, and may yet be rolled back. Both are ruled out once the
            // stream has passed the time at which the collection was first missed, and it is missed again.
            Err(ScanError::Gone { by }) => {
                return Ok(match self.absent.take().filter(|(absent, _)| absent == name) {
                    Some(known) if known.1 <= lookup.time => self.succeed(Some(known), Answer::Absent),
                    _ => self.succeed(Some((name.to_owned(), by)), Answer::Later),
                });
            }
            Err(ScanError::Failed(failure) | ScanError::NoRouting(failure)) if !failure.is_transient() => {
                return Err(explain(namespace, failure));
            }
            Err(ScanError::Failed(failure)) => (failure.cause, true),
            Err(ScanError::NoRouting(failure)) => (failure.cause, false),
            Err(_) => (format!("{address} cannot read it as of the stream's position"), false),
        };
        self.failures += 1;
        self.rests_until = Some(Instant::now() + self.backoff.next_pause());
        let is_stalled = self.failures >= FAILURES_WORTH_A_WARNING;
        if has_member_failed || is_stalled {
            context.collections.avoid(address, has_member_failed);
        }
        self.fault = is_stalled.then(|| context.faults.report(&cause));
        if is_stalled && self.throttle.is_due_for(&cause) {
            warn!(code = %Code::SweepStalled, ns = name, member = address, "the sweep of {namespace} is held up: {cause}; will keep trying");
        } else {
            debug!("a lookup in {namespace} will be tried again: {cause}");
        }
        Ok(Answer::Later)
    }

    fn succeed(&mut self, absent: Option<(String, Timestamp)>, answer: Answer) -> Answer {
        *self = Self { absent, ..Self::default() };
        answer
    }
}

/// Nobody asked for the sweep, and the account may never have had to read a collection before.
fn explain(namespace: Namespace<'_>, failure: Failure) -> Failure {
    Failure {
        cause: format!("a sweep must look up which documents {namespace} still has, but {}", failure.cause),
        fix: format!(
            "{}. To go on without the sweep, --exclude {namespace}, leave out its deletes with a rule, or if it was \
             dropped, give --on-drop keep",
            failure.fix
        ),
        ..failure.with_ns(namespace.full_name())
    }
}
