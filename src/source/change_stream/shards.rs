//! Notices a shard that is added. The databases that it brings along have no events, so they need a snapshot.

use std::collections::BTreeSet;
use std::time::Duration;

use bson::doc;
use mongodb::Client;
use mongodb::action::Action;
use tokio::time::sleep;
use tracing::{debug, warn};

use super::request::Request;
use super::streams::ChangeStreams;
use super::target::Target;
use crate::code::Code;
use crate::failure::Result;

const CHECK_INTERVAL: Duration = Duration::from_secs(5);

impl ChangeStreams {
    /// The shards that a change stream is sent to, which is all of them. Unlike `listShards`, this needs no further
    /// privilege. It is empty for a replica set, and if the server will not tell.
    pub(super) async fn shards(&self) -> Result<BTreeSet<String>> {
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

    /// Returns once the cluster has a shard besides the `known` ones.
    pub(super) async fn shard_added(self, known: BTreeSet<String>) {
        if known.is_empty() {
            return std::future::pending().await;
        }
        loop {
            sleep(CHECK_INTERVAL).await;
            match shards_of(&self.requests[0]).await {
                Ok(shards) if !shards.is_subset(&known) => return,
                Ok(_) => {}
                // The stream itself reports an outage.
                Err(failure) => debug!("the shards were not listed: {}", failure.cause),
            }
        }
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
