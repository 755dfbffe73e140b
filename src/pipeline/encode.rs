//! Turns events into records: lines for stdout, keyed and routed records for Kafka.
//!
//! It changes nothing but the buffers that it returns, so any thread can encode any run of events.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use super::preflight::check_spelling;
use super::routes::Route;
use super::stop::{Stopped, not_understood};
use crate::code::Code;
use crate::config::{Settings, Unmatched};
use crate::event::{Change, DocumentKey, Event, Images};
use crate::failure::{Failure, Result};
use crate::format::debezium::Envelope;
use crate::format::key::RecordKey;
use crate::format::{Json, JsonMode, change_event, key};
use crate::oplog::DecodeError;
use crate::raw::Malformed;
use crate::route::{KeyHash, Placement, RecordValue, Redacted, Redaction, place};
use crate::sink::{Destination, Record, Records};

/// Roughly what an event's own fields take.
const EVENT_BYTES: usize = 256;

/// An event, with all that it is published with.
pub struct Publication<'a> {
    pub event: &'a Event<'a>,
    pub route: &'a Route,
    pub images: Images<'a>,
    /// The images that pre-images give, whether or not they are published.
    pub exact: Images<'a>,
    /// The other end of a rename, if it has a topic of its own.
    pub also_to: Option<Arc<Destination>>,
}

/// What became of a run of events.
#[derive(Default)]
pub struct Encoded<'a> {
    /// Several only if a large record had to begin one of its own.
    pub parts: Vec<Records>,
    /// Those that had invalid UTF-8.
    pub repaired: Vec<&'a Event<'a>>,
    pub stopped: Option<Stopped>,
}

pub struct Encoder {
    mode: JsonMode,
    key: RecordKey,
    for_kafka: bool,
    unmatched: Unmatched,
}

/// Where a document goes, and what it was partitioned by before this change, if that differs.
type Places = (Placement, Option<KeyHash>);

impl<'a> Publication<'a> {
    #[inline]
    pub fn new(event: &'a Event<'a>, route: &'a Route) -> Self {
        Self { event, route, images: Images::default(), exact: Images::default(), also_to: None }
    }

    /// An estimate of its record's size.
    #[inline]
    pub fn weight(&self) -> usize {
        let body = match &self.event.change {
            Change::Update { description, logged, .. } => description.path_bytes() + logged.bytes().len(),
            change => change.document().map_or(0, |document| document.bytes().len()),
        };
        let key = match self.event.change.key() {
            Some(DocumentKey::Fields(fields)) => fields.bytes().len(),
            Some(DocumentKey::Id(id)) => id.size(),
            None => 0,
        };
        let [before, after] =
            [self.images.before, self.images.after].map(|it| it.map_or(0, |it| it.bytes().len()));
        // A Kafka record has the key twice.
        EVENT_BYTES
            + self.route.envelope.as_ref().map_or(0, Envelope::bytes)
            + 2 * key
            + body
            + before
            + after
    }
}

impl Encoder {
    pub fn new(settings: &Settings) -> Self {
        Self {
            mode: settings.json,
            key: settings.key,
            for_kafka: settings.kafka.is_some(),
            unmatched: settings.unmatched.clone(),
        }
    }

    /// Adds the events to `records`, up to the first that fails. Of that one, no part is kept.
    pub fn encode<'a>(&self, run: &[Publication<'a>], mut records: Records) -> Encoded<'a> {
        let now_millis =
            SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as u64);
        let mut encoded = Encoded::default();
        records.index.reserve(if self.for_kafka { run.len() } else { 0 });
        for publication in run {
            let (event, start, first_record) = (publication.event, records.bytes.len(), records.index.len());
            match self.redact_and_append(publication, &mut records, now_millis) {
                Ok(None) => continue,
                Ok(Some(is_repaired)) => encoded.repaired.extend(is_repaired.then_some(event)),
                Err(failure) => {
                    records.bytes.truncate(start);
                    encoded.stopped = Some((event.id, failure));
                    break;
                }
            }
            let is_copy = event.id.is_of_snapshot();
            if self.for_kafka && start > 0 && records.bytes.len() - start >= Record::LARGE && !is_copy {
                let large = records.split_off(start, first_record);
                encoded.parts.push(std::mem::replace(&mut records, large));
            }
            records.first.get_or_insert(event.id);
            records.events += 1;
            records.copies += u64::from(is_copy);
        }
        encoded.parts.push(records);
        encoded
    }

    /// Returns whether any text was repaired, or `None` if the event has no record.
    #[inline]
    fn redact_and_append(
        &self,
        publication: &Publication<'_>,
        records: &mut Records,
        now_millis: u64,
    ) -> Result<Option<bool>> {
        let Publication { event, route, images, exact, .. } = *publication;
        check_spelling(&self.unmatched, route)?;
        let unreadable = |error: DecodeError| not_understood(event.id, event.namespace, &error);
        let places = place(event, exact, &route.plan.spread).map_err(|error| unreadable(error.into()))?;
        if route.plan.value == RecordValue::Document
            && matches!(event.change, Change::Update { .. })
            && images.after.is_none()
            && places.1.is_none()
        {
            // The document is gone, and the event that says so is still to come, but not to a partition that it left.
            return Ok(None);
        }
        let appended = match &route.plan.redaction {
            None => self.append(publication, places, records, now_millis),
            Some(redaction) => {
                check_key(redaction, event)?;
                let redacted =
                    Redacted::new(redaction, event, images).map_err(|error| unreadable(error.into()))?;
                let redacted_event = redacted.event(event).map_err(unreadable)?;
                let (event, also_to) =
                    (redacted_event.as_ref().unwrap_or(event), publication.also_to.clone());
                let publication = Publication { event, route, images: redacted.images(), exact, also_to };
                self.append(&publication, places, records, now_millis)
            }
        };
        appended.map(Some).map_err(|error| unreadable(error.into()))
    }

    fn append(
        &self,
        publication: &Publication<'_>,
        (placement, left): Places,
        Records { bytes, index, .. }: &mut Records,
        now_millis: u64,
    ) -> Result<bool, Malformed> {
        let Publication { event, images, route, .. } = *publication;
        let start = bytes.len();
        let mut json = Json::new(bytes, self.mode);
        match (&route.envelope, route.plan.value) {
            (Some(envelope), _) => envelope.write_value(&mut json, event, images, now_millis)?,
            (None, RecordValue::Event) => change_event::write(&mut json, event, images)?,
            (None, RecordValue::Document) => {
                event.change.document().or(images.after).map_or(Ok(()), |it| json.document(it))?
            }
        }
        let is_repaired = json.repaired_text();

        if self.for_kafka {
            let value = start..bytes.len();
            match route.envelope.as_ref().zip(event.change.key()) {
                Some((envelope, key)) => envelope.write_key(&mut Json::new(bytes, self.mode), key)?,
                None => key::write(bytes, event, self.key)?,
            }
            let record = Record {
                id: event.id,
                operation: event.change.operation(),
                destination: Arc::clone(&route.destination),
                placement,
                key: value.end..bytes.len(),
                value,
            };
            push_copies(index, record, publication, left);
        } else {
            bytes.push(b'\n');
        }
        Ok(is_repaired)
    }
}

/// The record, with the copies and tombstones that go with it.
#[inline]
fn push_copies(
    index: &mut Vec<Record>,
    record: Record,
    publication: &Publication<'_>,
    left: Option<KeyHash>,
) {
    let plan = &publication.route.plan;
    let whole_events = plan.value == RecordValue::Event;
    if let (Some(from), Placement::ByHash(to)) = (left, record.placement) {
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
