//! The oplogs of all shards as one stream, a window of time after another. A replica set is the case of one shard.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, timeout};
use tracing::{info, warn};

use super::batch::OplogBatch;
use super::config_server::ConfigChange;
use super::gap::Loss;
use super::member::OplogMember;
use super::noop::NoopTrigger;
use super::query::OplogQuery;
use super::tail::{Tail, TailEnd};
use crate::code::Code;
use crate::config::Settings;
use crate::event::{ShardIndex, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::{Shard, Topology};
use crate::order::{BatchBudget, Merge, SortedBatch};
use crate::raw::Document;
use crate::runtime::{Faults, LogThrottle};
use crate::source::connector::SourceOptions;
use crate::source::reader::Window;
use crate::state::ShardPosition;

const WAIT_WORTH_A_WARNING: Duration = Duration::from_secs(5);
/// After this long, a shard with no member that answers is looked for anew: it may have moved, or been removed.
const SILENCE_WORTH_A_SEARCH: Duration = Duration::from_secs(15);

/// The tasks of a daemon come and go, so each has a fixed share of its memory.
const LIKELY_TASKS: usize = 8;

/// What comes next in the stream.
pub enum Merged {
    Window {
        window: Window,
        /// More is likely to be waiting behind it.
        is_backlog: bool,
    },
    Notice(Notice),
}

pub enum Notice {
    /// All before this time has been given.
    Config(Timestamp, ConfigChange),
    Lost {
        shard: ShardIndex,
        loss: Loss,
    },
}

struct Fetched<M: OplogMember> {
    shard: ShardIndex,
    tail: Tail<M>,
    outcome: Result<OplogBatch, TailEnd>,
}

struct ShardInput<M: OplogMember> {
    /// `None` while it is fetching.
    tail: Option<Tail<M>>,
    noop_trigger: Option<NoopTrigger>,
    /// The member that gave the latest batch.
    supplier: Option<Arc<str>>,
    /// The last entry that the server scanned for that batch.
    scanned: Option<Timestamp>,
    is_backlog: bool,
}

pub struct MergedOplog<M: OplogMember> {
    settings: Arc<Settings>,
    topology: Arc<Topology<M>>,
    faults: Faults,
    budget: BatchBudget,
    inputs: Vec<ShardInput<M>>,
    fetches: FuturesUnordered<LocalBoxFuture<'static, Fetched<M>>>,
    merge: Merge<OplogBatch>,
    config_changes: VecDeque<(Timestamp, ConfigChange)>,
    /// Where the last window ended, and when it was given.
    given: Timestamp,
    given_at: Instant,
    /// The latest entry so far that should not have to wait for an idle shard.
    urgent: Timestamp,
    throttle: LogThrottle,
}

impl<M: OplogMember> MergedOplog<M> {
    pub fn new(
        settings: Arc<Settings>,
        topology: Arc<Topology<M>>,
        start: &[ShardPosition],
        SourceOptions { until, faults }: SourceOptions,
        budget_bytes: usize,
    ) -> Self {
        let also = ConfigChange::namespaces(&topology);
        let mut published = OplogQuery::new(&settings.decoder, until, &also);
        published.needs_images = settings.looks_up_updates() || settings.images.needs_pre_images();
        let [published, other] = [published, OplogQuery::of_only(&also)].map(Arc::new);
        let shares = match topology.task_shard {
            Some(_) => LIKELY_TASKS,
            // Kafka takes events at a third of stdout's rate, and its producer needs the other half of the memory.
            None if settings.kafka.is_some() => 2 * topology.shards.len(),
            None => topology.shards.len(),
        };
        let budget = BatchBudget::of(budget_bytes / shares);
        let input = |(shard, start): (&Shard<M>, &ShardPosition)| {
            let query = Arc::clone(if topology.publishes(shard) { &published } else { &other });
            ShardInput {
                tail: Some(Tail::new(
                    shard.replica_set.clone(),
                    query,
                    settings.follow,
                    start.position,
                    budget,
                )),
                noop_trigger: topology.is_cluster().then(|| NoopTrigger::start(shard.replica_set.clone())),
                supplier: None,
                scanned: None,
                is_backlog: false,
            }
        };
        let merge = Merge::new(start.iter().map(|shard| shard.position.reached()));
        Self {
            inputs: topology.shards.iter().zip(start).map(input).collect(),
            fetches: FuturesUnordered::new(),
            given: merge.watermark(),
            given_at: Instant::now(),
            merge,
            config_changes: VecDeque::new(),
            urgent: Timestamp::ZERO,
            throttle: LogThrottle::default(),
            settings,
            topology,
            faults,
            budget,
        }
    }

    /// Idle shards are brought to `goal` once any shard is there. It is cancel safe.
    pub async fn next(&mut self, goal: Option<Timestamp>) -> Result<Merged> {
        loop {
            let watermark = self.merge.watermark();
            let through =
                self.config_changes.front().map_or(watermark, |(ts, _)| watermark.min(ts.previous()));
            if through > self.given {
                return Ok(self.take_window(through));
            }
            if let Some((ts, change)) = self.config_changes.pop_front_if(|(ts, _)| *ts <= watermark) {
                return Ok(Merged::Notice(Notice::Config(ts, change)));
            }
            self.start_fetches();
            self.explain_wait(self.trigger_noops(goal))?;
            if let Ok(Some(Fetched { shard, tail, outcome })) =
                timeout(WAIT_WORTH_A_WARNING / 5, self.fetches.next()).await
            {
                match outcome {
                    Ok(batch) => self.take_batch(shard, tail, batch)?,
                    Err(TailEnd::Lost(loss)) => return Ok(Merged::Notice(Notice::Lost { shard, loss })),
                    Err(TailEnd::Failed(failure)) => return Err(self.topology.shards[shard].explain(failure)),
                }
            }
        }
    }

    /// For each shard, the member that gave its latest batch.
    pub fn suppliers(&self) -> impl Iterator<Item = Option<Arc<str>>> {
        self.inputs.iter().map(|input| input.supplier.clone())
    }

    fn take_window(&mut self, through: Timestamp) -> Merged {
        let Self { topology, merge, inputs, .. } = &*self;
        let unpublished = topology.shards.iter().position(|shard| !topology.publishes(shard));
        let published = merge.entries(through).filter(|&(shard, ..)| Some(shard) != unpublished);
        let (shards, entries): (_, Vec<_>) =
            published.map(|(shard, batch, place)| (shard, batch.entry(place))).unzip();
        let emptied = inputs.iter().enumerate().filter(|&(shard, _)| !merge.has_any_after(shard, through));
        let scanned = emptied.filter_map(|(shard, input)| Some((shard, input.scanned?))).collect();
        let is_backlog =
            inputs.iter().zip(0..).any(|(input, shard)| input.is_backlog && merge.through(shard) == through);

        self.merge.release(through);
        (self.given, self.given_at) = (through, Instant::now());
        if self.throttle.clear() {
            info!(code = %Code::ShardRecovered, "no shard holds up the stream any more");
        }
        Merged::Window { window: Window { entries: entries.into(), shards, through, scanned }, is_backlog }
    }

    fn start_fetches(&mut self) {
        let watermark = self.merge.watermark();
        for (shard, input) in self.inputs.iter_mut().enumerate() {
            let has_room = self.budget.has_room_beside(self.merge.buffered_bytes(shard));
            if let Some(mut tail) = input.tail.take_if(|_| has_room || self.merge.through(shard) == watermark)
            {
                let faults = self.faults.clone();
                let fetch = async move { Fetched { shard, outcome: tail.next(&faults).await, tail } };
                self.fetches.push(fetch.boxed_local());
            }
        }
    }

    fn take_batch(&mut self, shard: ShardIndex, tail: Tail<M>, batch: OplogBatch) -> Result<()> {
        if self.topology.is_cluster() {
            let (times, decoder) = (batch.times(), &self.settings.decoder);
            let new = times.partition_point(|&ts| ts <= self.merge.through(shard))..times.len();
            let mut later = new.clone().rev().take_while(|&place| times[place] > self.urgent);
            let is_urgent =
                |&place: &usize| Document::new(&batch.entry(place)).is_ok_and(|raw| decoder.is_urgent(raw));
            if let Some(place) = later.find(is_urgent) {
                self.urgent = times[place];
            }
            for place in new.filter(|_| self.topology.shards[shard].is_config()) {
                for change in ConfigChange::in_entry(
                    times[place],
                    &batch.entry(place),
                    &self.topology,
                    &decoder.filter,
                )? {
                    self.config_changes.push_back((times[place], change));
                    self.urgent = self.urgent.max(times[place]);
                }
            }
        }
        let (input, bounds) = (&mut self.inputs[shard], batch.bounds);
        (input.supplier, input.scanned) = (tail.last_source(), Some(bounds.through));
        (input.tail, input.is_backlog) = (Some(tail), bounds.backlog);
        self.merge.push(shard, batch, bounds.through);
        Ok(())
    }

    /// Returns the time that the stream needs every shard to reach.
    fn trigger_noops(&self, goal: Option<Timestamp>) -> Timestamp {
        let furthest = (0..self.inputs.len()).map(|shard| self.merge.through(shard)).max();
        let goal = goal.filter(|_| goal <= furthest).unwrap_or_default().max(self.urgent);
        for (shard, input) in self.inputs.iter().enumerate() {
            input
                .noop_trigger
                .iter()
                .for_each(|it| it.aim_at((self.merge.through(shard) < goal).then_some(goal)));
        }
        goal
    }

    fn explain_wait(&mut self, goal: Timestamp) -> Result<()> {
        let (waited, watermark) = (self.given_at.elapsed(), self.merge.watermark());
        if waited < WAIT_WORTH_A_WARNING {
            return Ok(());
        }
        for (place, Shard { address, replica_set, .. }) in self.topology.shards.iter().enumerate() {
            let Some(shard) = address.as_ref().filter(|_| self.merge.through(place) == watermark) else {
                continue;
            };
            let is_silent =
                replica_set.members().iter().all(|it| it.role.is_some() && it.heartbeat.is_none());
            if is_silent && waited >= SILENCE_WORTH_A_SEARCH && !shard.is_config() {
                let cause = format!("{shard} holds up the stream: no member answers");
                return Err(Failure::transient(Code::ShardStalled, cause, "bring it back"));
            }
            // An idle shard is up to ten seconds behind until an event makes it matter.
            let is_late = goal > watermark && goal.seconds + 3 < self.topology.last_write().seconds;
            if (is_silent || is_late) && self.throttle.is_due() {
                let why =
                    if is_silent { "no member answers" } else { "it commits nothing, or is slow to be read" };
                let others = if self.topology.task_shard.is_none() {
                    "; later events of all shards wait for it"
                } else {
                    ""
                };
                warn!(
                    code = %Code::ShardStalled,
                    shard = shard.name,
                    "{shard} holds up the stream at {watermark}: {why}{others}"
                );
            }
        }
        Ok(())
    }
}
