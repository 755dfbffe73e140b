//! Reads documents from the collection that a change was made in, which by now may have another name, or none.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::config::Settings;
use crate::event::{CollectionId, Namespace, Timestamp};
use crate::failure::Result;
use crate::mongo::{Found, Query, UuidMismatch};
use crate::raw::DocumentBuf;

/// For each UUID that the cluster no longer has: whether its collection was dropped, and not resharded or moved.
pub type KnownDrops = RefCell<HashMap<Vec<u8>, bool>>;

/// What lookups need of a source.
pub trait DocumentReader {
    fn settings(&self) -> &Settings;

    /// `None` for a replica set, where a collection never gets another UUID.
    fn known_drops(&self) -> Option<&KnownDrops>;

    async fn find(&self, query: Query<'_>) -> Result<Found>;

    /// Whether a client has dropped the collection of this name, or renamed another over it, at `since` or later.
    async fn has_dropped(&self, namespace: Namespace<'_>, since: Timestamp) -> Result<bool>;
}

/// Finds nothing if the collection is gone.
pub async fn find_by_uuid(
    reader: &impl DocumentReader,
    CollectionId { namespace, uuid }: CollectionId<'_>,
    filter: &DocumentBuf,
    time: Timestamp,
) -> Result<Found> {
    let query = Query { namespace, uuid, filter, time };
    let mut found = reader.find(query).await?;
    loop {
        found = match &found.mismatch {
            None => return Ok(found),
            Some(UuidMismatch::Renamed(name)) => match Namespace::parse(name.as_bytes()) {
                new if may_follow(reader.settings(), namespace, new) => {
                    reader.find(Query { namespace: new, ..query }).await?
                }
                _ => return Ok(Found::default()),
            },
            Some(UuidMismatch::Unknown) => return find_in_successor(reader, query).await,
        };
    }
}

/// The event is published under the old name and its rules. It must not carry what was written under a new name that is
/// not watched, or that hides other fields.
fn may_follow(settings: &Settings, old: Namespace<'_>, new: Namespace<'_>) -> bool {
    let mut rules_of_new = settings.rules.list.iter().filter(|rule| rule.collections.matches(new));
    settings.decoder.filter.watches(new)
        && rules_of_new.all(|rule| !rule.redacts() || rule.collections.matches(old))
}

/// A cluster that reshards or moves a collection gives it a new UUID, and the stream shows nothing of that. Only the
/// history tells such a collection from one that was created after a drop.
async fn find_in_successor(reader: &impl DocumentReader, query: Query<'_>) -> Result<Found> {
    let Some((uuid, known_drops)) = query.uuid.zip(reader.known_drops()) else { return Ok(Found::default()) };
    let uuid = DocumentBuf::of("ui", uuid).view().bytes().to_vec();
    let known = known_drops.borrow().get(&uuid).copied();
    if known == Some(true) {
        return Ok(Found::default());
    }
    // Once the name has documents again, whatever took it from the old collection is complete, and in the oplog.
    let found = reader.find(Query { uuid: None, ..query }).await?;
    if known.is_some() || found.documents.is_empty() {
        return Ok(found);
    }
    let was_dropped = reader.has_dropped(query.namespace, query.time).await?;
    known_drops.borrow_mut().insert(uuid, was_dropped);
    Ok(if was_dropped { Found::default() } else { found })
}
