//! The last stage: turns events into records, which are lines or else have keys and partitions.
//!
//! Encoding changes nothing but the buffers that it returns, so any thread can encode any slice of a batch.

use std::sync::Arc;

use tracing::warn;

use super::enriched::{EnrichedEvent, FailedAt};
use super::fields::{unreadable, with_published_fields};
use super::parallel::map_slices;
use crate::code::Code;
use crate::config::{Framing, Settings, Unmatched};
use crate::event::{Change, Event, EventId};
use crate::failure::Result;
use crate::format::key::{self, RecordKey};
use crate::format::metadata::Metadata;
use crate::format::{JsonMode, Written};
use crate::route::{KeyHash, Placement, RecordValue, place};
use crate::runtime::unix_millis;
use crate::sink::{Extras, MetadataRoute, Record, Records, Route};
use crate::state::TransactionCount;
use crate::telemetry::Totals;

/// What became of a slice of events.
#[derive(Default)]
struct EncodedSlice<'a> {
    /// There are several only if a large record had to begin a part of its own.
    parts: Vec<Records>,
    /// Those that had invalid UTF-8.
    repaired: Vec<&'a Event<'a>>,
    rest_values: u64,
    failed: Option<FailedAt>,
}

pub struct Encoder<'a> {
    mode: JsonMode,
    is_keyed: bool,
    key: RecordKey,
    unmatched: &'a Unmatched,
    transactions: Option<MetadataRoute>,
    totals: &'a Totals,
}

/// Where a document goes, and what it was partitioned by before this change, if that differs.
type Places = (Placement, Option<KeyHash>);

impl<'s> Encoder<'s> {
    pub fn new(settings: &'s Settings, totals: &'s Totals, transactions: Option<MetadataRoute>) -> Self {
        let is_keyed = settings.framing() == Framing::Keyed;
        Self {
            mode: settings.json,
            is_keyed,
            key: settings.key,
            unmatched: &settings.unmatched,
            transactions,
            totals,
        }
    }

    /// The records in parts, each with the id of its first event. The caller must stop at a failure.
    pub fn encode(
        &self,
        events: &[EnrichedEvent<'_>],
    ) -> impl Iterator<Item = Result<(EventId, Records), FailedAt>> {
        let slices =
            map_slices(events, EnrichedEvent::size_hint, |slice, bytes| self.encode_slice(slice, bytes));
        slices.flat_map(|EncodedSlice { parts, repaired, rest_values, failed }| {
            self.totals.rest_values.add(rest_values);
            repaired.into_iter().for_each(|event| self.report_repair(event));
            parts.into_iter().filter_map(|part| Some(Ok((part.first?, part)))).chain(failed.map(Err))
        })
    }

    /// It stops at the first event that fails, and keeps nothing of that one.
    fn encode_slice<'a>(&self, slice: &[EnrichedEvent<'a>], size_hint: usize) -> EncodedSlice<'a> {
        let (now_millis, mut encoded, mut records) =
            (unix_millis(), EncodedSlice::default(), Records::default());
        // JSON is somewhat larger than BSON.
        records.bytes.reserve(size_hint + size_hint / 4);
        records.index.reserve(if self.is_keyed { slice.len() } else { 0 });
        for enriched in slice.iter().filter(|it| it.has_record()) {
            let (event, start, first_record) = (enriched.event, records.bytes.len(), records.index.len());
            match self.append_with_marks(enriched, &mut records, now_millis) {
                Ok(Written { repaired_text, rest_values }) => {
                    encoded.repaired.extend(repaired_text.then_some(event));
                    encoded.rest_values += rest_values;
                }
                Err(failure) => {
                    records.bytes.truncate(start);
                    records.index.truncate(first_record);
                    encoded.failed = Some(FailedAt { event: event.id, failure });
                    break;
                }
            }
            let is_of_snapshot = event.id.is_of_snapshot();
            if self.is_keyed && start > 0 && records.bytes.len() - start >= Record::LARGE && !is_of_snapshot {
                let large = records.split_off(start, first_record);
                encoded.parts.push(std::mem::replace(&mut records, large));
            }
            records.first.get_or_insert(event.id);
            records.events += 1;
            let Route { counts_slot, destination, .. } = enriched.route;
            let slot = counts_slot.get_or_init(|| self.totals.collections.slot_of(&destination.namespace));
            records.counts.note(*slot, event);
            records.snapshot_events += u64::from(is_of_snapshot);
        }
        encoded.parts.push(records);
        encoded
    }

    #[cold]
    fn report_repair(&self, event: &Event<'_>) {
        let total = self.totals.repaired_events.add(1);
        warn!(
            code = %Code::InvalidUtf8,
            ns = event.namespace.full_name(),
            event = %event.id,
            total,
            "invalid UTF-8 in {} of {} was replaced with U+FFFD (event {}; such events so far: {total})",
            key::shown(event),
            event.namespace,
            event.id
        );
    }

    /// Also writes the ends of the transactions before it, and the beginning of its own.
    #[inline]
    fn append_with_marks(
        &self,
        enriched: &EnrichedEvent<'_>,
        records: &mut Records,
        now_millis: u64,
    ) -> Result<Written> {
        let EnrichedEvent { event, route, marks, .. } = *enriched;
        route.check_spelling(self.unmatched)?;
        if let Some((marks, transactions)) = marks.zip(self.transactions.as_ref()) {
            marks.ended.iter().for_each(|ended| self.append_end(records, ended));
            if let Some(place) = marks.place.as_ref().filter(|place| place.total_order == 1) {
                let begin = Metadata::begin(&place.id, event.id, event.commit.millis());
                transactions.append(records, begin, event.id, Placement::ByKey);
            }
        }
        let places =
            place(event, enriched.exact, &route.plan.partitioning).map_err(|it| unreadable(event, it))?;
        match (&route.plan.redaction, &route.plan.renaming) {
            (None, None) => self.append(enriched, places, records, now_millis),
            _ => with_published_fields(enriched, self.key, |it| self.append(it, places, records, now_millis)),
        }
    }

    pub fn append_end(&self, records: &mut Records, ended: &TransactionCount) {
        let (first, TransactionCount { id, wall_millis, events, .. }) = (ended.first_event(), ended);
        let end = Metadata::end(id, first, *wall_millis, events);
        if let Some(route) = &self.transactions {
            route.append(records, end, first, Placement::ByKey);
        }
    }

    fn append(
        &self,
        enriched: &EnrichedEvent<'_>,
        (placement, left): Places,
        records: &mut Records,
        now_millis: u64,
    ) -> Result<Written> {
        let EnrichedEvent { event, images, route, schemas, .. } = *enriched;
        let in_transaction = enriched.place_in_transaction();
        let extras = in_transaction.filter(|_| self.is_keyed).map(Extras::of_transaction);
        if let Some(outbox) = &route.outbox {
            return outbox
                .append(records, event, extras.unwrap_or_default(), self.totals)
                .map(|()| Written::default());
        }
        let (Records { bytes, index, .. }, malformed) = (records, |error| unreadable(event, error));
        let (start, parts) = (bytes.len(), (event, images, in_transaction));
        let written =
            route.value.write(bytes, parts, &schemas.value, self.mode, now_millis).map_err(malformed)?;

        if self.is_keyed {
            let value = start..bytes.len();
            route.key.write(bytes, event, schemas.key).map_err(malformed)?;
            let record = Record {
                id: event.id,
                operation: event.change.operation(),
                destination: Arc::clone(&route.destination),
                placement,
                is_moved: false,
                key: value.end..bytes.len(),
                value,
                extras: extras.map(Arc::new),
            };
            push_records(index, record, enriched, left);
        } else {
            bytes.push(b'\n');
        }
        Ok(written)
    }
}

/// The record, with the tombstones and the records for other partitions or topics that go with it.
#[inline]
fn push_records(
    index: &mut Vec<Record>,
    record: Record,
    enriched: &EnrichedEvent<'_>,
    left: Option<KeyHash>,
) {
    let plan = &enriched.route.plan;
    let whole_events = plan.value == RecordValue::Event;
    if let (Some(from), Placement::ByHash(to)) = (left, record.placement) {
        let in_old_partition =
            Record { placement: Placement::OldPartition { from, to }, is_moved: true, ..record.clone() };
        let tombstone = (plan.tombstones || !whole_events).then(|| in_old_partition.tombstone());
        index.extend(whole_events.then_some(in_old_partition).into_iter().chain(tombstone));
    }
    let deleted = matches!(enriched.event.change, Change::Delete { .. });
    let second = match enriched.second_destination {
        Some(destination) => Some(Record { destination: Arc::clone(destination), ..record.clone() }),
        None => (deleted && whole_events && plan.tombstones).then(|| record.tombstone()),
    };
    index.push(record);
    index.extend(second);
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use super::*;
    use crate::event::ShardId;
    use crate::event::{Commit, DocumentKey, Namespace, Timestamp};
    use crate::pipeline::enriched::RoutedEvent;
    use crate::raw::Document;
    use crate::sink::Routes;
    use crate::testing::{bytes, settings};

    #[test]
    fn a_part_is_bounded_even_if_the_events_are_all_key() {
        let (settings, totals) = (settings(&[]), Totals::default());
        let (key, namespace) = (bytes(&doc! { "_id": "k".repeat(20_000) }), Namespace::parse(b"db.items"));
        let event = Event {
            id: EventId::of_change(Timestamp::ZERO, ShardId(0), 0),
            commit: Commit { ts: Timestamp::ZERO, wall_millis: None, transaction: None },
            namespace,
            change: Change::Delete { key: DocumentKey::Fields(Document::new(&key).unwrap()) },
        };
        let (route, pre_image) = (Routes::new(&settings).get(namespace), &Default::default());
        let routed = RoutedEvent { event: &event, pre_image, route, second_destination: None };
        let events = Vec::from_iter((0..1000).map(|_| EnrichedEvent::without_images(&routed)));
        let parts = Vec::from_iter(Encoder::new(&settings, &totals, None).encode(&events).flatten());
        assert!(parts.iter().all(|(_, part)| part.bytes.len() <= 256 << 10));
        assert_eq!(parts.iter().map(|(_, part)| part.events).sum::<u64>(), 1000);
    }
}
