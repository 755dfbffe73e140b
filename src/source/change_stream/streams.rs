use std::time::Duration;

use bson::Document;
use futures_util::{StreamExt, stream};
use mongodb::options::{ReadPreference, SelectionCriteria};

use super::request::{Features, Request, StreamError};
use super::servers::{candidates, is_unsharded};
use super::target::Target;
use crate::code::Code;
use crate::config::Settings;
use crate::event::{Filter, Namespace};
use crate::failure::{Failure, Result, Severity};
use crate::format::key::RecordKey;
use crate::mongo::{Deployment, Server};
use crate::order::Follow;
use crate::state::ScanChoice;

const TRIES_AT_ONCE: usize = 8;
/// The end of a cluster time shows only in the next reply, which a snapshot has to wait for.
const IDLE_WAIT: Duration = Duration::from_millis(100);
/// An event also waits until each of the other streams has reported twice.
const IDLE_WAIT_AMONG_SEVERAL: Duration = Duration::from_millis(50);

/// The change streams that cover the watched collections, on one server that has agreed to open them.
#[derive(Clone)]
pub struct ChangeStreams {
    /// One for each target, with only what is watched. There is at least one.
    pub(super) requests: Vec<Request>,
}

impl ChangeStreams {
    /// On the server that is best to read now. Fails if the settings ask for what it cannot give.
    pub async fn connect(deployment: &Deployment, settings: &Settings) -> Result<Self> {
        let server = candidates(deployment, settings.follow).await?.swap_remove(0);
        let streams = Self::on(server, settings, Features::ALL).await?;
        if let Some(mongos) = deployment.router().filter(|_| settings.key == RecordKey::DocumentKey) {
            let any_name = format!("{}.any", streams.requests[0].target.database());
            mongos.shard_key(&any_name).await.map_err(without_shard_keys)?;
        }
        Ok(streams)
    }

    /// Finds out which of the `wanted` features the server has, and which targets the account may watch.
    pub(super) async fn on(server: Server, settings: &Settings, wanted: Features) -> Result<Self> {
        let filter = &settings.decoder.filter;
        let of_secondary = || SelectionCriteria::ReadPreference(ReadPreference::Secondary { options: None });
        let follows_secondary = server.is_router() && settings.follow == Follow::Secondary;
        let template = Request {
            read_preference: server.read_preference().or_else(|| follows_secondary.then(of_secondary)),
            server,
            target: Target::Deployment,
            features: wanted,
            pre_images: settings.needs_pre_images(),
            post_images: false,
            migration_events: false,
            conditions: Vec::new(),
            idle_wait: IDLE_WAIT,
        };
        let tries = Target::covering(filter).into_iter().map(|target| permitted(&template, target, filter));
        let tried: Vec<_> = stream::iter(Vec::from_iter(tries)).buffered(TRIES_AT_ONCE).collect().await;
        let mut requests = tried.into_iter().collect::<Result<Vec<_>>>()?.concat();
        let idle_wait = if requests.len() > 1 { IDLE_WAIT_AMONG_SEVERAL } else { IDLE_WAIT };
        // MongoDB 5.0 shows no `create` by which to find a clone, so its inserts have to be shown themselves.
        let shows_clones = match requests.first() {
            Some(Request { server, features, .. }) => {
                !features.expanded_events && is_unsharded(server).await?
            }
            None => false,
        };
        for request in &mut requests {
            request.migration_events = shows_clones;
            // From the oplog's form, optail works out the document itself.
            request.post_images = settings.needs_exact_documents() && !request.features.raw_updates;
            (request.conditions, request.idle_wait) =
                (Vec::from_iter(request.target.condition(filter)), idle_wait);
        }
        let streams = Self { requests };
        streams.check_settings(settings).map(|()| streams)
    }

    pub fn server(&self) -> &Server {
        &self.requests[0].server
    }

    /// What is watched, for a message.
    pub fn targets(&self) -> String {
        Vec::from_iter(self.requests.iter().map(|request| request.target.to_string())).join(", ")
    }

    pub(super) fn are_expanded(&self) -> bool {
        self.requests[0].features.expanded_events
    }

    /// For the watched events that meet `condition`, without their images.
    pub(super) fn searching(&self, condition: Option<Document>) -> Vec<Request> {
        let search = |request: &Request| {
            let conditions = request.conditions.iter().cloned().chain(condition.clone()).collect();
            Request { conditions, pre_images: false, post_images: false, ..request.clone() }
        };
        self.requests.iter().map(search).collect()
    }

    /// For all events of the target that has this collection, watched or not, if there is such a target.
    pub(super) fn around(&self, namespace: Namespace<'_>) -> Option<Request> {
        let request = self.searching(None).into_iter().find(|request| request.target.covers(namespace))?;
        Some(Request { conditions: Vec::new(), ..request })
    }

    fn check_settings(&self, settings: &Settings) -> Result<()> {
        let Some(Request { server, features, .. }) = self.requests.first() else {
            let cause = "--include names no database that can exist, so there is nothing to watch";
            return Err(Failure::usage(Code::NothingWatched, cause, "check the names"));
        };
        let (cause, fix) = if settings.decoder.ddl && !features.expanded_events {
            ("shows none of the events of --ddl", "remove --ddl, or upgrade to MongoDB 6.0 or later")
        } else if settings.snapshot.scan == ScanChoice::Natural && server.is_router() {
            (
                "is read through mongos alone, but --snapshot-scan natural reads each shard",
                "remove --snapshot-scan",
            )
        } else {
            return Ok(());
        };
        Err(Failure::usage(
            Code::SettingsConflict,
            format!("the change stream at {} {cause}", server.address()),
            format!("{fix}; or read the oplog"),
        ))
    }
}

/// The requests for this target, or for its collections if the account may watch only those.
async fn permitted(template: &Request, target: Target, filter: &Filter) -> Result<Vec<Request>> {
    let narrowed = target.narrowed(filter);
    match (accepted(Request { target, ..template.clone() }, filter).await, narrowed) {
        (Err(denial), Some(collections)) if denial.severity == Severity::Denied => {
            let mut requests = Vec::new();
            for target in collections {
                requests.extend(accepted(Request { target, ..template.clone() }, filter).await?);
            }
            Ok(requests)
        }
        (outcome, _) => outcome.map(Vec::from_iter),
    }
}

/// The request with the features that the server has. `None` if its target cannot exist, or cannot be meant.
async fn accepted(mut request: Request, filter: &Filter) -> Result<Option<Request>> {
    loop {
        match request.open(None, 1).await {
            Ok(_) => return Ok(Some(request)),
            Err(StreamError::InvalidName) => return Ok(None),
            Err(StreamError::Lacks(fewer)) => request.features = fewer,
            Err(StreamError::Failed(denial))
                if denial.code == Code::MongodbUnauthorized && request.target.spells_list_in(filter) =>
            {
                return Ok(None);
            }
            // `mongos` waits in silence for a member that suits the preference.
            Err(StreamError::Failed(outage))
                if outage.is_transient() && request.read_preference.is_some() =>
            {
                let fix = format!(
                    "check that each shard has a member that suits --follow and readPreference; {}",
                    outage.fix
                );
                return Err(Failure { fix, ..outage });
            }
            Err(error) => return Err(error.into()),
        }
    }
}

fn without_shard_keys(failure: Failure) -> Failure {
    if failure.severity != Severity::Denied {
        return failure;
    }
    Failure {
        cause: format!("--key document-key needs each collection's shard key, and {}", failure.cause),
        fix: "grant it the role `read` on the database config, upgrade to MongoDB 8.0.10 or later, or use --key id".to_owned(),
        ..failure
    }
}
