//! The oplogs of all shards as one stream, a stretch of time after another. A replica set is the case of one shard.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::cluster::{News, Nudger};
use super::span::Span;
use super::tail::{DeadEnd, Tail};
use super::{Archive, LostHistory, OplogQuery, Panel, RolledBack, Shard, Topology};
use crate::checkpoint::Standing;
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::{Failure, Result};
use crate::oplog::{DecodeError, Decoder};
use crate::order::{Follow, Merge, Ration, Run};
use crate::raw::Document;
use crate::retry::{Faults, LogThrottle};

const WAIT_WORTH_A_WARNING: Duration = Duration::from_secs(5);
/// After this long, a shard with no member that answers is looked for anew: it may have moved, or been removed.
const SILENCE_WORTH_A_SEARCH: Duration = Duration::from_secs(15);

/// The units of a daemon come and go, so each has a fixed share of its memory.
const LIKELY_UNITS: usize = 8;

/// What comes next in the stream.
pub enum Turn {
    Stretch(Stretch),
    /// All before it has been given.
    News(Timestamp, News),
    Lost {
        shard: usize,
        lost: LostHistory,
    },
    RolledBack {
        shard: usize,
        rolled_back: RolledBack,
    },
}

/// Up to a time that every shard has reached.
#[derive(Clone, Copy)]
pub struct Stretch {
    pub through: Timestamp,
    /// More is likely to be waiting behind it.
    pub is_backlog: bool,
}

/// From the tail of this shard.
type Answer = (usize, Tail, Result<Span, DeadEnd>);

struct Feed {
    /// While it is not being asked.
    tail: Option<Tail>,
    nudger: Option<Nudger>,
    /// Of its latest span: the member that gave it, and the last entry that was scanned.
    latest: Option<(Arc<str>, Timestamp)>,
    is_backlog: bool,
}

pub struct Feeds<'a> {
    topology: &'a Topology,
    decoder: &'a Decoder,
    follow: Follow,
    ration: Ration,
    feeds: Vec<Feed>,
    asked: FuturesUnordered<LocalBoxFuture<'static, Answer>>,
    merge: Merge<Span>,
    news: VecDeque<(Timestamp, News)>,
    released: Timestamp,
    released_at: Instant,
    /// The latest entry so far that should not have to wait for an idle shard.
    urgent: Timestamp,
    reminder: LogThrottle,
}

impl<'a> Feeds<'a> {
    pub fn new(
        topology: &'a Topology,
        standings: &[Standing],
        decoder: &'a Decoder,
        until: Option<Timestamp>,
        follow: Follow,
    ) -> Self {
        let also = News::namespaces(topology);
        let [published, other] =
            [OplogQuery::new(decoder, until, &also), OplogQuery::of_only(&also)].map(Arc::new);
        let query = |shard| Arc::clone(if topology.publishes(shard) { &published } else { &other });
        let ration =
            Ration::among(if topology.unit.is_some() { LIKELY_UNITS } else { topology.shards.len() });
        let feed = |(shard @ Shard { roster, .. }, standing): (&'a Shard, &Standing)| Feed {
            tail: Some(Tail::new(roster.clone(), query(shard), follow, standing.position, ration)),
            nudger: topology.router.as_ref().map(|router| Nudger::start(roster.clone(), router)),
            latest: None,
            is_backlog: false,
        };
        let merge = Merge::new(standings.iter().map(|standing| standing.position.reached()));
        Self {
            topology,
            decoder,
            follow,
            ration,
            feeds: topology.shards.iter().zip(standings).map(feed).collect(),
            asked: FuturesUnordered::new(),
            released: merge.horizon(),
            released_at: Instant::now(),
            merge,
            news: VecDeque::new(),
            urgent: Timestamp::ZERO,
            reminder: LogThrottle::default(),
        }
    }

    /// Idle shards are brought to `goal` once any shard is there. Nothing is lost if the call is dropped.
    pub async fn next(&mut self, goal: Option<Timestamp>, faults: &Faults) -> Result<Turn> {
        loop {
            let horizon = self.merge.horizon();
            let through = self.news.front().map_or(horizon, |(ts, _)| horizon.min(ts.previous()));
            if through > self.released {
                let mut feeds = self.feeds.iter().zip(0..);
                let is_backlog =
                    feeds.any(|(feed, shard)| feed.is_backlog && self.merge.through(shard) == through);
                return Ok(Turn::Stretch(Stretch { through, is_backlog }));
            }
            if let Some((ts, news)) = self.news.pop_front_if(|(ts, _)| *ts <= horizon) {
                return Ok(Turn::News(ts, news));
            }
            self.ask_for_more(faults);
            self.explain_wait(self.nudge_towards(goal))?;
            tokio::select! {
                biased;
                Some((shard, tail, outcome)) = self.asked.next() => match outcome {
                    Ok(span) => self.take(shard, tail, span)?,
                    Err(DeadEnd::Lost(lost)) => return Ok(Turn::Lost { shard, lost }),
                    Err(DeadEnd::RolledBack(rolled_back)) => return Ok(Turn::RolledBack { shard, rolled_back }),
                    Err(DeadEnd::Failed(failure)) => return Err(self.topology.shards[shard].explain(failure)),
                },
                () = sleep(WAIT_WORTH_A_WARNING / 5) => {}
            }
        }
    }

    /// Each with its shard.
    pub fn entries(
        &self,
        stretch: Stretch,
    ) -> impl Iterator<Item = (usize, Result<Document<'_>, DecodeError>)> {
        let silent = self.topology.shards.iter().position(|shard| !self.topology.publishes(shard));
        let published = self.merge.entries(stretch.through).filter(move |&(shard, ..)| Some(shard) != silent);
        published.map(|(shard, span, place)| (shard, span.entry(place)))
    }

    /// The shards that have no entry in hand beyond the stretch, each with the last entry that it scanned.
    pub fn scanned(&self, stretch: Stretch) -> impl Iterator<Item = (usize, Timestamp)> {
        let emptied =
            (0..self.feeds.len()).filter(move |&shard| !self.merge.has_any_after(shard, stretch.through));
        emptied.filter_map(|shard| Some((shard, self.feeds[shard].latest.as_ref()?.1)))
    }

    pub fn release(&mut self, stretch: Stretch) {
        self.merge.release(stretch.through);
        (self.released, self.released_at) = (stretch.through, Instant::now());
        if self.reminder.clear() {
            info!(code = %Code::ShardRecovered, "no shard holds up the stream any more");
        }
    }

    /// For reads besides the tails. It asks each shard's latest supplier first, which is sure to have come that far.
    pub fn archive(&self) -> Archive<'a> {
        let panel = |(shard, feed): (&Shard, &Feed)| {
            Panel::new(
                shard.roster.clone(),
                self.follow,
                feed.latest.as_ref().map(|(supplier, _)| &**supplier),
            )
        };
        Archive {
            panels: self.topology.shards.iter().zip(&self.feeds).map(panel).collect(),
            topology: self.topology,
        }
    }

    fn ask_for_more(&mut self, faults: &Faults) {
        let horizon = self.merge.horizon();
        for (shard, feed) in self.feeds.iter_mut().enumerate() {
            let has_room = self.ration.has_room_beside(self.merge.bytes_in_hand(shard));
            if let Some(mut tail) = feed.tail.take_if(|_| has_room || self.merge.through(shard) == horizon) {
                let faults = faults.clone();
                let ask = async move {
                    let outcome = tail.next(&faults).await;
                    (shard, tail, outcome)
                };
                self.asked.push(ask.boxed_local());
            }
        }
    }

    fn take(&mut self, shard: usize, tail: Tail, mut span: Span) -> Result<()> {
        if let Some(router) = &self.topology.router {
            router.clock.hear(span.clock.take());
            let new = span.times().partition_point(|&ts| ts <= self.merge.through(shard))..span.times().len();
            let mut later = new.clone().rev().take_while(|&place| span.times()[place] > self.urgent);
            if let Some(place) =
                later.find(|&place| span.entry(place).is_ok_and(|raw| self.decoder.is_urgent(raw)))
            {
                self.urgent = span.times()[place];
            }
            if self.topology.shards[shard].is_config() {
                new.into_iter().try_for_each(|place| self.note_news(&span, place))?;
            }
        }
        let (feed, offer) = (&mut self.feeds[shard], span.offer);
        feed.latest = tail.supplier().map(|supplier| (supplier, offer.through));
        (feed.tail, feed.is_backlog) = (Some(tail), offer.backlog);
        self.merge.push(shard, span, offer.through);
        Ok(())
    }

    fn note_news(&mut self, span: &Span, place: usize) -> Result<()> {
        let ts = span.times()[place];
        for news in News::in_entry(ts, span.entry(place), self.topology, &self.decoder.filter)? {
            self.news.push_back((ts, news));
            self.urgent = self.urgent.max(ts);
        }
        Ok(())
    }

    /// Returns the time that the stream is eager to reach.
    fn nudge_towards(&self, goal: Option<Timestamp>) -> Timestamp {
        let furthest = (0..self.feeds.len()).map(|shard| self.merge.through(shard)).max();
        let goal = goal.filter(|_| goal <= furthest).unwrap_or_default().max(self.urgent);
        for (shard, feed) in self.feeds.iter().enumerate() {
            feed.nudger.iter().for_each(|it| it.aim_at((self.merge.through(shard) < goal).then_some(goal)));
        }
        goal
    }

    fn explain_wait(&mut self, goal: Timestamp) -> Result<()> {
        let (waited, horizon) = (self.released_at.elapsed(), self.merge.horizon());
        if waited < WAIT_WORTH_A_WARNING {
            return Ok(());
        }
        for (place, Shard { address, roster, .. }) in self.topology.shards.iter().enumerate() {
            let Some(shard) = address.as_ref().filter(|_| self.merge.through(place) == horizon) else {
                continue;
            };
            let is_silent = roster.seats().iter().all(|seat| seat.role.is_some() && seat.pulse.is_none());
            if is_silent && waited >= SILENCE_WORTH_A_SEARCH && !shard.is_config() {
                return Err(Failure::transient(
                    Code::ShardStalled,
                    format!("{shard} holds up the stream: no member answers"),
                    "bring it back",
                ));
            }
            // An idle shard is up to ten seconds behind until an event makes it matter.
            let is_late = goal > horizon && goal.seconds + 3 < self.topology.last_write().seconds;
            if (is_silent || is_late) && self.reminder.is_due() {
                let why =
                    if is_silent { "no member answers" } else { "it commits nothing, or is slow to be read" };
                let others = if self.topology.unit.is_none() {
                    "; later events of all shards wait for it"
                } else {
                    ""
                };
                warn!(
                    code = %Code::ShardStalled,
                    shard = shard.name,
                    "{shard} holds up the stream at {horizon}: {why}{others}"
                );
            }
        }
        Ok(())
    }
}
