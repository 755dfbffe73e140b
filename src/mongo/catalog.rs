//! Lists a server's databases and collections, and counts and samples their documents.

use std::collections::BTreeSet;
use std::time::Duration;

use bson::{Document, Utf8Lossy, doc};
use futures_util::TryStreamExt;
use mongodb::Client;
use serde::Deserialize;

use super::error::{UNAUTHORIZED, may_not_read, refused};
use super::server::{Server, max_time_ms};
use crate::code::Code;
use crate::event::{Collection, Namespace};
use crate::failure::{Failure, Result};
use crate::raw::{self, DocumentBuf};

const INVALID_NAMESPACE: i32 = 73;
/// A view or a time series answers a `find` for a single batch with this.
const INVALID_PIPELINE_OPERATOR: i32 = 168;

const SAMPLE_FROM_EACH_END: i32 = 100;

#[derive(Deserialize)]
struct Listed {
    name: String,
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    options: Options,
}

#[derive(Deserialize, Default)]
#[serde(rename_all = "camelCase", default)]
struct Options {
    change_stream_pre_and_post_images: Document,
    capped: bool,
    /// The server lists none for the simple collation.
    collation: Option<Document>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DatabaseListing {
    /// It takes the `listDatabases` privilege.
    All,
    /// The databases in which the account has some privilege.
    Authorized,
}

impl Server {
    /// `None` only if the server says that the account lacks the privilege.
    pub(super) async fn databases_if_permitted(
        &self,
        listing: DatabaseListing,
        limit: Duration,
    ) -> Result<Option<Vec<String>>> {
        let list = async move |client: Client| {
            let names =
                client.list_database_names().authorized_databases(listing == DatabaseListing::Authorized);
            refused(names.await, &[UNAUTHORIZED])
        };
        Ok(self.call(limit, list).await?.ok())
    }

    pub async fn databases(&self) -> Result<Vec<String>> {
        self.databases_if_permitted(DatabaseListing::All, 10 * self.timeout()).await?.ok_or_else(|| {
            Failure::fatal(
                Code::MongodbUnauthorized,
                format!(
                    "MongoDB at {} does not let this account list its databases, as a snapshot must",
                    self.address()
                ),
                "grant it `listDatabases`, or name each database in --include",
            )
        })
    }

    pub async fn collections(&self, database: &str, filter: Document) -> Result<Vec<Collection>> {
        self.collections_if_permitted(database, filter).await?.ok_or_else(|| {
            Failure::fatal(
                Code::MongodbUnauthorized,
                format!(
                    "MongoDB at {} does not let this account list the collections of {database:?}",
                    self.address()
                ),
                "grant it `listCollections` and `find` there, as the role `read` does, or --exclude that database",
            )
        })
    }

    /// `None` only if the server says that the account lacks the privilege.
    pub(super) async fn collections_if_permitted(
        &self,
        database: &str,
        filter: Document,
    ) -> Result<Option<Vec<Collection>>> {
        let name = database.to_owned();
        let list = async move |client| {
            refused(list(&client, &name, filter).await, &[UNAUTHORIZED, INVALID_NAMESPACE])
        };
        Ok(match self.call(10 * self.timeout(), list).await? {
            Err(UNAUTHORIZED) => None,
            listed => Some(listed.unwrap_or_default()),
        })
    }

    /// The names of the collections on which the account has some privilege. It may ask for these even in a database
    /// whose collections it may not list.
    pub(super) async fn authorized_collections(&self, database: &str) -> Result<Vec<String>> {
        let database = database.to_owned();
        let list = async move |client: Client| {
            let database = client.database(&database);
            let names = database.list_collection_names().filter(doc! { "type": "collection" });
            refused(names.authorized_collections(true).await, &[UNAUTHORIZED])
        };
        Ok(self.call(10 * self.timeout(), list).await?.unwrap_or_default())
    }

    /// `None` if the collection has none or does not exist, and if the account may not list it.
    pub async fn validator(&self, name: &str) -> Result<Option<DocumentBuf>> {
        let (database, collection) = name.split_once('.').unwrap_or_default();
        let (database, command) =
            (database.to_owned(), doc! { "listCollections": 1, "filter": { "name": collection } });
        let list = async move |client: Client| {
            refused(
                client.database(&database).run_command(command).as_raw().await,
                &[UNAUTHORIZED, INVALID_NAMESPACE],
            )
        };
        let Ok(reply) = self.call(10 * self.timeout(), list).await? else { return Ok(None) };
        let batch =
            raw::Document::new(reply.as_bytes()).ok().and_then(|it| it.at(b"cursor.firstBatch")?.as_array());
        Ok(batch.and_then(|batch| batch.at(b"0.options.validator")?.as_document()).map(DocumentBuf::from))
    }

    /// The number of documents according to the collection's metadata, which is quick and may be slightly off.
    pub async fn count(&self, name: &str) -> Result<u64> {
        let (database, collection) = name.split_once('.').unwrap_or_default();
        let limit = 10 * self.timeout();
        let (database, command) =
            (database.to_owned(), doc! { "count": collection, "maxTimeMS": max_time_ms(limit) });
        let count = async move |client: Client| {
            refused(client.database(&database).run_command(command).await, &[UNAUTHORIZED])
        };
        let reply = self.call(limit, count).await?;
        let reply = reply.map_err(|_| may_not_read(self.address(), Namespace::parse(name.as_bytes())))?;
        let count = reply.get_i64("n").or_else(|_| reply.get_i32("n").map(i64::from));
        Ok(count.map_err(|error| self.unexpected_reply(error))?.try_into().unwrap_or(0))
    }

    /// Fails unless the account may read the collection, which need not exist.
    pub async fn try_find(&self, name: &str) -> Result<()> {
        let (database, collection) = name.split_once('.').unwrap_or_default();
        let database = database.to_owned();
        let command = doc! {
            "find": collection, "filter": { "_id": bson::Bson::MinKey }, "limit": 1, "singleBatch": true,
            "maxTimeMS": max_time_ms(self.timeout()),
        };
        let find = async move |client: Client| {
            refused(client.database(&database).run_command(command).as_raw().await, &[UNAUTHORIZED])
        };
        let reply = self.call(self.timeout(), find).await?;
        reply.map(drop).map_err(|_| may_not_read(self.address(), Namespace::parse(name.as_bytes())))
    }

    /// The last and the first documents on disk, which show both new and old shapes. `None` if the account may not read
    /// them.
    pub async fn sample(&self, name: &str) -> Result<Option<Vec<DocumentBuf>>> {
        self.both_ends(name, |direction| doc! { "hint": { "$natural": direction } }).await
    }

    /// The documents with the highest ids, from the top, and then those with the lowest. Every member and every `mongos`
    /// gives the same. There are none if the account may not read them, or if the name has become that of a view.
    pub async fn sample_by_id(&self, name: &str) -> Result<Vec<DocumentBuf>> {
        Ok(self.both_ends(name, |direction| doc! { "sort": { "_id": direction } }).await?.unwrap_or_default())
    }

    async fn both_ends(&self, name: &str, order: fn(i32) -> Document) -> Result<Option<Vec<DocumentBuf>>> {
        let (database, name) = name.split_once('.').unwrap_or_default();
        let (mut documents, mut seen) = (Vec::new(), BTreeSet::new());
        for direction in [-1, 1] {
            let database = database.to_owned();
            let mut command = doc! { "find": name, "limit": SAMPLE_FROM_EACH_END, "singleBatch": true };
            command.extend(order(direction));
            let find = async move |client: Client| {
                refused(
                    client.database(&database).run_command(command).as_raw().await,
                    &[UNAUTHORIZED, INVALID_PIPELINE_OPERATOR],
                )
            };
            let Ok(reply) = self.call(2 * self.timeout(), find).await? else { return Ok(None) };
            let batch = raw::Document::new(reply.as_bytes()).ok().and_then(|it| it.at(b"cursor.firstBatch"));
            let batch =
                batch.and_then(raw::Value::as_array).ok_or_else(|| self.unexpected_reply("no batch"))?;
            let batch = batch.fields().flatten().filter_map(|(_, document)| document.as_document());
            documents.extend(batch.filter(|it| seen.insert(it.bytes().to_vec())).map(DocumentBuf::from));
        }
        Ok(Some(documents))
    }
}

async fn list(client: &Client, database: &str, filter: Document) -> mongodb::error::Result<Vec<Collection>> {
    let command = doc! { "listCollections": 1, "filter": filter, "cursor": {} };
    let cursor =
        client.database(database).run_cursor_command(command).await?.with_type::<Utf8Lossy<Listed>>();
    let describe = |Utf8Lossy(Listed { name, kind, options })| Collection {
        name: format!("{database}.{name}"),
        kind,
        keeps_pre_images: options.change_stream_pre_and_post_images.get_bool("enabled").unwrap_or(false),
        is_capped: options.capped,
        has_collation: options.collation.is_some(),
    };
    cursor.map_ok(describe).try_collect().await
}
