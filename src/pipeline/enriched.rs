//! An event on its way through the stages, each of which adds to it.

use std::rc::Rc;
use std::sync::Arc;

use crate::event::{Change, DocumentKey, Event, EventId, Images, PreImageId, TransactionPlace};
use crate::failure::Failure;
use crate::format::{RecordSchemas, ValueFormat};
use crate::raw::Document;
use crate::route::{RecordValue, place};
use crate::sink::{Destination, Route};
use crate::state::TransactionCount;

/// Roughly what an event's own fields take.
const EVENT_BYTES: usize = 256;

pub struct RoutedEvent<'a> {
    pub event: &'a Event<'a>,
    pub pre_image: &'a PreImageId<'a>,
    pub route: Rc<Route>,
    /// The other end of a rename, if it has a topic of its own.
    pub second_destination: Option<Arc<Destination>>,
}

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
    pub marks: Option<&'a TransactionMarks>,
}

/// What `--transactions` publishes with an event.
pub struct TransactionMarks {
    /// The transactions whose ends go before it.
    pub ended: Vec<TransactionCount>,
    pub place: Option<TransactionPlace>,
}

/// The event that could not be published, and why. All before it have been.
pub struct FailedAt {
    pub event: EventId,
    pub failure: Failure,
}

impl<'a> EnrichedEvent<'a> {
    #[inline]
    pub fn without_images(RoutedEvent { event, route, second_destination, .. }: &'a RoutedEvent<'a>) -> Self {
        let (images, exact) = Default::default();
        let (schemas, second_destination) = (RecordSchemas::none(), second_destination.as_ref());
        Self { event, route, schemas, images, exact, current: None, second_destination, marks: None }
    }

    /// The document after the change, before redaction.
    #[inline]
    pub fn document(&self) -> Option<Document<'a>> {
        self.event.change.document().or(self.images.after)
    }

    #[inline]
    pub fn has_record(&self) -> bool {
        let Self { event, route, images, exact, .. } = *self;
        match event.change {
            // The document is gone, and the event that says so is still to come, but not to a partition that it left.
            Change::Update { .. } if route.plan.value == RecordValue::Document && images.after.is_none() => {
                !matches!(place(event, exact, &route.plan.partitioning), Ok((_, None)))
            }
            Change::SnapshotBegin | Change::SnapshotEnd if route.outbox.is_some() => false,
            // For rows, the beginning of a snapshot has deleted all that came before it.
            Change::SnapshotEnd => !matches!(route.value, ValueFormat::Row { .. }),
            _ => true,
        }
    }

    pub fn place_in_transaction(&self) -> Option<&'a TransactionPlace> {
        self.marks?.place.as_ref()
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
