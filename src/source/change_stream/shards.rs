//! Notices the shards that are added and removed, of which a change stream has no event.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bson::doc;
use mongodb::Client;
use mongodb::action::Action;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tracing::{debug, warn};

use super::request::Request;
use super::streams::ChangeStreams;
use super::target::Target;
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::{Failure, Result, Severity};
use crate::mongo::Mongos;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);

impl ChangeStreams {
    /// The shards that a change stream is sent to, which is all of them. Unlike `listShards`, this needs no further
    /// privilege. It is empty for a replica set, and if the server will not tell.
    pub async fn shards(&self) -> Result<BTreeSet<String>> {
        if !self.server().is_router() {
            return Ok(BTreeSet::new());
        }
        match shards_of(&self.requests[0]).await {
            Err(refusal) if !refusal.is_transient() => {
                warn!(
                    code = %Code::ShardsUnknown,
                    "the shards cannot be listed, so run `optail snapshot` for any database that a new shard brings \
                     along: {}",
                    refusal.cause
                );
                Ok(BTreeSet::new())
            }
            listed => listed,
        }
    }

    /// The loss of history, if these shards were `removed` at `start` or later. `mongos` resumes no stream across that.
    pub async fn loss_of_shards(&self, removed: &[String], start: Timestamp) -> Result<Option<Failure>> {
        if removed.is_empty() || self.reaches_back_to(start).await? {
            return Ok(None);
        }
        Ok(Some(Failure::new(
            Code::HistoryLost,
            Severity::Gap,
            format!(
                "history is lost: the shards {removed:?} have left the cluster, and MongoDB resumes no change stream from \
                 before that, as from {start}"
            ),
            "take a new snapshot with --on-history-lost snapshot, or go on from the removal with --on-history-lost \
             skip. To prevent this, keep optail and a removed shard's servers running until `shard-removed` is logged",
        )))
    }
}

/// Asks for the shards in the background, until they change.
#[derive(Default)]
pub struct ShardWatch {
    restart_at: Arc<OnceLock<Timestamp>>,
    _task: JoinSet<()>,
}

impl ShardWatch {
    /// It does nothing unless shards are `known`.
    pub fn start(streams: &ChangeStreams, mongos: Option<&Mongos>, known: BTreeSet<String>) -> Self {
        let Some(mongos) = mongos.filter(|_| !known.is_empty()).cloned() else { return Self::default() };
        let (request, restart_at, mut task) =
            (streams.requests[0].clone(), Arc::new(OnceLock::new()), JoinSet::new());
        let found = Arc::clone(&restart_at);
        task.spawn(async move {
            while found.get().is_none() {
                sleep(CHECK_INTERVAL).await;
                match restart_time(&request, &mongos, &known).await {
                    Ok(Some(time)) => _ = found.set(time),
                    Ok(None) => {}
                    // The stream itself reports an outage.
                    Err(failure) => debug!("the shards were not listed: {}", failure.cause),
                }
            }
        });
        Self { restart_at, _task: task }
    }

    /// Once the shards have changed, the watermark from which the stream is to be opened again.
    pub fn restart_at(&self) -> Option<Timestamp> {
        self.restart_at.get().copied()
    }
}

/// An open stream goes on waiting for a removed shard's noops, which come only every ten seconds. But only that stream can
/// read past the removal.
async fn restart_time(
    request: &Request,
    mongos: &Mongos,
    known: &BTreeSet<String>,
) -> Result<Option<Timestamp>> {
    match shards_of(request).await? {
        shards if shards == *known => Ok(None),
        shards if known.is_subset(&shards) => Ok(Some(Timestamp::ZERO)),
        _ => mongos.fresh_cluster_time().await.map(Some),
    }
}

async fn shards_of(Request { server, target, read_preference, .. }: &Request) -> Result<BTreeSet<String>> {
    let stream = doc! { "$changeStream": { "allChangesForCluster": *target == Target::Deployment } };
    let explain = doc! { "aggregate": target.aggregated(), "pipeline": [stream], "explain": true };
    let (database, preference) = (target.database().to_owned(), read_preference.clone());
    let ask = async move |client: Client| {
        let database = client.database(&database);
        database.run_command(explain).optional(preference, |it, among| it.selection_criteria(among)).await
    };
    let plan = server.call(2 * server.timeout(), ask).await?;
    let shards = plan.get_document("shards").map_err(|error| server.unexpected_reply(error))?;
    Ok(shards.keys().cloned().collect())
}
