//! Gathers formatted events into batches: lines for stdout, keyed and routed records for Kafka.

use std::sync::Arc;

use tracing::warn;

use super::routes::Route;
use crate::admin::Progress;
use crate::config::Settings;
use crate::event::{Change, Event, Images};
use crate::format::key::RecordKey;
use crate::format::{Json, JsonMode, change_event, key};
use crate::raw::Malformed;
use crate::route::{KeyHash, Placement, RecordValue};
use crate::sink::{Destination, Record, Records};

/// Small enough to be still in the CPU's cache when the sink takes it.
const BATCH_BYTES: usize = 512 << 10;

/// An event that is ready to be written.
pub struct Publication<'a> {
    pub event: &'a Event<'a>,
    pub images: Images<'a>,
    pub route: &'a Route,
    pub placement: Placement,
    /// What the document was partitioned by before this change, if that differs.
    pub left: Option<KeyHash>,
    /// The other end of a rename, if it has a topic of its own.
    pub also_to: Option<Arc<Destination>>,
}

#[must_use]
#[derive(PartialEq, Eq)]
pub enum Encoded {
    Added,
    /// Nothing was added: take the batch, and offer the event again.
    NeedsNewBatch,
}

pub struct Encoder<'a> {
    mode: JsonMode,
    key: RecordKey,
    for_kafka: bool,
    records: Records,
    progress: &'a Progress,
}

impl<'a> Encoder<'a> {
    pub fn new(settings: &Settings, progress: &'a Progress) -> Self {
        Self {
            mode: settings.json,
            key: settings.key,
            for_kafka: settings.kafka.is_some(),
            records: Records::default(),
            progress,
        }
    }

    pub fn take(&mut self) -> Records {
        // A full batch is likely to be followed by another. A trickle of events gets small buffers.
        let is_full = self.records.bytes.len() >= BATCH_BYTES && self.records.copies == 0;
        let capacity = if is_full { BATCH_BYTES + BATCH_BYTES / 8 } else { 0 };
        std::mem::replace(
            &mut self.records,
            Records { bytes: Vec::with_capacity(capacity), ..Records::default() },
        )
    }

    pub fn move_into(&mut self, mut buffer: Vec<u8>) {
        buffer.extend_from_slice(&self.records.bytes);
        self.records.bytes = buffer;
    }

    pub fn bytes(&self) -> usize {
        self.records.bytes.len()
    }

    /// After an error the batch holds the events before this one, and no part of it.
    #[inline]
    pub fn encode(&mut self, publication: &Publication<'_>) -> Result<Encoded, Malformed> {
        let start = self.records.bytes.len();
        // A chunk of a snapshot has one checkpoint, so it is never split.
        let is_copy = publication.event.id.is_of_snapshot();
        if start >= BATCH_BYTES && !is_copy {
            return Ok(Encoded::NeedsNewBatch);
        }
        let encoded = self.append(publication);
        match encoded {
            Ok(Encoded::Added) => {
                self.records.events += 1;
                self.records.copies += u64::from(is_copy);
            }
            _ => self.records.bytes.truncate(start),
        }
        encoded
    }

    #[inline]
    fn append(&mut self, publication: &Publication<'_>) -> Result<Encoded, Malformed> {
        let Publication { event, images, route, .. } = *publication;
        let bytes = &mut self.records.bytes;
        let start = bytes.len();
        let mut json = Json::new(bytes, self.mode);
        match (&route.envelope, route.plan.value) {
            (Some(envelope), _) => envelope.write_value(&mut json, event, images)?,
            (None, RecordValue::Event) => change_event::write(&mut json, event, images)?,
            (None, RecordValue::Document) => {
                event.change.document().or(images.after).map_or(Ok(()), |it| json.document(it))?
            }
        }
        let repaired_text = json.repaired_text();

        if self.for_kafka {
            let value = start..bytes.len();
            match route.envelope.as_ref().zip(event.change.key()) {
                Some((envelope, key)) => envelope.write_key(&mut Json::new(bytes, self.mode), key)?,
                None => key::write(bytes, event, self.key)?,
            }
            if start > 0 && bytes.len() - start >= Record::LARGE && !event.id.is_of_snapshot() {
                return Ok(Encoded::NeedsNewBatch);
            }
            let record = Record {
                id: event.id,
                operation: event.change.operation(),
                destination: Arc::clone(&route.destination),
                placement: publication.placement,
                key: value.end..bytes.len(),
                value,
            };
            push_copies(&mut self.records.index, record, publication);
        } else {
            bytes.push(b'\n');
        }
        if repaired_text {
            self.report_repair(event);
        }
        Ok(Encoded::Added)
    }

    #[cold]
    fn report_repair(&self, event: &Event<'_>) {
        let total = self.progress.totals.repaired_events.add(1);
        warn!(
            "invalid UTF-8 in {} of {} was replaced with U+FFFD (event {}; such events so far: {total})",
            key::shown(event),
            event.namespace,
            event.id
        );
    }
}

/// The record, with the copies and tombstones that go with it.
#[inline]
fn push_copies(index: &mut Vec<Record>, record: Record, publication: &Publication<'_>) {
    let plan = &publication.route.plan;
    let whole_events = plan.value == RecordValue::Event;
    if let (Some(from), Placement::ByHash(to)) = (publication.left, record.placement) {
        let farewell = Record { placement: Placement::LeftBehind { from, to }, ..record.clone() };
        let tombstone = (plan.tombstones || !whole_events).then(|| farewell.tombstone());
        index.extend(whole_events.then_some(farewell).into_iter().chain(tombstone));
    }
    let deleted = matches!(publication.event.change, Change::Delete { .. });
    let follower = match &publication.also_to {
        Some(destination) => Some(Record { destination: Arc::clone(destination), ..record.clone() }),
        None => (deleted && whole_events && plan.tombstones).then(|| record.tombstone()),
    };
    index.push(record);
    index.extend(follower);
}
