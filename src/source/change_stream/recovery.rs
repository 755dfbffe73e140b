//! What a session has learnt for the next one, and where the stream can go on when its history is gone.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tracing::warn;

use super::history::resolve_start;
use super::request::Features;
use super::servers::candidates;
use super::streams::ChangeStreams;
use crate::change_stream::ServerEvent;
use crate::code::Code;
use crate::config::{OnHistoryLost, Settings, Start};
use crate::event::{EventId, Position, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::Deployment;
use crate::oplog::DecodeError;
use crate::source::item::Gap;
use crate::source::lost::{LostHistory, RolledBack};
use crate::state::ResumePoint;

pub struct StreamRecovery {
    settings: Arc<Settings>,
    deployment: Arc<Deployment>,
    /// An update in the oplog's form was not understood, so the server is to describe updates itself.
    needs_described_updates: AtomicBool,
    /// A time, and the members whose oplog does not reach back to it.
    lacking_history: Mutex<(Timestamp, BTreeSet<String>)>,
}

impl StreamRecovery {
    pub fn new(settings: Arc<Settings>, deployment: Arc<Deployment>) -> Self {
        Self {
            settings,
            deployment,
            needs_described_updates: false.into(),
            lacking_history: Mutex::default(),
        }
    }

    /// On the best server that may have the history after `start`.
    pub async fn streams_from(&self, start: &ResumePoint) -> Result<ChangeStreams> {
        let mut servers = candidates(&self.deployment, self.settings.follow).await?;
        let lacking = self.lacking_history(start).1.clone();
        servers.sort_by_key(|server| lacking.contains(server.address()));
        let raw_updates = !self.needs_described_updates.load(Ordering::Relaxed);
        ChangeStreams::on(servers.swap_remove(0), &self.settings, Features { raw_updates, ..Features::ALL })
            .await
    }

    #[cold]
    pub fn not_understood(&self, raw: &[u8], id: EventId, error: &DecodeError) -> Failure {
        let cause = format!("the change event at {} (event {id}) is not understood: {error}", id.ts);
        if ServerEvent::parse(raw).is_ok_and(|event| event.has_raw_update()) {
            self.needs_described_updates.store(true, Ordering::Relaxed);
            let cause = format!("{cause}; the server is now asked to describe each update");
            return Failure::transient(Code::ChangeEventInvalid, cause, "use a newer optail");
        }
        let fix = format!(
            "use a newer optail, or --exclude that collection, or skip it with `optail checkpoint set {id}`; all that \
             came before it is delivered"
        );
        Failure::fatal(Code::ChangeEventInvalid, cause, fix)
    }

    /// History counts as lost only when every member has said that it lacks it, because one that is down may still have
    /// it. Until then this fails for a new session on another member.
    pub async fn after_lost_history(&self, streams: &ChangeStreams, at: &ResumePoint) -> Result<Gap> {
        let (address, needed) = (streams.server().address(), at.shards[0].position.ts());
        self.lacking_history(at).1.insert(address.to_owned());
        let eligible = candidates(&self.deployment, self.settings.follow).await?;
        let members = self.deployment.identity_shard().map(|it| it.replica_set.members()).unwrap_or_default();
        let silent = members.iter().filter(|it| it.heartbeat.is_none()).map(|it| &it.member);
        let mut others = Vec::from_iter(eligible.iter().chain(silent).map(|server| server.address()));
        others.retain(|other| !self.lacking_history(at).1.contains(*other));
        if !others.is_empty() {
            return Err(Failure::transient(
                Code::OplogUnavailable,
                format!("the oplog of {address} does not reach back to {needed}, but that of {others:?} may"),
                "bring those back, or remove them from --uri",
            ));
        }
        let oldest = streams.earliest().await?.max(needed.next());
        self.gap(LostHistory { needed, oldest }.into(), at, oldest).await
    }

    pub async fn after_rollback(&self, rolled_back: RolledBack, at: &ResumePoint) -> Result<Gap> {
        let gap = self.gap(rolled_back.into(), at, at.shards[0].position.ts()).await?;
        warn!(code = %gap.failure.code, "{}", gap.failure.cause);
        Ok(gap)
    }

    /// `next` is where the history goes on.
    pub async fn gap(&self, failure: Failure, at: &ResumePoint, next: Timestamp) -> Result<Gap> {
        let next = match self.settings.on_history_lost {
            OnHistoryLost::Stop => return Err(failure),
            OnHistoryLost::Skip => next,
            // A new snapshot makes all earlier changes needless.
            OnHistoryLost::Snapshot => {
                resolve_start(&self.deployment, &self.settings, Start::Now).await?.position.ts()
            }
        };
        let mut shards = at.shards.clone();
        let from = std::mem::replace(&mut shards[0].position, Position::Time { ts: next }).ts();
        let skipped = format!("all changes from {from} to {next}");
        Ok(Gap { failure, skipped, resume_at: Some(ResumePoint::new(shards, None)) })
    }

    fn lacking_history(&self, at: &ResumePoint) -> MutexGuard<'_, (Timestamp, BTreeSet<String>)> {
        let mut lacking = self.lacking_history.lock().unwrap_or_else(PoisonError::into_inner);
        if lacking.0 != at.reached() {
            *lacking = (at.reached(), BTreeSet::new());
        }
        lacking
    }
}
