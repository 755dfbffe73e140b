//! Reads documents from the collection that a change was made in, which by now may have another name, or none.

use futures_util::future::try_join_all;

use super::lookup::OplogLookup;
use super::member::OplogMember;
use crate::config::Settings;
use crate::event::{CollectionId, Namespace, Timestamp};
use crate::failure::Result;
use crate::mongo::{Found, Query, Router, UuidMismatch};
use crate::raw::DocumentBuf;

/// Finds nothing if the collection is gone.
pub async fn find_by_uuid<M: OplogMember>(
    lookup: &OplogLookup<M>,
    CollectionId { namespace, uuid }: CollectionId<'_>,
    filter: &DocumentBuf,
    time: Timestamp,
) -> Result<Found> {
    let query = Query { namespace, uuid, filter, time };
    let mut found = find(lookup, query).await?;
    loop {
        found = match &found.mismatch {
            None => return Ok(found),
            Some(UuidMismatch::Renamed(name)) => match Namespace::parse(name.as_bytes()) {
                new if may_follow(&lookup.settings, namespace, new) => {
                    find(lookup, Query { namespace: new, ..query }).await?
                }
                _ => return Ok(Found::default()),
            },
            Some(UuidMismatch::Unknown) => return find_in_successor(lookup, query).await,
        };
    }
}

/// A document may have migrated from the shard that changed it, and left an orphan there. So a cluster is read through
/// `mongos`.
async fn find<M: OplogMember>(lookup: &OplogLookup<M>, query: Query<'_>) -> Result<Found> {
    match &lookup.topology.router {
        Some(router) => router.find(query).await,
        None => Ok(lookup.readers[0].answer(async |member| member.find(query).await).await?.1),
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
/// oplog tells such a collection from one that was created after a drop.
async fn find_in_successor<M: OplogMember>(lookup: &OplogLookup<M>, query: Query<'_>) -> Result<Found> {
    let (Some(uuid), true) = (query.uuid, lookup.topology.is_cluster()) else { return Ok(Found::default()) };
    let uuid = DocumentBuf::of("ui", uuid).view().bytes().to_vec();
    let known = lookup.was_dropped.borrow().get(&uuid).copied();
    if known == Some(true) {
        return Ok(Found::default());
    }
    // Once the name has documents again, whatever took it from the old collection is complete, and in the oplog.
    let found = find(lookup, Query { uuid: None, ..query }).await?;
    if known.is_some() || found.documents.is_empty() {
        return Ok(found);
    }
    let ask = |shard| {
        lookup.ask_shard(shard, async move |it: &M| it.has_dropped(query.namespace, query.time).await)
    };
    let was_dropped = try_join_all((0..lookup.readers.len()).map(ask)).await?.contains(&true);
    lookup.was_dropped.borrow_mut().insert(uuid, was_dropped);
    Ok(if was_dropped { Found::default() } else { found })
}
