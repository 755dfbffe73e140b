//! What the server says of its collections.

use std::collections::BTreeSet;

use bson::{Document, Utf8Lossy, doc};
use futures_util::TryStreamExt;
use serde::Deserialize;

use super::error::{UNAUTHORIZED, refused};
use super::member::Member;
use crate::code::Code;
use crate::event::Namespace;
use crate::failure::{Failure, Result};
use crate::raw::{self, DocumentBuf};

const INVALID_NAMESPACE: i32 = 73;

const SAMPLE_FROM_EACH_END: i32 = 100;

#[derive(Debug, Clone)]
pub struct Collection {
    /// In full, as `db.coll`.
    pub name: String,
    /// `collection`, `view` or `timeseries`.
    pub kind: String,
    pub keeps_pre_images: bool,
    pub is_capped: bool,
}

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
}

impl Collection {
    pub fn namespace(&self) -> Namespace<'_> {
        Namespace::parse(self.name.as_bytes())
    }

    pub fn holds_documents(&self) -> bool {
        self.kind == "collection"
    }

    pub fn is_time_series(&self) -> bool {
        self.kind == "timeseries"
    }
}

impl Member {
    pub async fn databases(&self) -> Result<Vec<String>> {
        let list = async |client: mongodb::Client| {
            refused(client.list_database_names().authorized_databases(false).await, &[UNAUTHORIZED])
        };
        self.call(10 * self.patience(), list).await?.map_err(|_| {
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
        Ok(match self.call(10 * self.patience(), list).await? {
            Err(UNAUTHORIZED) => None,
            listed => Some(listed.unwrap_or_default()),
        })
    }

    /// The first and the last documents on disk, which show both old and new shapes. `None` if the account may not
    /// read them.
    pub async fn sample(&self, collection: &Collection) -> Result<Option<Vec<DocumentBuf>>> {
        let (database, name) = collection.name.split_once('.').unwrap_or_default();
        let mut documents = BTreeSet::new();
        for direction in [1, -1] {
            let database = database.to_owned();
            let command = doc! {
                "find": name, "hint": { "$natural": direction }, "limit": SAMPLE_FROM_EACH_END, "singleBatch": true,
            };
            let find = async move |client: mongodb::Client| {
                refused(client.database(&database).run_command(command).as_raw().await, &[UNAUTHORIZED])
            };
            let Ok(reply) = self.call(2 * self.patience(), find).await? else { return Ok(None) };
            let batch = raw::Document::new(reply.as_bytes()).ok().and_then(|it| it.at(b"cursor.firstBatch"));
            let batch =
                batch.and_then(raw::Value::as_array).ok_or_else(|| self.unexpected_reply("no batch"))?;
            documents.extend(batch.fields().flatten().map(|(_, document)| document.bytes().to_vec()));
        }
        Ok(Some(
            documents.iter().flat_map(|bytes| raw::Document::new(bytes)).map(DocumentBuf::from).collect(),
        ))
    }
}

async fn list(
    client: &mongodb::Client,
    database: &str,
    filter: Document,
) -> mongodb::error::Result<Vec<Collection>> {
    let command = doc! { "listCollections": 1, "filter": filter, "cursor": {} };
    let cursor =
        client.database(database).run_cursor_command(command).await?.with_type::<Utf8Lossy<Listed>>();
    let describe = |Utf8Lossy(Listed { name, kind, options })| Collection {
        name: format!("{database}.{name}"),
        kind,
        keeps_pre_images: options.change_stream_pre_and_post_images.get_bool("enabled").unwrap_or(false),
        is_capped: options.capped,
    };
    cursor.map_ok(describe).try_collect().await
}
