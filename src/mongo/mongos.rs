//! The cluster's `mongos`. It lists the shards, and reads documents from whichever shard owns them, without orphans.

use std::sync::Arc;

use bson::{RawDocumentBuf, doc, rawdoc};
use futures_util::TryStreamExt;
use mongodb::{Client, ClusterTime};
use tokio::sync::Mutex;

use super::client::ClientSettings;
use super::error::{INVALID_OPTIONS, SNAPSHOT_TOO_OLD, SNAPSHOT_UNAVAILABLE, UNAUTHORIZED, refused};
use super::server::{Server, max_time_ms};
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::{Failure, Result, Severity};
use crate::raw::{self, DocumentBuf};
use crate::state::{CONFIG_SHARD, Key, ShardAddress};

const WIRE_VERSION_OF_6_0: i32 = 17;
const WIRE_VERSION_OF_8_0: i32 = 25;
const UNKNOWN_STAGE: i32 = 40324;

#[derive(Clone)]
pub struct Mongos {
    /// Before MongoDB 8.0, `movePrimary` logs a plain drop of each unsharded collection that it has moved.
    pub logs_moves_as_drops: bool,
    /// Before MongoDB 6.0, an insert's entry does not say what its shard key is.
    logs_shard_keys: bool,
    server: Server,
    /// For connecting to the shards.
    pub shard_settings: ClientSettings,
    /// The latest cluster time that has been sent to the `mongos`.
    gossiped: Arc<Mutex<Option<ClusterTime>>>,
}

impl Mongos {
    /// `None` unless the URI leads to a `mongos`.
    pub async fn discover(settings: &ClientSettings, shard_settings: ClientSettings) -> Result<Option<Self>> {
        let server = Server::router(settings)?;
        let (hello, _) = server.hello().await?;
        if !hello.is_of_mongos() {
            return Ok(None);
        }
        let version =
            hello.max_wire_version.ok_or_else(|| server.unexpected_reply("it has no maxWireVersion"))?;
        Ok(Some(Self {
            logs_moves_as_drops: version < WIRE_VERSION_OF_8_0,
            logs_shard_keys: version >= WIRE_VERSION_OF_6_0,
            server,
            shard_settings,
            gossiped: Arc::default(),
        }))
    }

    /// The `mongos`, after it has been sent the latest cluster time, so that it accepts a read at any time that the
    /// stream has reached.
    pub async fn server(&self) -> Result<&Server> {
        let mut gossiped = self.gossiped.lock().await;
        if *gossiped != self.server.clock().latest() {
            let latest = self.server.clock().latest();
            self.server.exchange_cluster_time().await?;
            *gossiped = latest;
        }
        Ok(&self.server)
    }

    /// The `mongos` without that exchange. It suits a caller that reads the config database first, which also sends the
    /// cluster time.
    pub fn unsynchronised(&self) -> &Server {
        &self.server
    }

    pub fn address(&self) -> &str {
        self.server.address()
    }

    /// `mongos` hears of the shards' clocks only in their replies. Every account may list its own databases, and that
    /// asks every shard.
    pub async fn fresh_cluster_time(&self) -> Result<Timestamp> {
        let list = doc! { "listDatabases": 1, "nameOnly": true, "authorizedDatabases": true };
        let ask = async |client: Client| client.database("admin").run_command(list).as_raw().await;
        let asked_at = tokio::time::Instant::now();
        let reply = self.server.call(2 * self.server.timeout(), ask).await?;
        self.server.note_answer(asked_at);
        self.server.clock().advance_by_reply(reply.as_bytes());
        Ok(self.server.clock().time())
    }

    /// Where the oplogs of a cluster are to be read, this is the first question.
    pub async fn config_server(&self) -> Result<ShardAddress> {
        if !self.logs_shard_keys {
            return Err(Failure::fatal(
                Code::MongodbUnsupported,
                format!("the sharded cluster at {} is older than MongoDB 6.0", self.address()),
                "upgrade it, as before 6.0 the oplog does not give the shard key of an insert. Until then only \
                 the change stream can be read",
            ));
        }
        let ask = async |client: Client| {
            refused(client.database("admin").run_command(doc! { "getShardMap": 1 }).await, &[UNAUTHORIZED])
        };
        let reply = self.server.call_for_oplog(self.server.timeout(), ask).await?;
        let reply = reply.map_err(|_| self.denial("ask where the config server is (getShardMap)"))?;
        let hosts = reply.get_document("map").and_then(|map| map.get_str(CONFIG_SHARD));
        let hosts = hosts.map_err(|error| self.server.unexpected_reply(error))?;
        Ok(ShardAddress { name: CONFIG_SHARD.to_owned(), hosts: hosts.to_owned() })
    }

    /// The shards besides the config server. The list is no older than `after`.
    pub async fn shards(&self, after: Option<Timestamp>) -> Result<Vec<ShardAddress>> {
        let mut concern = doc! { "level": "majority" };
        concern.extend(after.map(|time| ("afterClusterTime".to_owned(), time.into())));
        let find =
            doc! { "find": "shards", "filter": { "_id": { "$ne": CONFIG_SHARD } }, "readConcern": concern };
        let find = RawDocumentBuf::try_from(&find).map_err(|error| self.server.unexpected_reply(error))?;
        let listed = self.read_config(find).await?.ok_or_else(|| {
            let time = after.unwrap_or_default();
            Failure::transient(
                Code::ClusterNotReady,
                format!("the cluster's clock has yet to reach {time}"),
                "wait, or start earlier",
            )
        })?;
        let address = |shard: &RawDocumentBuf| {
            Ok(ShardAddress {
                name: shard.get_str("_id")?.to_owned(),
                hosts: shard.get_str("host")?.to_owned(),
            })
        };
        listed
            .iter()
            .map(address)
            .collect::<bson::error::Result<_>>()
            .map_err(|error| self.server.unexpected_reply(error))
    }

    /// The sharded collections whose key has another field than `_id`.
    pub async fn sharded_beyond_id(&self) -> Result<Vec<String>> {
        let is_beyond = |found: &RawDocumentBuf| {
            found.get_document("key").is_ok_and(|key| key.iter().flatten().any(|(field, _)| field != "_id"))
        };
        let found = self.current_collections(rawdoc! {}).await?;
        Ok(found.iter().filter(|found| is_beyond(found)).filter_map(name).collect())
    }

    /// `None` if the collection is not sharded. From MongoDB 8.0.10 the role `read` on its database is enough to ask.
    pub async fn shard_key(&self, name: &str) -> Result<Option<Key>> {
        let key_in = |found: Vec<RawDocumentBuf>, field| {
            let key = raw::Document::new(found.first()?.get_document(field).ok()?.as_bytes());
            Some(Key(key.ok()?.into()))
        };
        let denial =
            match self.current_collections(rawdoc! { "_id": name, "unsplittable": { "$ne": true } }).await {
                Err(denial) if denial.severity == Severity::Denied => denial,
                found => return Ok(key_in(found?, "key")),
            };
        let database = name.split('.').next().unwrap_or_default().to_owned();
        let pipeline =
            [doc! { "$listClusterCatalog": {} }, doc! { "$match": { "ns": name, "sharded": true } }];
        let list = async move |client: Client| {
            let listed = async {
                client.database(&database).aggregate(pipeline).await?.with_type().try_collect().await
            };
            refused(listed.await, &[UNAUTHORIZED, UNKNOWN_STAGE])
        };
        Ok(key_in(self.server.call(10 * self.server.timeout(), list).await?.map_err(|_| denial)?, "shardKey"))
    }

    /// The name of the collection with this `{uuid: ...}` at `time`, or if that is too long ago, now.
    pub async fn collection_name(&self, uuid: &DocumentBuf, time: Timestamp) -> Result<Option<String>> {
        let filter = RawDocumentBuf::from_bytes(uuid.view().bytes().to_vec());
        let filter = filter.map_err(|error| self.server.unexpected_reply(error))?;
        let then = rawdoc! { "level": "snapshot", "atClusterTime": bson::Timestamp::from(time) };
        let found = match self
            .read_config(rawdoc! { "find": "collections", "filter": filter.clone(), "readConcern": then })
            .await?
        {
            Some(found) => found,
            None => self.current_collections(filter).await?,
        };
        Ok(found.first().and_then(name))
    }

    /// Whether `config.collections` still has a collection that got this name before `time`. A rename removes that
    /// record once every shard has renamed its part.
    pub async fn has_name_from_before(&self, name: &str, time: Timestamp) -> Result<bool> {
        let filter = rawdoc! { "_id": name, "timestamp": { "$lt": bson::Timestamp::from(time) } };
        Ok(!self.current_collections(filter).await?.is_empty())
    }

    async fn current_collections(&self, filter: RawDocumentBuf) -> Result<Vec<RawDocumentBuf>> {
        self.current("collections", filter).await
    }

    pub(super) async fn current(
        &self,
        collection: &str,
        filter: RawDocumentBuf,
    ) -> Result<Vec<RawDocumentBuf>> {
        let find = rawdoc! { "find": collection, "filter": filter, "readConcern": { "level": "majority" } };
        let found = self.read_config(find).await?;
        found.ok_or_else(|| {
            Failure::transient(
                Code::ClusterNotReady,
                format!("config.{collection} cannot be read yet"),
                "try again",
            )
        })
    }

    /// All results of a `find` or an `aggregate` in the config database, or `None` if the server cannot read at the
    /// time that the command asks for.
    pub async fn read_config(&self, mut command: RawDocumentBuf) -> Result<Option<Vec<RawDocumentBuf>>> {
        let limit = 10 * self.server.timeout();
        command.append(bson::cstr!("maxTimeMS"), max_time_ms(limit));
        let read = async move |client: Client| {
            let all = async {
                client
                    .database("config")
                    .run_raw_cursor_command(command)
                    .await?
                    .with_type()
                    .try_collect()
                    .await
            };
            refused(all.await, &[UNAUTHORIZED, INVALID_OPTIONS, SNAPSHOT_TOO_OLD, SNAPSHOT_UNAVAILABLE])
        };
        match self.server().await?.call(limit, read).await? {
            Err(UNAUTHORIZED) => Err(self.denial("read the config database")),
            read => Ok(read.ok()),
        }
    }

    fn denial(&self, action: &str) -> Failure {
        Failure::denied(
            Code::MongodbUnauthorized,
            format!("the mongos at {} does not let this account {action}", self.address()),
            "give the --username and password of a user who has the role `clusterMonitor`",
        )
    }
}

pub(super) fn name(collection: &RawDocumentBuf) -> Option<String> {
    collection.get_str("_id").ok().map(str::to_owned)
}
