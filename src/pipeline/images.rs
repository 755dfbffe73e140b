//! The second stage: fetches the documents that events need besides their own, in batches and several at once.

use std::cell::Cell;
use std::rc::Rc;

use futures_util::StreamExt;
use futures_util::future::try_join;
use futures_util::stream::{self, LocalBoxStream};
use tracing::warn;

use super::enriched::{EnrichedEvent, FailedAt, RoutedEvent};
use crate::code::Code;
use crate::config::{FullDocument, ImageSettings, OnMissingImage, Settings};
use crate::event::{Change, CollectionId, Event, Images, UpdateForm};
use crate::failure::{Failure, Result};
use crate::format::key::{self, RecordKey};
use crate::oplog::{self, not_understood};
use crate::raw::{Document, DocumentBuf, Value};
use crate::runtime::LogThrottle;
use crate::source::Source;
use crate::telemetry::Totals;

/// Each for a near server and for a far one.
const REQUESTS_IN_FLIGHT: [usize; 2] = [4, 12];
const MAX_EVENTS_A_REQUEST: [usize; 2] = [512, 2048];
/// Requests grow by up to this factor at a time, until their answers have about this size.
const GROWTH: usize = 8;
const ANSWER_BYTES: usize = 2 << 20;
/// Keeps a query well within the size of a command, however long the ids are.
const MAX_KEY_BYTES: usize = 1 << 20;

pub struct ImageFetcher<'a> {
    settings: ImageSettings,
    key: RecordKey,
    totals: &'a Totals,
    /// Counting only those that need an image. It follows the size of the documents, which is what bounds memory.
    events_a_request: Rc<Cell<usize>>,
    throttle: LogThrottle,
}

/// The fetching for one batch. It gives the batch back in order, a request's worth at a time.
pub struct Fetches<'a, 's, S> {
    fetcher: &'a mut ImageFetcher<'s>,
    source: &'a S,
    /// Those that have yet to be given back.
    events: &'a [RoutedEvent<'a>],
    answers: Option<LocalBoxStream<'a, Answer>>,
    /// It is reported after the events before it have been given back.
    failed: Option<FailedAt>,
}

struct Answer {
    /// How many events the request was for, and how many of those need an image.
    events: usize,
    needs: usize,
    /// `None` if the images are too large for one request.
    images: Result<Option<Vec<FetchedImages>>>,
}

#[derive(Default)]
struct FetchedImages {
    before: Option<Rc<DocumentBuf>>,
    /// The document as it is now.
    current: Option<Rc<DocumentBuf>>,
    /// The document as the update left it, which is worked out from `before`.
    exact_after: Option<DocumentBuf>,
}

/// Consecutive events, and the images that they borrow.
pub struct Enriched<'a> {
    settings: ImageSettings,
    events: &'a [RoutedEvent<'a>],
    /// One for each event, or none at all.
    images: Vec<FetchedImages>,
}

impl<'s> ImageFetcher<'s> {
    pub fn new(settings: &Settings, totals: &'s Totals) -> Self {
        let throttle = LogThrottle::default();
        Self {
            settings: settings.images,
            key: settings.key,
            totals,
            events_a_request: Rc::new(Cell::new(GROWTH)),
            throttle,
        }
    }

    pub fn fetch<'a, S>(&'a mut self, events: &'a [RoutedEvent<'a>], source: &'a S) -> Fetches<'a, 's, S> {
        Fetches { fetcher: self, source, events, answers: None, failed: None }
    }

    fn exact_after(
        &mut self,
        routed: &RoutedEvent<'_>,
        before: Option<Document<'_>>,
    ) -> Result<Option<DocumentBuf>> {
        let RoutedEvent { event, route, .. } = routed;
        if before.is_none() && needs_pre_image(self.settings, routed) {
            self.do_without_pre_image(routed)?;
        }
        let is_needed = self.settings.full_document == FullDocument::Exact
            || route.plan.partition_field_in_images().is_some()
            || route.plan.filter.is_some();
        match (&event.change, before) {
            (Change::Update { form: UpdateForm::Described(_), .. }, Some(_)) if is_needed => {
                let after = routed.pre_image.in_event.after.map(DocumentBuf::from);
                after
                    .map_or_else(|| self.do_without_pre_image(routed).map(|()| None), |after| Ok(Some(after)))
            }
            (Change::Update { form: UpdateForm::Logged(logged), .. }, Some(before)) if is_needed => {
                let after = oplog::apply(before, *logged);
                after.map(Some).map_err(|error| not_understood(event.id, event.namespace, &error))
            }
            _ => Ok(None),
        }
    }

    fn do_without_pre_image(&mut self, RoutedEvent { event, route, .. }: &RoutedEvent<'_>) -> Result<()> {
        let cause = || {
            format!(
                "there is no pre-image for the {} of {} in {} (event {})",
                event.change.operation(),
                key::shown(event),
                event.namespace,
                event.id
            )
        };
        let way_past = match (route.plan.partition_field_in_images(), self.settings.on_missing) {
            (None, OnMissingImage::Omit) => {
                let total = self.totals.missing_images.add(1);
                if self.throttle.is_due() {
                    warn!(
                        code = %Code::PreImageMissing,
                        ns = event.namespace.full_name(),
                        event = %event.id,
                        total,
                        "{}; leaving it out, as --on-missing-image allows (so far: {total})",
                        cause()
                    );
                }
                return Ok(());
            }
            (None, OnMissingImage::Stop) => "run with --on-missing-image omit".to_owned(),
            (Some(field), _) => format!("run without partition-by {field}, which cannot do without it"),
        };
        let failure = Failure::fatal(
            Code::PreImageMissing,
            format!("{}: the collection kept none then, or it has expired", cause()),
            format!(
                "turn on changeStreamPreAndPostImages with collMod (MongoDB 6.0 or later), and keep pre-images for \
                 longer than optail can fall behind. To get past the changes that have none, {way_past}"
            ),
        );
        Err(failure.with_ns(event.namespace.full_name()).with_event(event.id.to_string()))
    }
}

impl<'a, S: Source> Fetches<'a, '_, S> {
    pub async fn next(&mut self) -> Result<Option<Enriched<'a>>, FailedAt> {
        let settings = self.fetcher.settings;
        loop {
            self.failed.take().map_or(Ok(()), Err)?;
            let Some(first) = self.events.first() else { return Ok(None) };
            let Some(answers) = &mut self.answers else {
                // The events before the first that needs an image do not wait for the server.
                match self.events.iter().take_while(|it| !needs_image(settings, it)).count() {
                    0 => self.answers = Some(self.send_requests()),
                    ready => return Ok(Some(self.take(ready, Vec::new()))),
                }
                continue;
            };
            let Some(Answer { events, needs, images }) = answers.next().await else { return Ok(None) };
            let Some(mut images) = images.map_err(|failure| FailedAt { event: first.event.id, failure })?
            else {
                self.fetcher.events_a_request.set((needs / 4).max(1));
                self.answers = None;
                continue;
            };
            let size = |image: &Option<Rc<DocumentBuf>>| view(image).map_or(0, |image| image.bytes().len());
            self.resize_requests(needs, images.iter().map(|it| size(&it.before) + size(&it.current)).sum());
            for (place, (routed, fetched)) in self.events.iter().zip(&mut images).enumerate() {
                match self.fetcher.exact_after(routed, view(&fetched.before)) {
                    Ok(after) => fetched.exact_after = after,
                    Err(failure) => {
                        self.failed = Some(FailedAt { event: routed.event.id, failure });
                        return Ok(Some(self.take(place, images)));
                    }
                }
            }
            return Ok(Some(self.take(events, images)));
        }
    }

    fn send_requests(&self) -> LocalBoxStream<'a, Answer> {
        let ImageFetcher { settings, key, ref events_a_request, .. } = *self.fetcher;
        let (mut rest, source, events_a_request) = (self.events, self.source, Rc::clone(events_a_request));
        // Each request is sized only when it is sent, and so by the answers that have come until then.
        let requests = std::iter::from_fn(move || {
            let (count, needs) = next_request(settings, rest, events_a_request.get());
            let events = rest.split_off(..count).filter(|events| !events.is_empty())?;
            Some(async move {
                Answer { events: count, needs, images: fetch(settings, key, events, source).await }
            })
        });
        stream::iter(requests).buffered(source.round_trip().scale(REQUESTS_IN_FLIGHT)).boxed_local()
    }

    /// The answer for so many events had so many bytes.
    fn resize_requests(&self, needs: usize, bytes: usize) {
        let most = self.source.round_trip().scale(MAX_EVENTS_A_REQUEST);
        let fitting = (needs * ANSWER_BYTES / bytes.max(1)).min(GROWTH * needs).min(most);
        // The last request of a batch is small, and no reason to shrink the next.
        let is_too_large = bytes > 2 * ANSWER_BYTES;
        self.fetcher.events_a_request.update(|events| fitting.max(if is_too_large { 1 } else { events }));
    }

    fn take(&mut self, count: usize, images: Vec<FetchedImages>) -> Enriched<'a> {
        let events;
        (events, self.events) = self.events.split_at(count);
        Enriched { settings: self.fetcher.settings, events, images }
    }
}

impl Enriched<'_> {
    pub fn events(&self) -> Vec<EnrichedEvent<'_>> {
        let mut events = Vec::from_iter(self.events.iter().map(EnrichedEvent::without_images));
        for (event, FetchedImages { before, current, exact_after }) in events.iter_mut().zip(&self.images) {
            event.exact = Images { before: view(before), after: exact_after.as_ref().map(DocumentBuf::view) };
            event.current = view(current);
            event.images = Images {
                before: event.exact.before.filter(|_| self.settings.before),
                after: match self.settings.full_document {
                    FullDocument::Exact => event.exact.after,
                    FullDocument::Lookup => event.current,
                    FullDocument::Off => None,
                },
            };
        }
        events
    }
}

/// How many of the events the next request is for, and how many of those need an image.
fn next_request(settings: ImageSettings, events: &[RoutedEvent<'_>], most_needs: usize) -> (usize, usize) {
    let (mut needs, mut key_bytes) = (0, 0);
    for (index, routed) in events.iter().enumerate().filter(|(_, it)| needs_image(settings, it)) {
        if needs == most_needs || key_bytes > MAX_KEY_BYTES {
            return (index, needs);
        }
        needs += 1;
        key_bytes += routed.event.change.key().and_then(|key| key.id()).unwrap_or(Value::NULL).size();
    }
    (events.len(), needs)
}

#[inline]
fn needs_image(settings: ImageSettings, routed: &RoutedEvent<'_>) -> bool {
    needs_lookup(settings, routed) || needs_pre_image(settings, routed)
}

#[inline]
fn needs_lookup(settings: ImageSettings, routed: &RoutedEvent<'_>) -> bool {
    let RoutedEvent { event: Event { change, .. }, route, .. } = routed;
    matches!(change, Change::Update { .. })
        && (settings.full_document == FullDocument::Lookup
            || route.plan.redaction.as_ref().is_some_and(|it| it.needs_document(change))
            || (!settings.are_exact()
                && route.plan.filter.as_ref().is_some_and(|it| it.needs_document(change))))
}

#[inline]
fn needs_pre_image(settings: ImageSettings, routed: &RoutedEvent<'_>) -> bool {
    let for_any = || settings.before || routed.route.plan.partition_field_in_images().is_some();
    match routed.event.change {
        Change::Update { .. } => settings.full_document == FullDocument::Exact || for_any(),
        // A filter needs it to keep the key of a document that has never matched to itself.
        Change::Replace { .. } | Change::Delete { .. } => {
            for_any() || (settings.full_document == FullDocument::Exact && routed.route.plan.filter.is_some())
        }
        _ => false,
    }
}

fn view(image: &Option<Rc<DocumentBuf>>) -> Option<Document<'_>> {
    image.as_deref().map(DocumentBuf::view)
}

async fn fetch(
    settings: ImageSettings,
    key: RecordKey,
    events: &[RoutedEvent<'_>],
    source: &impl Source,
) -> Result<Option<Vec<FetchedImages>>> {
    let time = events.last().map(|routed| routed.event.commit.ts).unwrap_or_default();
    let those = |needs: fn(ImageSettings, &RoutedEvent<'_>) -> bool| {
        events.iter().filter(move |it| needs(settings, it))
    };
    let ids = Vec::from_iter(those(needs_pre_image).map(|it| *it.pre_image));
    let keys = Vec::from_iter(those(needs_lookup).filter_map(|it| {
        let collection = CollectionId { namespace: it.event.namespace, uuid: it.pre_image.collection };
        Some((collection, it.event.change.key()?))
    }));
    let (before, current) =
        try_join(source.pre_images(&ids, time), source.look_up(&keys, time, key == RecordKey::Id)).await?;

    let Some((before, current)) = before.zip(current) else { return Ok(None) };
    let (mut before, mut current) = (before.into_iter(), current.into_iter());
    let images = |routed| FetchedImages {
        before: needs_pre_image(settings, routed).then(|| before.next()).flatten().flatten(),
        current: needs_lookup(settings, routed).then(|| current.next()).flatten().flatten(),
        exact_after: None,
    };
    Ok(Some(events.iter().map(images).collect()))
}
