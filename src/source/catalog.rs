//! What the server says of its collections.

use bson::{Document, doc};
use futures_util::TryStreamExt;

use super::{Panel, Roster};
use crate::failure::Result;
use crate::order::Follow;

/// The full names of the collections that keep no pre-images, among those that this account may list.
pub async fn collections_without_pre_images(roster: &Roster) -> Result<Vec<String>> {
    let panel = Panel::new(roster.clone(), Follow::Primary, None);
    let listed = panel.ask(async |member| member.call(10 * member.patience(), list).await).await;
    listed.map(|(_, names)| names).or_else(|failures| failures.into_iter().next().map_or(Ok(Vec::new()), Err))
}

async fn list(client: mongodb::Client) -> mongodb::error::Result<Vec<String>> {
    let filter =
        doc! { "type": "collection", "options.changeStreamPreAndPostImages.enabled": { "$ne": true } };
    let mut names = Vec::new();
    for database in client.list_database_names().authorized_databases(true).await? {
        let command = doc! { "listCollections": 1, "filter": &filter, "cursor": {} };
        // A database that may not be listed is left to the check at its first change.
        let Ok(cursor) = client.database(&database).run_cursor_command(command).await else { continue };
        let collections: Vec<Document> = cursor.try_collect().await?;
        names.extend(
            collections.iter().filter_map(|it| Some(format!("{database}.{}", it.get_str("name").ok()?))),
        );
    }
    Ok(names)
}
