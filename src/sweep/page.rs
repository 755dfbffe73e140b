//! Turns a page of keys, and the documents that their lookup has found, into records.
//!
//! Kafka keeps no order between partitions, and many consumers go by the key alone. So where a document is deleted in
//! its old place, it is not published in its new one at once, but a moment later.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_64;

use super::stale_keys::{StaleKey, StaleKeys};
use crate::config::Settings;
use crate::event::{
    Change, DocumentKey, Event, EventBatch, EventId, Images, SourceEvent, Timestamp, document_hash,
};
use crate::failure::Result;
use crate::format::RecordSchemas;
use crate::oplog::not_understood;
use crate::raw::Malformed;
use crate::route::{Placement, RecordValue, place};
use crate::runtime::unix_millis;
use crate::sink::{Record, Records, Route};
use crate::snapshot::{FoundDocuments, documents_as_events};
use crate::state::Id;

/// What is to be published, in this order.
pub struct SweepPage {
    pub deletes: Records,
    pub documents: EventBatch,
}

pub struct PageBuilder<'a> {
    pub settings: &'a Settings,
    pub route: &'a Route,
    pub schemas: &'a RecordSchemas,
    pub time: Timestamp,
    /// See [`EventId::of_sweep`].
    pub sequence: &'a mut u64,
    /// For each key, whether another writer may have used it since the topic was read. Empty if the topic is not shared.
    pub may_be_rewritten: Vec<bool>,
    /// Set once such a key has been spared.
    pub has_spared_key: bool,
}

/// A document that was found, as the stream would publish it.
struct Placed {
    record_key: Vec<u8>,
    id: Option<Id>,
    /// `None` for every partition.
    partition: Option<i32>,
}

impl PageBuilder<'_> {
    /// Builds the page for the first `count` keys. Also returns the keys of the documents to publish a moment later.
    /// `None` if a document is in a cross-shard transaction that the stream has yet to publish.
    pub fn build(
        &mut self,
        stale: &StaleKeys,
        count: usize,
        found: &FoundDocuments,
        unsettled: &HashSet<u64>,
    ) -> Result<Option<(SweepPage, Vec<StaleKey>)>> {
        let (namespace, now_millis) = (self.route.namespace(), unix_millis());
        let unreadable =
            |time, error: Malformed| not_understood(EventId::of_sweep(time, 0, 0), namespace, &error.into());
        // The clock makes the ids of this session greater than those of an earlier one at the same watermark.
        *self.sequence = (*self.sequence).max(now_millis << 20);
        let all = self.events(found, found.documents.iter().cloned())?;
        let placed: Result<Vec<_>, _> =
            all.events().iter().map(|it| self.place(it, stale.partitions)).collect();
        let placed = placed.map_err(|error| unreadable(self.time, error))?;
        if placed
            .iter()
            .flat_map(|it| &it.id)
            .any(|id| unsettled.contains(&document_hash(namespace, id.value())))
        {
            return Ok(None);
        }
        // To the topic, a document that does not match its rule's filter does not exist.
        let is_published =
            |it: &SourceEvent<'_>| it.event.change.document().is_some_and(|it| self.route.plan.matches(it));
        let matching =
            found.documents.iter().zip(placed).zip(all.events()).filter(|(_, event)| is_published(event));
        let (found_documents, placed): (Vec<_>, Vec<_>) = matching.map(|(pair, _)| pair).unzip();
        let mut by_key = HashMap::<&[u8], Vec<Option<i32>>>::new();
        placed.iter().for_each(|it| by_key.entry(&it.record_key).or_default().push(it.partition));

        let (mut deletes, mut in_place) = (Records::default(), HashSet::new());
        for (place, key) in stale.keys.iter().take(count).enumerate() {
            let homes = by_key.get(&key.record_key[..]);
            let is_home = |partition| {
                homes.is_some_and(|all| all.iter().any(|home| home.is_none_or(|it| it == partition)))
            };
            let partitions = Vec::from_iter(key.partitions.iter().copied().filter(|&it| !is_home(it)));
            if partitions.is_empty() {
                in_place.insert(&key.record_key[..]);
            } else if self.may_be_rewritten.get(place) == Some(&true) && !key.is_shared {
                self.has_spared_key = true;
            } else {
                let appended =
                    self.append_delete(key, &partitions, homes.is_some(), now_millis, &mut deletes);
                appended.map_err(|error| unreadable(self.time, error))?;
            }
        }
        let is_in_place = |placed: &Placed| in_place.contains(&placed.record_key[..]);
        let published = found_documents
            .into_iter()
            .zip(&placed)
            .filter(|(_, it)| stale.publishes_documents && is_in_place(it));
        let documents = self.events(found, published.map(|(document, _)| document.clone()))?;
        // That also takes in a document whose `_id` equals one that was looked up, but gives another record key.
        let moved = placed.iter().filter(|it| !is_in_place(it));
        let moved = moved.map(|it| StaleKey::to_publish(it.record_key.clone(), it.id.clone()));
        Ok(Some((SweepPage { deletes, documents }, moved.collect())))
    }

    fn events(
        &mut self,
        found: &FoundDocuments,
        documents: impl Iterator<Item = Bytes>,
    ) -> Result<EventBatch> {
        let route = self.route;
        documents_as_events(&route.destination.namespace, found.shard_key.as_ref(), documents, |hash| {
            self.next_id(hash as u64)
        })
    }

    fn next_id(&mut self, key_hash: u64) -> EventId {
        *self.sequence += 1;
        EventId::of_sweep(self.time, *self.sequence, key_hash)
    }

    fn place(
        &self,
        SourceEvent { event, .. }: &SourceEvent<'_>,
        partitions: i32,
    ) -> Result<Placed, Malformed> {
        let mut record_key = Vec::new();
        self.route.key.write(&mut record_key, event, self.schemas.key)?;
        let (placement, _) = place(event, Images::default(), &self.route.plan.partitioning)?;
        let id = event.change.key().and_then(DocumentKey::id).map(Id::new);
        Ok(Placed { partition: placement.partition(&record_key, partitions), id, record_key })
    }

    /// A document that `lives_on` in another partition gets no delete event if a tombstone will do, as for a change of
    /// its partition field.
    fn append_delete(
        &mut self,
        stale: &StaleKey,
        partitions: &[i32],
        lives_on: bool,
        now_millis: u64,
        records: &mut Records,
    ) -> Result<(), Malformed> {
        let (route, id, start) = (self.route, self.next_id(xxh3_64(&stale.record_key)), records.bytes.len());
        let key = stale.document_key.as_ref().map(|it| it.view()).or(stale.id.as_ref().map(Id::document));
        let has_tombstone = (route.has_tombstones() && !stale.is_shared) || key.is_none();
        if let Some(key) =
            key.filter(|_| route.plan.value == RecordValue::Event && !(lives_on && has_tombstone))
        {
            let event =
                Event::as_of_its_id(id, route.namespace(), Change::Delete { key: DocumentKey::Fields(key) });
            let (schema, mode) = (&self.schemas.value, self.settings.json);
            route.value.write(
                &mut records.bytes,
                (&event, Images::default(), None),
                schema,
                mode,
                now_millis,
            )?;
        }
        let value = start..records.bytes.len();
        records.bytes.extend_from_slice(&stale.record_key);
        for &partition in partitions {
            let record = Record {
                id,
                operation: "delete",
                destination: Arc::clone(&route.destination),
                placement: Placement::Partition(partition),
                is_moved: lives_on,
                key: value.end..records.bytes.len(),
                value: value.clone(),
                extras: None,
            };
            let tombstone = (has_tombstone && !value.is_empty()).then(|| record.tombstone());
            records.index.extend([record].into_iter().chain(tombstone));
        }
        records.first.get_or_insert(id);
        records.events += 1;
        records.swept_keys += 1;
        Ok(())
    }
}
