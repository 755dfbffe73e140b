//! Finds the databases that a shard has brought along when it was added. They are those whose primary shard it was then.

use std::collections::BTreeSet;
use std::time::Duration;

use bson::{Bson, RawDocumentBuf, doc, rawdoc};
use mongodb::Client;
use tokio::time::{Instant, sleep};

use super::error::{UNAUTHORIZED, refused};
use super::mongos::{Mongos, name};
use crate::event::{Collection, Timestamp};
use crate::failure::{Result, Severity};

const ADD_SHARD_TIMEOUT: Duration = Duration::from_secs(5);
const NAMESPACE_NOT_FOUND: i32 = 26;
/// A query for a collection that does not exist goes to the primary shard of its database.
const NO_COLLECTION: &str = "optail.absent";

impl Mongos {
    /// MongoDB 6.0 registers the databases of a new shard only after the shard itself, and then
    /// notes in its changelog that it is done. That note is not guaranteed, so the wait for it is short.
    pub async fn databases_of(&self, shard: &str) -> Result<Vec<String>> {
        let (began, is_added) = (Instant::now(), rawdoc! { "what": "addShard", "details.name": shard });
        while began.elapsed() < ADD_SHARD_TIMEOUT
            && self.current("changelog", is_added.clone()).await?.is_empty()
        {
            sleep(ADD_SHARD_TIMEOUT / 50).await;
        }
        // The moves are read last, so that a database which moves meanwhile is in one of the two lists.
        let present = self.current("databases", rawdoc! { "primary": shard }).await?;
        let moves = self.current("changelog", rawdoc! { "what": "movePrimary.start" }).await?;
        let moved = |end: &str| {
            // Before MongoDB 7.0 the name is followed by a colon and the hosts.
            let is_shard = |named: &str| matches!(named.strip_prefix(shard), Some(rest) if rest.is_empty() || rest.starts_with(':'));
            let has_end = |it: &&RawDocumentBuf| {
                it.get_document("details").and_then(|it| it.get_str(end)).is_ok_and(is_shard)
            };
            BTreeSet::from_iter(
                moves.iter().filter(has_end).filter_map(|it| Some(it.get_str("ns").ok()?.to_owned())),
            )
        };
        let present = BTreeSet::from_iter(present.iter().filter_map(name));
        Ok(Vec::from_iter(&(&present - &moved("to")) | &moved("from")))
    }

    /// A time by which the last shard had joined. That is now for an account that cannot read the config database.
    pub async fn last_shard_added_by(&self) -> Result<Timestamp> {
        let shards = match self.current("shards", rawdoc! {}).await {
            Err(denial) if denial.severity == Severity::Denied => return self.fresh_cluster_time().await,
            shards => shards?,
        };
        let times = shards.iter().filter_map(|shard| shard.get_timestamp("topologyTime").ok());
        Ok(times.map(Timestamp::from).max().unwrap_or_default())
    }

    /// For an account that cannot read the note in the changelog.
    pub async fn await_databases_of_new_shard(&self) {
        sleep(ADD_SHARD_TIMEOUT).await;
    }

    /// Those of the `collections` that lie in [its databases](Self::databases_of), found without the config database.
    /// It goes by the primary shards as they are now.
    pub async fn brought_by(&self, shard: &str, collections: Vec<Collection>) -> Result<Vec<Collection>> {
        let mut brought = Vec::new();
        for of_database in collections.chunk_by(|a, b| a.namespace().db == b.namespace().db) {
            let database = of_database[0].namespace().database().full_name();
            let is_primary = self.is_queried(shard, &format!("{database}.{NO_COLLECTION}")).await?;
            for collection in of_database {
                // An account that may read only single collections can ask only where these are.
                let is_there = match is_primary {
                    None => self.is_queried(shard, &collection.name).await?,
                    known => known,
                };
                brought.extend((is_there != Some(false)).then(|| collection.clone()));
            }
        }
        Ok(brought)
    }

    /// Whether a query for this whole collection goes to the shard. `None` if the server will not tell.
    async fn is_queried(&self, shard: &str, name: &str) -> Result<Option<bool>> {
        let (server, (database, collection)) =
            (self.unsynchronised(), name.split_once('.').unwrap_or_default());
        let (database, explain) =
            (database.to_owned(), doc! { "explain": { "find": collection }, "verbosity": "queryPlanner" });
        let ask = async move |client: Client| {
            refused(
                client.database(&database).run_command(explain).await,
                &[UNAUTHORIZED, NAMESPACE_NOT_FOUND],
            )
        };
        let Ok(reply) = server.call(2 * server.timeout(), ask).await? else { return Ok(None) };
        let plan = reply.get_document("queryPlanner").and_then(|it| it.get_document("winningPlan"));
        let is_this = |queried: &Bson| {
            queried.as_document().is_some_and(|it| it.get_str("shardName").is_ok_and(|it| it == shard))
        };
        Ok(plan.and_then(|it| it.get_array("shards")).ok().map(|queried| queried.iter().any(is_this)))
    }
}
