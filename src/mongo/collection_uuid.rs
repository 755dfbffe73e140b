//! Finds a collection by its UUID, which it keeps when it is renamed within its database.

use bson::{Bson, Document, doc};

use super::server::Server;
use crate::failure::Result;
use crate::raw::{DocumentBuf, Value};

/// What a database's list of collections says of a UUID.
#[derive(PartialEq, Eq)]
pub enum UuidLookup {
    Named(String),
    Absent,
    Denied,
}

pub fn to_bson(member: &Server, uuid: Value<'_>) -> Result<Bson> {
    let holder = Document::from_reader(DocumentBuf::of("ui", uuid).view().bytes());
    Ok(holder.map_err(|error| member.unexpected_reply(error))?.remove("ui").unwrap_or_default())
}

pub async fn look_up_uuid(member: &Server, database: &str, uuid: &Bson) -> Result<UuidLookup> {
    Ok(match member.collections_if_permitted(database, doc! { "info.uuid": uuid }).await? {
        Some(found) => found.into_iter().next().map_or(UuidLookup::Absent, |it| UuidLookup::Named(it.name)),
        None => UuidLookup::Denied,
    })
}
