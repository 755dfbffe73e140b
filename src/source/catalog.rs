//! What the server says of its collections.

use bson::{Document, Utf8Lossy, doc};
use futures_util::TryStreamExt;
use serde::Deserialize;

use super::cluster::Router;
use super::error::{UNAUTHORIZED, refused};
use super::member::Member;
use super::{Panel, Roster};
use crate::event::Namespace;
use crate::failure::{Failure, Result};
use crate::order::Follow;

const INVALID_NAMESPACE: i32 = 73;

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
}

/// The collections that this account may list, which may be none.
pub async fn visible_collections(roster: &Roster, router: Option<&Router>) -> Result<Vec<Collection>> {
    let list = async |client: mongodb::Client| {
        let mut collections = Vec::new();
        for database in client.list_database_names().authorized_databases(true).await? {
            collections.extend(list(&client, &database, doc! {}).await.unwrap_or_default());
        }
        Ok(collections)
    };
    if let Some(router) = router {
        let member = router.member().await?;
        return member.call(10 * member.patience(), list).await;
    }
    let panel = Panel::new(roster.clone(), Follow::Primary, None);
    let listed = panel.ask(async |member| member.call(10 * member.patience(), list).await).await;
    listed.map(|(_, names)| names).or_else(|failures| failures.into_iter().next().map_or(Ok(Vec::new()), Err))
}

impl Member {
    pub async fn databases(&self) -> Result<Vec<String>> {
        let list = async |client: mongodb::Client| {
            refused(client.list_database_names().authorized_databases(false).await, &[UNAUTHORIZED])
        };
        self.call(10 * self.patience(), list).await?.map_err(|_| {
            Failure::lasting(
                format!(
                    "MongoDB at {} does not let this account list its databases, as a snapshot must",
                    self.address()
                ),
                "grant it `listDatabases`, or name each database in --include",
            )
        })
    }

    pub async fn collections(&self, database: &str, filter: Document) -> Result<Vec<Collection>> {
        let name = database.to_owned();
        let list = async move |client| {
            refused(list(&client, &name, filter).await, &[UNAUTHORIZED, INVALID_NAMESPACE])
        };
        match self.call(10 * self.patience(), list).await? {
            Err(UNAUTHORIZED) => Err(Failure::lasting(
                format!(
                    "MongoDB at {} does not let this account list the collections of {database:?}",
                    self.address()
                ),
                "grant it `listCollections` and `find` there, as the role `read` does, or --exclude that database",
            )),
            listed => Ok(listed.unwrap_or_default()),
        }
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
