//! What the server says of its collections.

use bson::{Document, doc};
use futures_util::TryStreamExt;
use serde::Deserialize;

use super::{Panel, Roster};
use crate::failure::Result;
use crate::order::Follow;

#[derive(Debug, Clone)]
pub struct Collection {
    /// In full, as `db.coll`.
    pub name: String,
    /// `collection`, `view` or `timeseries`.
    pub kind: String,
    pub keeps_pre_images: bool,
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
}

impl Collection {
    pub fn holds_documents(&self) -> bool {
        self.kind == "collection"
    }
}

/// The collections that this account may list, which may be none.
pub async fn visible_collections(roster: &Roster) -> Result<Vec<Collection>> {
    let list = async |client: mongodb::Client| {
        let mut collections = Vec::new();
        for database in client.list_database_names().authorized_databases(true).await? {
            collections.extend(list(&client, &database, doc! {}).await.unwrap_or_default());
        }
        Ok(collections)
    };
    let panel = Panel::new(roster.clone(), Follow::Primary, None);
    let listed = panel.ask(async |member| member.call(10 * member.patience(), list).await).await;
    listed.map(|(_, names)| names).or_else(|failures| failures.into_iter().next().map_or(Ok(Vec::new()), Err))
}

async fn list(
    client: &mongodb::Client,
    database: &str,
    filter: Document,
) -> mongodb::error::Result<Vec<Collection>> {
    let command = doc! { "listCollections": 1, "filter": filter, "cursor": {} };
    let cursor = client.database(database).run_cursor_command(command).await?.with_type::<Listed>();
    let describe = |Listed { name, kind, options }| Collection {
        name: format!("{database}.{name}"),
        kind,
        keeps_pre_images: options.change_stream_pre_and_post_images.get_bool("enabled").unwrap_or(false),
    };
    cursor.map_ok(describe).try_collect().await
}
