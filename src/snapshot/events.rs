//! Makes events of a snapshot's documents and markers. They go through the same stages as changes do.

use bytes::Bytes;
use xxhash_rust::xxh3::{xxh3_64, xxh3_128_with_seed};

use crate::event::{
    Change, DocumentKey, Event, EventBatch, EventId, Namespace, PreImageId, SourceEvent, Timestamp,
};
use crate::failure::Result;
use crate::oplog::not_understood;
use crate::raw::{Document, Malformed, Value};
use crate::state::{CollectionSnapshot, Key};

#[derive(Clone, Copy)]
pub enum Marker {
    Begin,
    End,
}

pub fn document_batch(
    snapshot: &CollectionSnapshot,
    time: Timestamp,
    documents: impl Iterator<Item = Bytes>,
) -> Result<EventBatch> {
    let filter = snapshot.purpose.filter();
    let id_of = |hash| match filter {
        Some(_) => EventId::of_partial_snapshot(time, snapshot.number, hash),
        None => EventId::of_snapshot(time, snapshot.number, hash),
    };
    // A malformed document is kept, and fails below.
    let documents =
        documents.filter(|raw| filter.zip(Document::new(raw).ok()).is_none_or(|(it, raw)| it.matches(raw)));
    documents_as_events(&snapshot.name, snapshot.shard_key(), documents, id_of)
}

/// `id_of` gets a hash of each document's namespace and key.
pub fn documents_as_events(
    name: &str,
    shard_key: Option<&Key>,
    documents: impl Iterator<Item = Bytes>,
    mut id_of: impl FnMut(u128) -> EventId,
) -> Result<EventBatch> {
    let mut buffers = Vec::from_iter([Bytes::from(name.to_owned())].into_iter().chain(documents));
    let count = buffers.len() - 1;
    if let Some(shard_key) = shard_key.filter(|key| !key.names().eq([b"_id"])) {
        // A malformed document gets any key here, and fails below.
        let key_of =
            |raw: &Bytes| shard_key.document_key(Document::new(raw).unwrap_or(Document::EMPTY)).into();
        buffers.extend(Vec::<Bytes>::from_iter(buffers[1..].iter().map(key_of)));
    }
    let (batch, outcome) = EventBatch::decode(buffers.into(), |buffers, events| {
        let (name, (documents, keys)) = (&buffers[0], buffers[1..].split_at(count));
        let (seed, namespace) = (xxh3_64(name), Namespace::parse(name));
        events.reserve(count);
        for (place, document) in documents.iter().enumerate() {
            let document = Document::new(document)?;
            let (key, named_by) = match keys.get(place).map(|fields| Document::new(fields)).transpose()? {
                Some(fields) => (DocumentKey::Fields(fields), fields.into()),
                None => {
                    let id = document.get("_id")?.unwrap_or(Value::NULL);
                    (DocumentKey::Id(id), id)
                }
            };
            let hash = xxh3_128_with_seed(named_by.bytes(), seed ^ named_by.kind() as u64);
            events.push(event(id_of(hash), namespace, Change::Insert { key, document }));
        }
        Ok::<_, Malformed>(())
    });
    let namespace = Namespace::parse(name.as_bytes());
    outcome.map(|()| batch).map_err(|error| not_understood(id_of(0), namespace, &error.into()))
}

/// At one time, the ids of a snapshot's markers sort on either side of its documents.
pub fn marker_batch(snapshot: &CollectionSnapshot, time: Timestamp, marker: Marker) -> EventBatch {
    let (batch, ()) = EventBatch::decode([Bytes::from(snapshot.name.clone())].into(), |buffers, events| {
        let (hash, change) = match marker {
            Marker::Begin => (0, Change::SnapshotBegin),
            Marker::End => (u128::MAX, Change::SnapshotEnd),
        };
        events.push(event(
            EventId::of_snapshot(time, snapshot.number, hash),
            Namespace::parse(&buffers[0]),
            change,
        ));
    });
    batch
}

/// For a collection that was dropped during a gap. `sequence` tells apart the drops of one time.
pub fn drop_batch(name: String, time: Timestamp, sequence: u64) -> EventBatch {
    let (batch, ()) = EventBatch::decode([Bytes::from(name)].into(), |buffers, events| {
        let id = EventId::of_sweep(time, sequence, xxh3_64(&buffers[0]));
        events.push(event(id, Namespace::parse(&buffers[0]), Change::Drop));
    });
    batch
}

#[inline]
fn event<'a>(id: EventId, namespace: Namespace<'a>, change: Change<'a>) -> SourceEvent<'a> {
    SourceEvent { event: Event::as_of_its_id(id, namespace, change), pre_image: PreImageId::default() }
}
