//! Reads one topic for the keys that may be stale: those without a record since the time that a sweep is for, and those
//! that are not in the partition where they belong.

use std::collections::HashMap;
use std::sync::Arc;

use tracing::warn;

use super::context::SweepContext;
use super::live_keys::{Effect, LastRecord, LiveKeys, LivePut, Put, RecordSorter};
use super::ownership::{Ownership, Writer, rename_target};
use super::stale_keys::StaleKey;
use crate::code::Code;
use crate::config::{OnDrop, PoolMode, Settings};
use crate::event::{EventId, Namespace};
use crate::failure::Result;
use crate::format::RecordSchemas;
use crate::format::change_event::document_key_in;
use crate::format::key_reader::read_document_key;
use crate::route::{KeyHash, Partitioning};
use crate::sink::{ConsumedRecord, PublishedTopics, Route, TopicState};
use crate::state::{Id, Sweep, SweepCause};

pub struct TopicSearch<'a> {
    context: &'a SweepContext,
    settings: &'a Settings,
    topics: &'a dyn PublishedTopics,
    sweeps: &'a [Sweep],
    topic: &'a str,
    state: TopicState,
    /// For each name that a record has had, its place among `collections` if the topic is its mirror.
    numbers: HashMap<Vec<u8>, Option<u32>>,
    collections: Vec<MirroredCollection>,
    /// The highest id of the stream's records so far, by partition.
    highest_ids: HashMap<i32, EventId>,
    /// Whether another stream or program has records in the topic.
    pub has_other_writer: bool,
}

struct MirroredCollection {
    route: Route,
    schemas: Arc<RecordSchemas>,
    /// The least id of a record that shows that its document has not vanished. `None` if it is not being swept.
    fresh_from: Option<EventId>,
    has_other_stream: bool,
    has_unnamed: bool,
    /// Another stream that may have written its unnamed records.
    other_writer: Option<String>,
    skipped: Skipped,
}

/// How many keys that may be stale are left as they are, for each reason.
#[derive(Default)]
struct Skipped {
    unnamed: u64,
    unreadable: u64,
}

/// What to do with a key for the collection of this number. The variants are in the order in which it must be done.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Step {
    /// A swept collection's record has overwritten this one's. If this one still has the document it is published again,
    /// and the topic's tail then keeps the key from being deleted.
    Restore(u32),
    Sweep(u32),
}

/// Whether this sweep has anything to do for a collection in such a topic. Where consumers get a record of a drop, and
/// the topic keeps that record after the documents', the record is enough.
pub fn applies(sweep: &Sweep, settings: &Settings, route: &Route, state: TopicState) -> bool {
    let needs_deletes = |operation| {
        settings.on_drop == OnDrop::Mirror && (state.may_be_compacted || !route.tells_of(operation))
    };
    sweep.selector.includes(&route.destination.namespace)
        && settings.decoder.filter.watches(route.namespace())
        && route.is_mirror()
        && match sweep.cause {
            SweepCause::Drop => needs_deletes("drop"),
            SweepCause::Rename => needs_deletes("rename"),
            SweepCause::Snapshot | SweepCause::Reshape => true,
        }
}

impl<'a> TopicSearch<'a> {
    pub fn new(
        context: &'a SweepContext,
        topics: &'a dyn PublishedTopics,
        sweeps: &'a [Sweep],
        topic: &'a str,
        state: TopicState,
    ) -> Self {
        Self {
            context,
            settings: &context.settings,
            topics,
            sweeps,
            topic,
            state,
            numbers: HashMap::new(),
            collections: Vec::new(),
            highest_ids: HashMap::new(),
            has_other_writer: false,
        }
    }

    /// Its name and its schemas.
    pub fn collection(&self, number: u32) -> (String, Arc<RecordSchemas>) {
        let MirroredCollection { route, schemas, .. } = &self.collections[number as usize];
        (route.destination.namespace.clone(), Arc::clone(schemas))
    }

    pub fn add(&mut self, record: &ConsumedRecord<'_>, sorter: &mut RecordSorter) -> Result<()> {
        let (name, is_delete, is_unnamed) = match Writer::of(record, self.settings) {
            Writer::Own { name, is_delete } => (name, is_delete, false),
            Writer::Unnamed { name, is_delete } => (name.into(), is_delete, true),
            Writer::OtherStream { name } => {
                if let Some(number) = self.number_of(&name)? {
                    self.collections[number as usize].has_other_stream = true;
                }
                self.has_other_writer = true;
                return sorter.add(record, Effect::of_other_writer(record));
            }
            Writer::Unknown if record.value.is_empty() => return sorter.add(record, Effect::Tombstone),
            Writer::Unknown => {
                self.has_other_writer = true;
                return sorter.add(record, Effect::OtherPut);
            }
        };
        if self.looks_like_repeat(record) && is_delete {
            return Ok(());
        }
        if !record.is_of_document() {
            return self.add_collection_event(record, &name, sorter);
        }
        let Some(collection) = self.number_of(&name)? else {
            return sorter.add(record, if is_delete { Effect::OtherDelete } else { Effect::OtherPut });
        };
        if self.needs_its_tombstone(record, &self.collections[collection as usize].route) {
            return Ok(());
        }
        if is_delete {
            return sorter.add(record, Effect::Delete { collection });
        }
        self.collections[collection as usize].has_unnamed |= is_unnamed;
        let MirroredCollection { route, fresh_from, .. } = &self.collections[collection as usize];
        let is_fresh = record.id >= *fresh_from;
        let is_needed = fresh_from.is_some()
            && route.has_change_events()
            && (!is_fresh || self.is_misplaced(route, record.key, record.partition));
        let document_key = is_needed.then(|| document_key_in(record.value)).flatten();
        let document_key = document_key.filter(|it| *it != record.key).unwrap_or_default();
        sorter.add(record, Effect::Put { collection, put: Put { is_fresh, is_unnamed, document_key } })
    }

    /// Consumers that drop repeats drop a record with a lower id than an earlier one's. Yet such a delete can be the only
    /// one in its partition: a replaced daemon's sweep may deliver after its successor, and a repeated change goes to
    /// another partition if some were added. So it must be published again. In a split stream the ids are in no order, and
    /// consumers drop nothing.
    fn looks_like_repeat(&mut self, record: &ConsumedRecord<'_>) -> bool {
        let Some(id) = record.id.filter(|_| self.settings.pool_mode() != PoolMode::Shards) else {
            return false;
        };
        let highest = self.highest_ids.entry(record.partition).or_insert(id);
        *highest = id.max(*highest);
        id < *highest
    }

    /// A crash can part a sweep's delete event from its tombstone, and no oplog entry brings the two again. So only the
    /// tombstone ends the key, except where it is left out on purpose for another collection's sake.
    fn needs_its_tombstone(&self, record: &ConsumedRecord<'_>, route: &Route) -> bool {
        let is_delete_event = record.is_delete() && !record.value.is_empty();
        let is_shared = self.settings.may_share_topics() || self.has_other_writer;
        is_delete_event
            && record.id.is_some_and(EventId::is_of_sweep)
            && route.has_tombstones()
            && !(is_shared && route.can_share_keys(self.state.may_be_compacted))
    }

    /// Compaction keeps the documents' records in spite of a drop, and may remove the drop's own.
    fn add_collection_event(
        &mut self,
        record: &ConsumedRecord<'_>,
        name: &[u8],
        sorter: &mut RecordSorter,
    ) -> Result<()> {
        if self.state.may_be_compacted || !matches!(record.operation, Some(b"drop" | b"rename")) {
            return Ok(());
        }
        for name in [name].into_iter().chain(rename_target(record.value).as_deref().map(str::as_bytes)) {
            self.number_of(name)?.into_iter().for_each(|collection| sorter.add_reset(record, collection));
        }
        Ok(())
    }

    /// The records of a collection that now goes to another topic are left as they are.
    fn number_of(&mut self, name: &[u8]) -> Result<Option<u32>> {
        if let Some(&known) = self.numbers.get(name) {
            return Ok(known);
        }
        let route = Route::new(self.settings, Namespace::parse(name));
        let sweeps = self.sweeps.iter().filter(|sweep| applies(sweep, self.settings, &route, self.state));
        let (fresh_from, mut number) = (sweeps.map(Sweep::fresh_from).max(), None);
        if route.is_mirror()
            && self.settings.decoder.filter.watches(route.namespace())
            && self.topics.topic_of(&route.destination)?.as_deref() == Some(self.topic)
        {
            number = Some(self.collections.len() as u32);
            self.collections.push(MirroredCollection {
                schemas: self.context.schemas_of(&route)?,
                route,
                fresh_from,
                has_other_stream: false,
                has_unnamed: false,
                other_writer: None,
                skipped: Skipped::default(),
            });
        }
        self.numbers.insert(name.to_vec(), number);
        Ok(number)
    }

    fn is_misplaced(&self, route: &Route, key: &[u8], partition: i32) -> bool {
        route.plan.partitioning == Partitioning::ByKey
            && KeyHash::of(key).partition(self.state.partitions) != partition
    }

    /// Settles whose the unnamed records are. It is a step of its own, because it may have to ask Kafka.
    pub fn settle_ownership(&mut self, ownership: &Ownership<'_>) -> Result<()> {
        for swept in self.collections.iter_mut().filter(|it| it.has_unnamed && it.fresh_from.is_some()) {
            swept.other_writer = ownership.other_writer(self.topics, &swept.route, swept.has_other_stream)?;
        }
        Ok(())
    }

    /// What the next live key calls for. `None` at the end.
    pub fn next_stale(&mut self, keys: &mut LiveKeys) -> Result<Option<Vec<(Step, StaleKey)>>> {
        let Some((key, copies)) = keys.next()? else { return Ok(None) };
        let mut steps = Vec::new();
        for own in copies.chunk_by(|one, other| one.collection == other.collection) {
            let (number, Some(mut stale)) = (own[0].collection, self.stale_key(&key, own)) else { continue };
            let overwritten = copies
                .iter()
                .filter(|it| it.collection != number && stale.partitions.contains(&it.partition));
            if self.collections[number as usize].route.can_share_keys(self.state.may_be_compacted) {
                stale.is_shared |= overwritten.count() > 0;
            } else {
                let found_again = || StaleKey::to_publish(key.clone(), stale.id.clone());
                steps.extend(overwritten.map(|copy| (Step::Restore(copy.collection), found_again())));
            }
            steps.push((Step::Sweep(number), stale));
        }
        Ok(Some(steps))
    }

    /// `copies` are those of one collection.
    fn stale_key(&mut self, key: &[u8], copies: &[LivePut]) -> Option<StaleKey> {
        let number = copies[0].collection as usize;
        let MirroredCollection { route, schemas, other_writer, fresh_from: Some(_), .. } =
            &self.collections[number]
        else {
            return None;
        };
        let is_overwritten = |copy: &LivePut| copy.last_record == LastRecord::OthersPut;
        let can_share = route.can_share_keys(self.state.may_be_compacted);
        let suspects = copies
            .iter()
            .filter(|copy| !copy.put.is_fresh || self.is_misplaced(route, key, copy.partition))
            .filter(|copy| can_share || !is_overwritten(copy));
        let (doubtful, own): (Vec<_>, Vec<_>) =
            suspects.partition(|copy| copy.put.is_unnamed && other_writer.is_some());

        let in_record_key = own.first().and_then(|_| route.key.read(key, schemas.key));
        let skipped = &mut self.collections[number].skipped;
        let Some(first) = own.first() else {
            skipped.unnamed += u64::from(!doubtful.is_empty());
            return None;
        };
        let Some(in_record_key) = in_record_key else {
            skipped.unreadable += 1;
            return None;
        };
        Some(StaleKey {
            record_key: key.to_vec(),
            id: Id::of(in_record_key.view()),
            document_key: Some(&first.put.document_key[..])
                .filter(|json| !json.is_empty())
                .and_then(read_document_key)
                .or_else(|| in_record_key.view().fields().nth(1).is_some().then_some(in_record_key)),
            partitions: own.iter().map(|copy| copy.partition).collect(),
            is_shared: own.iter().any(|copy| is_overwritten(copy)),
        })
    }

    pub fn warn_of_skipped_keys(&self) {
        for MirroredCollection { route, other_writer, skipped, .. } in &self.collections {
            let other = other_writer.as_deref().unwrap_or_default();
            for (keys, reason) in [
                (
                    skipped.unnamed,
                    &*format!("their records do not name a stream, and may be those of {other}"),
                ),
                (skipped.unreadable, "no _id can be read from them"),
            ] {
                if keys > 0 {
                    warn!(
                        code = %Code::SweepKeysSkipped,
                        ns = route.destination.namespace,
                        topic = self.topic,
                        keys,
                        "the sweep of {} leaves keys in topic {} as they are, since {reason}; keys: {keys}",
                        route.namespace(),
                        self.topic
                    );
                }
            }
        }
    }
}
