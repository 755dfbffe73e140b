//! The connectors of both sources, each made when it is first needed, and which of them is to be read.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::OnceCell;
use tracing::info;

use super::choice::{Choice, Reason, SourceKind, refusal};
use super::fallback::Fallback;
use crate::code::Code;
use crate::config::Settings;
use crate::event::{Position, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::mongo::Deployment;
use crate::snapshot::LiveCollections;
use crate::source::change_stream::ChangeStreamConnector;
use crate::source::oplog::{OplogConnector, try_oplogs};

pub struct Sources {
    pub settings: Arc<Settings>,
    first_choice: Choice,
    /// As the first choice has reached it.
    pub deployment: Arc<Deployment>,
    oplog: OnceCell<OplogConnector>,
    change_stream: OnceCell<ChangeStreamConnector>,
    fallback: Mutex<Fallback>,
    /// The source that wrote the checkpoint has made way, and is not to be read for its sake again.
    has_changed: AtomicBool,
}

impl Sources {
    pub fn new(settings: Arc<Settings>, deployment: Arc<Deployment>, first_choice: Choice) -> Self {
        let oplog = deployment.reads_oplog().then(|| oplog_connector(&settings, Arc::clone(&deployment)));
        let (oplog, change_stream) = (OnceCell::new_with(oplog), OnceCell::new());
        Self {
            settings,
            first_choice,
            deployment,
            oplog,
            change_stream,
            fallback: Mutex::default(),
            has_changed: false.into(),
        }
    }

    pub fn choice(&self) -> Choice {
        self.fallback().choice.clone().unwrap_or_else(|| self.first_choice.clone())
    }

    pub fn connected(&self) -> (Option<&OplogConnector>, Option<&ChangeStreamConnector>) {
        (self.oplog.get(), self.change_stream.get())
    }

    pub async fn oplog(&self) -> Result<&OplogConnector> {
        let connect = async || {
            let deployment = Deployment::discover(&self.settings.connection).await?;
            try_oplogs(&deployment, &self.settings).await?;
            Ok(oplog_connector(&self.settings, Arc::new(deployment)))
        };
        self.oplog.get_or_try_init(connect).await
    }

    pub async fn change_stream(&self) -> Result<&ChangeStreamConnector> {
        let connect = async || {
            let deployment = match self.deployment.reads_oplog() {
                true => Arc::new(Deployment::at_uri_hosts(&self.settings.connection).await?),
                false => Arc::clone(&self.deployment),
            };
            ChangeStreamConnector::new(Arc::clone(&self.settings), deployment).await
        };
        self.change_stream.get_or_try_init(connect).await
    }

    pub fn has_changed(&self) -> bool {
        self.has_changed.load(Ordering::Relaxed)
    }

    pub fn note_change(&self) {
        self.has_changed.store(true, Ordering::Relaxed);
    }

    /// If the other source can go on in place of this one, which has come to the position `at`, the failure becomes one
    /// that only ends the session.
    pub async fn change_source_after(&self, kind: SourceKind, failure: Failure, at: Position) -> Failure {
        const OF_ONE_SOURCE: [Code; 5] = [
            Code::ChangeEventInvalid,
            Code::ChangeEventTooLarge,
            Code::HistoryLost,
            Code::MongodbUnauthorized,
            Code::OplogEntryInvalid,
        ];
        let makes_way = kind != self.choice().kind && OF_ONE_SOURCE.contains(&failure.code);
        match kind {
            // What has expired for the change stream has as a rule expired in the oplog, which then reports the gap.
            SourceKind::ChangeStream
                if makes_way && at.names_entry() && failure.code != Code::HistoryLost =>
            {
                unfinished_time(failure, at)
            }
            // No earlier run has got past this either.
            _ if makes_way => {
                self.note_change();
                let cause = format!("the source that the checkpoint is of ends here, as {}", failure.cause);
                Failure::transient(Code::SourceChanged, cause, "The chosen source goes on")
            }
            SourceKind::Oplog => self.fall_back(failure).await,
            SourceKind::ChangeStream => failure,
        }
    }

    async fn fall_back(&self, failure: Failure) -> Failure {
        let is_unknown_to_shard = failure.code == Code::MongodbAuthFailed && self.deployment.is_cluster();
        let reason = match failure.severity {
            _ if self.first_choice.reason != Reason::Preferred => return failure,
            Severity::UnknownEntry => Some(Reason::UnknownEntry),
            // What else the oplog source may be denied, it needs for writes that a change stream would leave out.
            Severity::Denied if failure.code == Code::MongodbUnauthorized || is_unknown_to_shard => {
                let denial = try_oplogs(&self.deployment, &self.settings).await.err();
                denial.and_then(|denial| refusal(&self.settings, &denial))
            }
            _ => None,
        };
        let Some(reason) = reason else { return failure };
        match self.change_stream().await {
            Ok(_) => {
                self.fallback().begin(reason, &failure);
                let Choice { why, other_needs, .. } = self.choice();
                let cause = format!("going on through the change stream, as {why}");
                Failure::transient(Code::SourceChanged, cause, format!("For the oplog: {other_needs}"))
            }
            Err(outage) if outage.is_transient() => outage,
            Err(refused) => Failure {
                cause: format!(
                    "{}; and the change stream cannot be read in its place: {}",
                    failure.cause, refused.cause
                ),
                fix: format!("{}. For the change stream: {}", failure.fix, refused.fix),
                ..failure
            },
        }
    }

    pub fn end_fallback(&self) {
        self.fallback().end();
        info!(code = %Code::SourceChosen, "{}", self.choice());
    }

    pub fn fallback(&self) -> MutexGuard<'_, Fallback> {
        self.fallback.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// For a cluster's change stream that cannot be read on from `at`, though the oplog may not take over there.
pub fn unfinished_time(failure: Failure, at: Position) -> Failure {
    if failure.is_transient() {
        return failure;
    }
    let Timestamp { seconds, increment } = at.reached().next();
    Failure {
        cause: format!(
            "the change stream must finish what it has begun before the oplog takes over, but {}",
            failure.cause
        ),
        fix: format!(
            "{}. Or go on with `optail checkpoint set {seconds}:{increment}`, and have consumers forget their highest \
             _id: any event that has been published from that time on comes again, with a lower one",
            failure.fix
        ),
        ..failure
    }
}

fn oplog_connector(settings: &Arc<Settings>, deployment: Arc<Deployment>) -> OplogConnector {
    let settings = Arc::clone(settings);
    OplogConnector::new(Arc::clone(&settings), deployment, move |topology| {
        Arc::new(LiveCollections::new(topology, &settings))
    })
}
