//! Turns the merged change streams into batches.
//!
//! A reply can end within a cluster time, and only the next reply shows whether it did. Its events are given at once.
//! But the pipeline reads a snapshot as of the watermark, so a turn of reads ends only once its last time is complete.

use std::collections::{BTreeSet, HashSet};
use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::cursor::RawEvent;
use super::lookahead::Lookahead;
use super::lookup::StreamLookup;
use super::merge::MergedEvents;
use super::placement::{Placed, Placement};
use super::recovery::StreamRecovery;
use super::request::StreamError;
use super::servers::unfit;
use super::shards::ShardWatch;
use super::slices::Slicing;
use super::unsettled::{UnsettledDocuments, all_unsettled};
use crate::change_stream::ServerEvent;
use crate::event::{
    CatalogChange, CollectionId, DocumentKey, Event, EventBatch, EventId, Position, PreImageId, SourceEvent,
    Timestamp,
};
use crate::failure::{Failure, Result};
use crate::format::key::RecordKey;
use crate::mongo::Router;
use crate::oplog::DecodeError;
use crate::runtime::RoundTrip;
use crate::snapshot::LiveCollections;
use crate::source::item::{
    ChangeBatch, Documents, Gap, Item, OpenTransactions, ReadDocuments, Ready, Source,
};
use crate::source::lookup::look_up;
use crate::state::{LastEvent, ResumePoint};

const MAX_EVENTS: usize = 8192;

pub struct ChangeStreamSource {
    lookup: StreamLookup,
    recovery: Arc<StreamRecovery>,
    events: MergedEvents,
    unfit: BoxFuture<'static, Failure>,
    shards: ShardWatch,
    /// These two only on a cluster.
    lookahead: Option<Lookahead>,
    unsettled: Option<UnsettledDocuments>,
    placement: Placement,
    placed: PlacedEvents,
    /// See [`clones_among`](Self::clones_among).
    clones: Vec<EventId>,
    /// Where the last batch ended.
    point: Arc<ResumePoint>,
    watermark: Timestamp,
    /// The time at which the current turn of reads ends.
    turn_end: Option<Timestamp>,
    /// It is reported after the batch of all that came before it.
    end: Option<End>,
}

/// The events that have their ids, and are being made into batches.
#[derive(Default)]
struct PlacedEvents {
    buffers: Arc<[Bytes]>,
    ids: Vec<EventId>,
    decoded: usize,
}

enum End {
    Error(StreamError),
    Gap(Box<Gap>),
}

impl ChangeStreamSource {
    /// With a `gap`, the source gives nothing else.
    pub(super) fn new(
        lookup: StreamLookup,
        recovery: Arc<StreamRecovery>,
        start: ResumePoint,
        shards: BTreeSet<String>,
        gap: Option<Gap>,
    ) -> Self {
        let StreamLookup { settings, topology, streams, .. } = &lookup;
        let (shard, position) = (start.shards[0].shard_id, start.shards[0].position);
        let replica_set = topology.shards.first().map(|shard| shard.replica_set.clone());
        let slicing = Slicing::new(streams.server().round_trip(), settings.kafka.is_some());
        let may_look_up =
            settings.looks_up_updates() || settings.rules.list.iter().any(|rule| rule.keep.is_some());
        let adds_uuids = may_look_up && !streams.are_expanded();
        Self {
            events: MergedEvents::in_slices(streams.requests.clone(), position.reached(), slicing),
            unfit: unfit(replica_set, streams.server().clone(), settings.follow).boxed(),
            shards: ShardWatch::start(streams, topology.router.as_ref(), shards),
            unsettled: topology.router.clone().map(|mongos| {
                UnsettledDocuments::new(mongos, streams, LiveCollections::new(Arc::clone(topology), settings))
            }),
            lookahead: topology.router.clone().map(|mongos| Lookahead::new(mongos, streams, &start)),
            placement: Placement::new(shard, position, adds_uuids),
            placed: Default::default(),
            clones: Vec::new(),
            watermark: position.reached(),
            point: Arc::new(start),
            turn_end: None,
            end: gap.map(|gap| End::Gap(Box::new(gap))),
            lookup,
            recovery,
        }
    }

    /// An error is kept for the next read. It is cancel safe.
    async fn fetch(&mut self, goal: Option<Timestamp>) {
        let fetched = tokio::select! {
            biased;
            fetched = self.events.fetch(goal) => fetched,
            failure = &mut self.unfit => Err(failure.into()),
        };
        self.end = fetched.err().map(End::Error);
    }

    fn is_restart_due(&self) -> bool {
        self.shards.restart_at().is_some_and(|time| time <= self.watermark)
    }

    async fn place(&mut self, events: Vec<RawEvent>) -> Result<()> {
        if self.shards.restart_at().is_some() {
            self.lookahead.iter_mut().for_each(Lookahead::close);
        }
        let fates = match &mut self.lookahead {
            Some(lookahead) => tokio::select! {
                biased;
                fates = lookahead.fates(&events, &mut self.events) => fates?,
                failure = &mut self.unfit => return Err(failure),
            },
            None => None,
        };
        let Placed { events, ids } = self.placement.place(events, fates);
        self.clones = self.clones_among(&events, &ids).await?;
        self.placed = PlacedEvents { buffers: events.into(), ids, decoded: 0 };
        Ok(())
    }

    /// The events that create a collection which `cloneCollectionAsCapped` has filled. A cluster lacks that command.
    async fn clones_among(&self, events: &[Bytes], ids: &[EventId]) -> Result<Vec<EventId>> {
        let StreamLookup { settings, topology, streams, .. } = &self.lookup;
        let mut clones = Vec::new();
        for (raw, &id) in
            events.iter().zip(ids).filter(|(raw, _)| ServerEvent::is_create(raw) && !topology.is_cluster())
        {
            if let Ok(event) = ServerEvent::parse(raw)
                && let Ok(namespace) = event.namespace()
                && event.is_of_capped_collection()
                && settings.publishes_inserts(namespace)
                && streams.was_cloned(namespace, id.ts).await?
            {
                clones.push(id);
            }
        }
        Ok(clones)
    }

    /// The next batch of the placed events. It ends the turn if no other event lies before `through`.
    fn next_batch(&mut self, through: Timestamp) -> ChangeBatch {
        let PlacedEvents { buffers, ids, decoded: mut place } = std::mem::take(&mut self.placed);
        let (mut point, mut catalog_change) = (ResumePoint::clone(&self.point), None);
        let (events, ()) = EventBatch::decode(Arc::clone(&buffers), |buffers, events| {
            events.reserve(ids.len() - place);
            while let Some((raw, &id)) = buffers.get(place).zip(ids.get(place)) {
                match self.decode(raw, id, events) {
                    Ok(ControlFlow::Continue(change)) => catalog_change = change,
                    Ok(ControlFlow::Break(())) => break,
                    Err(error) => {
                        self.end = Some(End::Error(self.recovery.not_understood(raw, id, &error).into()));
                        break;
                    }
                }
                (point.shards[0].position, place) = (id.after().position, place + 1);
                if catalog_change.is_some() {
                    break;
                }
            }
        });
        if let Some(last) = events.events().iter().map(|it| &it.event).rfind(|it| it.change.key().is_some()) {
            point.last_event = Some(LastEvent { ts: last.id.ts, ns: last.namespace.full_name() });
        }
        let watermark = (place == ids.len() && self.events.complete() >= through).then_some(through);
        if place < ids.len() {
            self.placed = PlacedEvents { buffers, ids, decoded: place };
        }
        let position = &mut point.shards[0].position;
        if let Some(time) = watermark {
            // A position that names an entry lets the oplog source prove more, but a cluster has no one oplog.
            let names_entry = self.lookahead.is_none() && position.names_entry() && position.ts() == time;
            *position = position.or_later(if names_entry {
                Position::After { ts: time }
            } else {
                Position::Time { ts: time.next() }
            });
            (self.watermark, self.turn_end) = (time, None);
        }
        // The pipeline may stop within the batch, so both of its ends must recall every move that it touches.
        let (start, reached) = (self.point.reached(), position.reached());
        if let Some(lookahead) = &mut self.lookahead {
            Arc::make_mut(&mut self.point).prepared_since = Some(lookahead.unfinished_since(start));
            point.prepared_since = Some(lookahead.unfinished_since(reached));
        }
        let end = Arc::new(point);
        let start = std::mem::replace(&mut self.point, Arc::clone(&end));
        ChangeBatch { events, catalog_change, start, end, watermark }
    }

    /// Adds the event if it is one to publish. A break says that it needs a batch of its own.
    #[inline]
    fn decode<'a>(
        &self,
        raw: &'a [u8],
        id: EventId,
        events: &mut Vec<SourceEvent<'a>>,
    ) -> Result<ControlFlow<(), Option<CatalogChange>>, DecodeError> {
        let sent = ServerEvent::parse(raw)?;
        let decoded = sent.decode(&self.lookup.settings.decoder, self.lookup.streams.are_expanded())?;
        let event =
            decoded.map(|(namespace, change)| Event { id, commit: sent.commit(id.ts), namespace, change });
        let change =
            if sent.key.is_none() { self.catalog_change_of(id, &sent, event.as_ref()) } else { None };
        if change.is_some() && !events.is_empty() {
            return Ok(ControlFlow::Break(()));
        }
        events.extend(event.map(|event| SourceEvent { event, pre_image: sent.pre_image() }));
        Ok(ControlFlow::Continue(change))
    }

    #[cold]
    fn catalog_change_of(
        &self,
        id: EventId,
        sent: &ServerEvent<'_>,
        event: Option<&Event<'_>>,
    ) -> Option<CatalogChange> {
        let StreamLookup { settings, topology, .. } = &self.lookup;
        if self.clones.contains(&id) {
            return Some(CatalogChange::Clone { name: sent.namespace().ok()?.full_name() });
        }
        if sent.is_of_sharding() && settings.key == RecordKey::DocumentKey {
            let namespace = sent.namespace().ok().filter(|&it| settings.decoder.filter.watches(it))?;
            return Some(CatalogChange::ShardKey { name: namespace.full_name() });
        }
        CatalogChange::of(event?, topology.router.as_ref().is_some_and(Router::logs_moves_as_drops))
    }
}

impl Source for ChangeStreamSource {
    async fn wait(&mut self, goal: Option<Timestamp>) -> Result<Ready> {
        while self.end.is_none() && !self.is_restart_due() {
            let reached = self.events.reached();
            if reached > self.watermark {
                self.turn_end = Some(reached);
                return Ok(if self.events.is_backlog() { Ready::Other } else { Ready::UpTo(reached) });
            }
            self.fetch(goal).await;
        }
        Ok(Ready::Other)
    }

    async fn read(&mut self, until: Option<Timestamp>) -> Result<Option<Item>> {
        loop {
            match self.end.take() {
                Some(End::Gap(gap)) => return Ok(Some(Item::Gap(*gap))),
                Some(End::Error(StreamError::HistoryLost)) => {
                    let gap = self.recovery.after_lost_history(&self.lookup.streams, &self.point).await?;
                    return Ok(Some(Item::Gap(gap)));
                }
                Some(End::Error(error)) => return Err(error.into()),
                None if self.is_restart_due() => {
                    return Ok(Some(Item::Restart(ResumePoint::clone(&self.point))));
                }
                None => {}
            }
            let Some(turn_end) = self.turn_end else { return Ok(None) };
            let through = until.map_or(turn_end, |until| until.clamp(self.watermark, turn_end));
            if self.placed.ids.is_empty() {
                let events = Vec::from_iter(std::iter::from_fn(|| self.events.pop(through)).take(MAX_EVENTS));
                if events.is_empty() && self.events.complete() < through {
                    self.fetch(Some(through)).await;
                    continue;
                }
                self.place(events).await?;
            }
            return Ok(Some(Item::Changes(self.next_batch(through))));
        }
    }

    async fn look_up(
        &self,
        keys: &[(CollectionId<'_>, DocumentKey<'_>)],
        time: Timestamp,
        unique: bool,
    ) -> Result<Documents> {
        look_up(&self.lookup, keys, time, unique).await
    }

    async fn pre_images(&self, ids: &[PreImageId<'_>], _: Timestamp) -> Result<Documents> {
        Ok(Some(ids.iter().map(|id| id.in_event.before.map(|image| Rc::new(image.into()))).collect()))
    }

    fn round_trip(&self) -> RoundTrip {
        self.lookup.streams.server().round_trip()
    }

    /// A change stream shows no transaction before its commit.
    fn open_transactions(&self) -> OpenTransactions {
        OpenTransactions::default()
    }

    async fn unsettled_documents<'a>(&mut self, read: impl ReadDocuments<'a>) -> Result<HashSet<u64>> {
        let Some(unsettled) = &mut self.unsettled else { return Ok(HashSet::new()) };
        if self.shards.restart_at().is_some() {
            return Ok(all_unsettled(read));
        }
        tokio::select! {
            biased;
            found = unsettled.among(read, self.watermark) => found,
            failure = &mut self.unfit => Err(failure),
        }
    }
}
