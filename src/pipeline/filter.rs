//! The stage after the images: applies each rule's `where`. What it decides, and why, is in `route/filter.rs`.

use super::enriched::EnrichedEvent;
use crate::config::{FullDocument, Settings};
use crate::event::{Change, DocumentKey, Event, Images};
use crate::format::key::RecordKey;
use crate::raw::{Document, Value};
use crate::route::{DocumentFilter, Verdict};

/// What becomes of each event of a run. Empty if no rule filters.
pub struct Filtered<'a>(Vec<Outcome<'a>>);

enum Outcome<'a> {
    LeftOut,
    Kept,
    Rewritten(Box<Event<'a>>),
}

impl<'a> Filtered<'a> {
    pub fn new(settings: &Settings, events: &[EnrichedEvent<'a>]) -> Self {
        if settings.rules.list.iter().all(|rule| rule.filter.is_none()) {
            return Self(Vec::new());
        }
        let outcome = |it: &EnrichedEvent<'a>| {
            it.route.plan.filter.as_ref().map_or(Outcome::Kept, |filter| judge(settings, filter, it))
        };
        Self(events.iter().map(outcome).collect())
    }

    pub fn left_out(&self) -> u64 {
        self.0.iter().filter(|it| matches!(it, Outcome::LeftOut)).count() as u64
    }

    /// `events` are those that it was made from.
    pub fn apply(&'a self, events: Vec<EnrichedEvent<'a>>) -> Vec<EnrichedEvent<'a>> {
        if self.0.is_empty() {
            return events;
        }
        let published = events.into_iter().zip(&self.0).filter_map(|(enriched, outcome)| match outcome {
            Outcome::LeftOut => None,
            Outcome::Kept => Some(with_matching_images(enriched)),
            Outcome::Rewritten(event) => Some(with_matching_images(EnrichedEvent { event, ..enriched })),
        });
        published.collect()
    }
}

fn judge<'a>(settings: &Settings, filter: &DocumentFilter, enriched: &EnrichedEvent<'a>) -> Outcome<'a> {
    let EnrichedEvent { event, route, exact, current, .. } = *enriched;
    let Some(key) = event.change.key() else { return Outcome::Kept };
    // A shard key's values are fields too, and may be those of a version that does not match.
    let key_of = |matching: Option<Document<'a>>| {
        let is_safe = matching.is_some_and(|it| key.is_that_of(it)) || filter.matches_key(&event.change);
        match is_safe || settings.key == RecordKey::DocumentKey {
            true => key,
            false => DocumentKey::Id(key.id().unwrap_or(Value::NULL)),
        }
    };
    let keeps_partial_updates =
        settings.images.are_exact() || settings.images.full_document != FullDocument::Off;
    let before = exact.before.filter(|&it| filter.matches(it));
    let change = match filter.judge(&event.change, exact, current, keeps_partial_updates) {
        Verdict::LeaveOut => return Outcome::LeftOut,
        Verdict::Keep => return Outcome::Kept,
        Verdict::Delete if !route.plan.keeps("delete") => return Outcome::LeftOut,
        Verdict::Delete => Change::Delete { key: key_of(before) },
        Verdict::Insert(document) => Change::Insert { key: key_of(Some(document)), document },
        Verdict::Replace(document) => Change::Replace { key: key_of(before.or(Some(document))), document },
    };
    Outcome::Rewritten(Box::new(Event { change, ..*event }))
}

/// An image is a version of the document too. And only an update has an image after it.
fn with_matching_images<'a>(enriched: EnrichedEvent<'a>) -> EnrichedEvent<'a> {
    let Some(filter) = &enriched.route.plan.filter else { return enriched };
    let is_update = matches!(enriched.event.change, Change::Update { .. });
    let matching = |image: Option<Document<'a>>| image.filter(|&it| filter.matches(it));
    let both = |Images { before, after }| Images {
        before: matching(before),
        after: matching(after.filter(|_| is_update)),
    };
    EnrichedEvent {
        images: both(enriched.images),
        exact: both(enriched.exact),
        current: matching(enriched.current),
        ..enriched
    }
}
