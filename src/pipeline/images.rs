//! Holds events back until their images have been fetched, in batches and several batches at once.

use std::ops::Range;
use std::rc::Rc;

use futures_util::future::try_join;
use futures_util::{StreamExt, stream};
use tracing::warn;

use super::encode::Publication;
use super::outlet::Outlet;
use super::routes::Route;
use super::stop::{Stopped, not_understood};
use crate::admin::Progress;
use crate::code::Code;
use crate::config::{FullDocument, ImageSettings, OnMissingImage, Settings};
use crate::event::{Change, Event, Images};
use crate::failure::{Failure, Result};
use crate::format::key::{self, RecordKey};
use crate::oplog;
use crate::raw::{Document, DocumentBuf, Value};
use crate::retry::LogThrottle;
use crate::source::{Archive, Origin};

const REQUESTS_IN_FLIGHT: usize = 4;
const MAX_EVENTS_A_REQUEST: usize = 512;
/// Requests grow while their answers stay below this.
const SMALL_ANSWER_BYTES: usize = 1 << 20;
/// Keeps a query well within the size of a command, however long the ids are.
const MAX_KEY_BYTES: usize = 1 << 20;

pub struct Held<'a> {
    pub event: Event<'a>,
    pub route: Rc<Route>,
    /// The collection's UUID.
    pub collection: Option<Value<'a>>,
    /// With the shard that logged it.
    pub origin: (usize, Origin),
}

type Image = Option<Rc<DocumentBuf>>;

pub struct ImageReader<'a> {
    settings: ImageSettings,
    key: RecordKey,
    progress: &'a Progress,
    /// Of those that need an image. It follows the size of the documents, which is what bounds memory.
    events_a_request: usize,
    reminder: LogThrottle,
}

impl<'a> ImageReader<'a> {
    pub fn new(settings: &Settings, progress: &'a Progress) -> Self {
        Self {
            settings: settings.images,
            key: settings.key,
            progress,
            events_a_request: 8,
            reminder: LogThrottle::default(),
        }
    }

    #[inline]
    pub fn must_wait(&self, held: &Held<'_>) -> bool {
        needs_lookup(self.settings, held) || needs_pre_image(self.settings, held)
    }

    /// Publishes these events, in order.
    pub async fn release(
        &mut self,
        mut events: &[Held<'_>],
        archive: &Archive<'_>,
        outlet: &mut Outlet<'_>,
    ) -> Result<(), Stopped> {
        let (settings, key) = (self.settings, self.key);
        while !events.is_empty() {
            let (all, full) = (events, self.events_a_request);
            let requests = self.requests(all).into_iter().map(|(range, needs)| async move {
                (&all[range.clone()], needs, fetch(settings, key, &all[range], archive).await)
            });
            let mut answers = stream::iter(requests).buffered(REQUESTS_IN_FLIGHT);
            while let Some((asked, needs, answer)) = answers.next().await {
                let Some(images) = answer.map_err(|failure| (asked[0].event.id, failure))? else {
                    self.events_a_request = (needs / 4).max(1);
                    break;
                };
                let size = |image: &Image| view(image).map_or(0, |image| image.bytes().len());
                let bytes: usize = images.iter().map(|(before, current)| size(before) + size(current)).sum();
                if needs == full && bytes < SMALL_ANSWER_BYTES {
                    self.events_a_request = (2 * full).min(MAX_EVENTS_A_REQUEST);
                }
                self.publish(asked, &images, outlet).await?;
                events = &events[asked.len()..];
            }
        }
        Ok(())
    }

    /// Runs of events, each with the number that need an image.
    fn requests(&self, events: &[Held<'_>]) -> Vec<(Range<usize>, usize)> {
        let mut requests = Vec::new();
        let (mut start, mut needs, mut key_bytes) = (0, 0, 0);
        for (index, held) in events.iter().enumerate().filter(|(_, held)| self.must_wait(held)) {
            if needs == self.events_a_request || key_bytes > MAX_KEY_BYTES {
                requests.push((start..index, needs));
                (start, needs, key_bytes) = (index, 0, 0);
            }
            needs += 1;
            key_bytes += id_of(held).size();
        }
        requests.push((start..events.len(), needs));
        requests
    }

    async fn publish(
        &mut self,
        events: &[Held<'_>],
        images: &[(Image, Image)],
        outlet: &mut Outlet<'_>,
    ) -> Result<(), Stopped> {
        let mut afters = Vec::with_capacity(events.len());
        let derived = events.iter().zip(images).try_for_each(|(held, (before, _))| {
            afters.push(self.exact_after(held, view(before)).map_err(|failure| (held.event.id, failure))?);
            Ok(())
        });
        let wants_exact = self.settings.full_document == FullDocument::Exact;
        let publications =
            events.iter().zip(images).zip(&afters).map(|((held, (before, current)), after)| {
                let exact = Images { before: view(before), after: after.as_ref().map(DocumentBuf::view) };
                let images = Images {
                    before: exact.before.filter(|_| self.settings.before),
                    after: if wants_exact { exact.after } else { view(current) },
                };
                Publication { images, exact, ..Publication::new(&held.event, &held.route) }
            });
        outlet.publish(publications.collect()).await.and(derived)
    }

    /// The document as an update left it, if that is needed.
    fn exact_after(&mut self, held: &Held<'_>, before: Option<Document<'_>>) -> Result<Option<DocumentBuf>> {
        let Held { event, route, .. } = held;
        if before.is_none() && needs_pre_image(self.settings, held) {
            self.do_without_pre_image(held)?;
        }
        match (&event.change, before) {
            (Change::Update { logged, .. }, Some(before))
                if self.settings.full_document == FullDocument::Exact
                    || route.plan.partition_field_in_images().is_some() =>
            {
                let after = oplog::apply(before, *logged);
                after.map(Some).map_err(|error| not_understood(event.id, event.namespace, &error))
            }
            _ => Ok(None),
        }
    }

    fn do_without_pre_image(&mut self, Held { event, route, .. }: &Held<'_>) -> Result<()> {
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
                let total = self.progress.totals.missing_images.add(1);
                if self.reminder.is_due() {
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
        Err(Failure::fatal(
            Code::PreImageMissing,
            format!("{}: the collection kept none then, or it has expired", cause()),
            format!(
                "turn on changeStreamPreAndPostImages with collMod (MongoDB 6.0 or later), and keep pre-images for \
                 longer than optail can fall behind. To get past the changes that have none, {way_past}"
            ),
        ).with_ns(event.namespace.full_name()))
    }
}

#[inline]
fn needs_lookup(settings: ImageSettings, held: &Held<'_>) -> bool {
    settings.full_document == FullDocument::Lookup && matches!(held.event.change, Change::Update { .. })
}

#[inline]
fn needs_pre_image(settings: ImageSettings, held: &Held<'_>) -> bool {
    let for_any = || settings.before || held.route.plan.partition_field_in_images().is_some();
    match held.event.change {
        Change::Update { .. } => settings.full_document == FullDocument::Exact || for_any(),
        Change::Replace { .. } | Change::Delete { .. } => for_any(),
        _ => false,
    }
}

fn view(image: &Image) -> Option<Document<'_>> {
    image.as_deref().map(DocumentBuf::view)
}

fn id_of<'a>(held: &Held<'a>) -> Value<'a> {
    held.event.change.key().and_then(|key| key.id()).unwrap_or(Value::NULL)
}

/// Each event's pre-image and current document, or `None` if they are too large for one request.
async fn fetch(
    settings: ImageSettings,
    key: RecordKey,
    events: &[Held<'_>],
    archive: &Archive<'_>,
) -> Result<Option<Vec<(Image, Image)>>> {
    let time = events.last().map(|held| held.event.commit.ts).unwrap_or_default();
    let those =
        |needs: fn(ImageSettings, &Held<'_>) -> bool| events.iter().filter(move |held| needs(settings, held));
    let origin = |&Held { collection, origin: (shard, origin), .. }| {
        ((shard, collection.unwrap_or(Value::NULL)), origin)
    };
    let origins: Vec<_> = those(needs_pre_image).map(origin).collect();
    let keys: Vec<_> =
        those(needs_lookup).filter_map(|it| Some((it.event.namespace, it.event.change.key()?))).collect();
    let current = archive.look_up(&keys, time, key == RecordKey::Id);
    let (before, current) = try_join(archive.pre_images(&origins, time), current).await?;

    let Some((before, current)) = before.zip(current) else { return Ok(None) };
    let (mut before, mut current) = (before.into_iter(), current.into_iter());
    let images = |held| {
        let before = needs_pre_image(settings, held).then(|| before.next()).flatten().flatten();
        (before, needs_lookup(settings, held).then(|| current.next()).flatten().flatten())
    };
    Ok(Some(events.iter().map(images).collect()))
}
