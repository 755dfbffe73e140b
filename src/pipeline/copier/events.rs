//! The events of a copy. They leave through the same outlet as changes do.

use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::event::{Change, Commit, DocumentKey, Event, EventId, Images, Timestamp};
use crate::failure::Result;
use crate::pipeline::outlet::Outlet;
use crate::pipeline::stop::not_understood;
use crate::raw::{Document, Malformed, Value};
use crate::snapshot::CollectionCopy;
use crate::source::snapshot::Chunk;

pub async fn publish_chunk(
    outlet: &mut Outlet<'_>,
    copy: &CollectionCopy,
    time: Timestamp,
    chunk: &Chunk,
) -> Result<()> {
    let route = outlet.route_of(copy.namespace());
    let seed = xxh3_64(copy.name.as_bytes());
    let shard_key = copy.shard_key().filter(|key| !key.names().eq([b"_id"]));
    for document in chunk.documents() {
        let (id, document) = with_id(document).map_err(|error| {
            not_understood(EventId::of_copy(time, copy.number, 0), copy.namespace(), &error.into())
        })?;
        let fields = shard_key.map(|key| key.document_key(document));
        let (key, named_by) = match &fields {
            Some(fields) => (DocumentKey::Fields(fields.view()), fields.view().into()),
            None => (DocumentKey::Id(id), id),
        };
        let hash = xxh3_128_with_seed(named_by.bytes(), seed ^ named_by.kind() as u64);
        let event = event(copy, time, hash, Change::Insert { key, document });
        outlet.publish(&event, Images::default(), Images::default(), &route).await?;
    }
    Ok(())
}

/// At one time, a copy's markers sort on either side of its documents.
pub async fn publish_marker(
    outlet: &mut Outlet<'_>,
    copy: &CollectionCopy,
    time: Timestamp,
    marker: Change<'_>,
) -> Result<()> {
    let hash = if matches!(marker, Change::SnapshotBegin) { 0 } else { u128::MAX };
    let route = outlet.route_of(copy.namespace());
    outlet.publish(&event(copy, time, hash, marker), Images::default(), Images::default(), &route).await
}

#[inline]
fn with_id(document: Result<Document<'_>, Malformed>) -> Result<(Value<'_>, Document<'_>), Malformed> {
    Ok((document?.get("_id")?.unwrap_or(Value::NULL), document?))
}

#[inline]
fn event<'a>(copy: &'a CollectionCopy, ts: Timestamp, hash: u128, change: Change<'a>) -> Event<'a> {
    let commit = Commit { ts, wall_millis: Some(i64::from(ts.seconds) * 1000), transaction: None };
    Event { id: EventId::of_copy(ts, copy.number, hash), commit, namespace: copy.namespace(), change }
}
