//! The events of a copy. They leave through the same outlet as changes do.

use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::event::{Change, Commit, DocumentKey, Event, EventId, Namespace, Timestamp};
use crate::failure::Result;
use crate::pipeline::encode::Publication;
use crate::pipeline::outlet::Outlet;
use crate::pipeline::stop::not_understood;
use crate::raw::{Document, Malformed, Value};
use crate::snapshot::CollectionCopy;

pub async fn publish_documents<'d>(
    outlet: &mut Outlet<'_>,
    copy: &CollectionCopy,
    time: Timestamp,
    documents: impl Iterator<Item = Result<Document<'d>, Malformed>>,
) -> Result<()> {
    let documents = documents.map(with_id).collect::<Result<Vec<_>, _>>().map_err(|error| {
        not_understood(EventId::of_copy(time, copy.number, 0), copy.namespace(), &error.into())
    })?;
    let shard_key = copy.shard_key().filter(|key| !key.names().eq([b"_id"]));
    let keys = Vec::from_iter(documents.iter().filter_map(|&(_, it)| Some(shard_key?.document_key(it))));
    let (seed, namespace) = (xxh3_64(copy.name.as_bytes()), copy.namespace());
    let events = documents.iter().enumerate().map(|(place, &(id, document))| {
        let (key, named_by) = match keys.get(place) {
            Some(fields) => (DocumentKey::Fields(fields.view()), fields.view().into()),
            None => (DocumentKey::Id(id), id),
        };
        let hash = xxh3_128_with_seed(named_by.bytes(), seed ^ named_by.kind() as u64);
        event(EventId::of_copy(time, copy.number, hash), namespace, Change::Insert { key, document })
    });
    publish(outlet, copy, &Vec::from_iter(events)).await
}

/// At one time, a copy's markers sort on either side of its documents.
pub async fn publish_marker(
    outlet: &mut Outlet<'_>,
    copy: &CollectionCopy,
    time: Timestamp,
    marker: Change<'_>,
) -> Result<()> {
    let hash = if matches!(marker, Change::SnapshotBegin) { 0 } else { u128::MAX };
    publish(outlet, copy, &[event(EventId::of_copy(time, copy.number, hash), copy.namespace(), marker)]).await
}

async fn publish(outlet: &mut Outlet<'_>, copy: &CollectionCopy, events: &[Event<'_>]) -> Result<()> {
    let route = outlet.route_of(copy.namespace());
    let publications = events.iter().map(|event| Publication::new(event, &route)).collect();
    outlet.publish(publications).await.map_err(|(_, failure)| failure)
}

#[inline]
fn with_id(document: Result<Document<'_>, Malformed>) -> Result<(Value<'_>, Document<'_>), Malformed> {
    Ok((document?.get("_id")?.unwrap_or(Value::NULL), document?))
}

#[inline]
fn event<'a>(id: EventId, namespace: Namespace<'a>, change: Change<'a>) -> Event<'a> {
    let commit = Commit { ts: id.ts, wall_millis: Some(i64::from(id.ts.seconds) * 1000), transaction: None };
    Event { id, commit, namespace, change }
}
