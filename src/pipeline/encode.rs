//! The fourth stage: turns events into records, which are lines or else have keys and partitions.
//!
//! Encoding changes nothing but the buffers that it returns, so any thread can encode any slice of a batch.

use std::sync::Arc;

use tracing::warn;

use super::parallel::map_slices;
use super::route::RoutedEvent;
use crate::code::Code;
use crate::config::{Framing, Settings, Unmatched};
use crate::event::{Change, DocumentKey, Event, EventId, Images};
use crate::failure::{Failure, Result};
use crate::format::{JsonMode, RecordSchemas, ValueFormat, Written, key};
use crate::oplog::{DecodeError, not_understood};
use crate::raw::{Document, Malformed};
use crate::route::{KeyHash, Placement, RecordValue, Redacted, Redaction, place};
use crate::runtime::unix_millis;
use crate::sink::{Destination, Record, Records, Route};
use crate::telemetry::Totals;

/// Roughly what an event's own fields take.
const EVENT_BYTES: usize = 256;

/// An event, with all that it is published with.
pub struct EnrichedEvent<'a> {
    pub event: &'a Event<'a>,
    pub route: &'a Route,
    pub schemas: &'a RecordSchemas,
    pub images: Images<'a>,
    /// The images that pre-images give, whether or not they are published.
    pub exact: Images<'a>,
    /// The document as it is now, if that has been looked up, whether or not it is published.
    pub current: Option<Document<'a>>,
    /// The other end of a rename, if it has a topic of its own.
    pub second_destination: Option<&'a Arc<Destination>>,
}

/// The event that could not be published, and why. All before it have been.
pub struct FailedAt {
    pub event: EventId,
    pub failure: Failure,
}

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
    unmatched: &'a Unmatched,
    totals: &'a Totals,
}

/// Where a document goes, and what it was partitioned by before this change, if that differs.
type Places = (Placement, Option<KeyHash>);

impl<'a> EnrichedEvent<'a> {
    #[inline]
    pub fn without_images(RoutedEvent { event, route, second_destination, .. }: &'a RoutedEvent<'a>) -> Self {
        let (images, exact) = Default::default();
        let (schemas, second_destination) = (RecordSchemas::none(), second_destination.as_ref());
        Self { event, route, schemas, images, exact, current: None, second_destination }
    }

    /// The document after the change, before redaction.
    #[inline]
    pub fn document(&self) -> Option<Document<'a>> {
        self.event.change.document().or(self.images.after)
    }

    /// An estimate of its record's size.
    #[inline]
    pub fn size_hint(&self) -> usize {
        let body = match &self.event.change {
            Change::Update { description, form, .. } => description.path_bytes() + form.bytes(),
            change => change.document().map_or(0, |document| document.bytes().len()),
        };
        let key = match self.event.change.key() {
            Some(DocumentKey::Fields(fields)) => fields.bytes().len(),
            Some(DocumentKey::Id(id)) => id.size(),
            None => 0,
        };
        let [before, after] =
            [self.images.before, self.images.after].map(|it| it.map_or(0, |it| it.bytes().len()));
        // A keyed record has the key twice.
        EVENT_BYTES
            + self.route.destination.key_schema_bytes
            + self.route.value.bytes(&self.schemas.value)
            + 2 * key
            + body
            + before
            + after
    }
}

impl<'s> Encoder<'s> {
    pub fn new(settings: &'s Settings, totals: &'s Totals) -> Self {
        let is_keyed = settings.framing() == Framing::Keyed;
        Self { mode: settings.json, is_keyed, unmatched: &settings.unmatched, totals }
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
        for enriched in slice {
            let (event, start, first_record) = (enriched.event, records.bytes.len(), records.index.len());
            match self.redact_and_append(enriched, &mut records, now_millis) {
                Ok(None) => continue,
                Ok(Some(Written { repaired_text, rest_values })) => {
                    encoded.repaired.extend(repaired_text.then_some(event));
                    encoded.rest_values += rest_values;
                }
                Err(failure) => {
                    records.bytes.truncate(start);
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

    /// `None` if the event has no record.
    #[inline]
    fn redact_and_append(
        &self,
        enriched: &EnrichedEvent<'_>,
        records: &mut Records,
        now_millis: u64,
    ) -> Result<Option<Written>> {
        let EnrichedEvent { event, route, images, exact, current, .. } = *enriched;
        route.check_spelling(self.unmatched)?;
        let unreadable = |error: DecodeError| not_understood(event.id, event.namespace, &error);
        let places =
            place(event, exact, &route.plan.partitioning).map_err(|error| unreadable(error.into()))?;
        if route.plan.value == RecordValue::Document
            && matches!(event.change, Change::Update { .. })
            && images.after.is_none()
            && places.1.is_none()
        {
            // The document is gone, and the event that says so is still to come, but not to a partition that it left.
            return Ok(None);
        }
        // For rows, the beginning of a snapshot has deleted all that came before it.
        if matches!((&event.change, &route.value), (Change::SnapshotEnd, ValueFormat::Row { .. })) {
            return Ok(None);
        }
        let appended = match &route.plan.redaction {
            None => self.append(enriched, places, records, now_millis),
            Some(redaction) => {
                check_key(redaction, event)?;
                let redacted = Redacted::new(redaction, event, images, current).map_err(unreadable)?;
                let redacted_event = redacted.event(event).map_err(unreadable)?;
                let event = redacted_event.as_ref().unwrap_or(event);
                let enriched = EnrichedEvent { event, images: redacted.images(), current: None, ..*enriched };
                self.append(&enriched, places, records, now_millis)
            }
        };
        appended.map(Some).map_err(|error| unreadable(error.into()))
    }

    fn append(
        &self,
        enriched: &EnrichedEvent<'_>,
        (placement, left): Places,
        Records { bytes, index, .. }: &mut Records,
        now_millis: u64,
    ) -> Result<Written, Malformed> {
        let EnrichedEvent { event, images, route, schemas, .. } = *enriched;
        let start = bytes.len();
        let written = route.value.write(bytes, (event, images), &schemas.value, self.mode, now_millis)?;

        if self.is_keyed {
            let value = start..bytes.len();
            route.key.write(bytes, event, schemas.key)?;
            let record = Record {
                id: event.id,
                operation: event.change.operation(),
                destination: Arc::clone(&route.destination),
                placement,
                is_moved: false,
                key: value.end..bytes.len(),
                value,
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

/// Rules on `_id` are refused at start. A shard key is known only from the entries.
fn check_key(redaction: &Redaction, event: &Event<'_>) -> Result<()> {
    match event.change.key() {
        Some(DocumentKey::Fields(key)) if redaction.touches(key).unwrap_or(true) => Err(Failure::fatal(
            Code::RuleChangesKey,
            format!(
                "a rule for {} would change its document key, which has a shard key in it",
                event.namespace
            ),
            "keep the shard key's fields, and neither drop nor hash them; nothing is lost",
        )
        .with_ns(event.namespace.full_name())),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use bson::doc;

    use super::*;
    use crate::event::ShardId;
    use crate::event::{Commit, Namespace, Timestamp};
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
        let parts = Vec::from_iter(Encoder::new(&settings, &totals).encode(&events).flatten());
        assert!(parts.iter().all(|(_, part)| part.bytes.len() <= 256 << 10));
        assert_eq!(parts.iter().map(|(_, part)| part.events).sum::<u64>(), 1000);
    }
}
