//! One run: the daemons start, writes and faults go on for a time, and then the stream must catch up.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::sync::oneshot;
use tokio::task::LocalSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::checker::{Checker, ConfirmedRequest};
use super::daemon::Fleet;
use super::faults::{Injector, LONGEST_FAULT, crash_in};
use super::mongo::{MemberStatus, MongoModel, ReplicaSetModel, Writer, create_collection};
use super::scenario::{Mode, Profile, Scenario};
use super::world::{PlantedBug, World, WorldState};
use crate::code::Code;
use crate::failure::Failure;
use crate::pipeline::Request;
use crate::runtime::SIMULATED_CLOCK;
use crate::snapshot::SnapshotRequest;
use crate::state::Checkpoint;
use crate::store::CheckpointStore;

const START_UNIX_MILLIS: u64 = 1_800_000_000_000;

const TIME_WITH_FAULTS: Duration = Duration::from_secs(40);

/// After the last fault has healed. It allows for a transaction that only Kafka's timeout of 60 s ends.
const TIME_TO_FINISH: Duration = Duration::from_secs(120);

const SUPERVISION_INTERVAL: Duration = Duration::from_millis(200);

pub struct Outcome {
    pub scenario: Scenario,
    pub faults: BTreeMap<&'static str, u64>,
    pub changes: usize,
    pub spans_read: u64,
    pub trace: u64,
    /// The promise that was broken, if any.
    pub verdict: Result<(), String>,
}

struct Run {
    world: World,
    scenario: Scenario,
    fleet: Fleet,
    confirmed: Rc<RefCell<Vec<ConfirmedRequest>>>,
}

/// `adjust` may change the scenario that the seed has chosen.
pub fn simulate(seed: u64, planted_bug: Option<PlantedBug>, adjust: impl FnOnce(&mut Scenario)) -> Outcome {
    // The product's jitter comes from this thread's generator.
    fastrand::seed(seed);
    let mut rng = Rng::with_seed(seed ^ 0x5eed);
    let mut scenario = Scenario::choose(&mut rng);
    adjust(&mut scenario);
    in_virtual_time(async {
        let world = World::new(rng, MongoModel::new(scenario.is_sharded), planted_bug);
        world.with(|world| world.kafka.is_compacted = scenario.is_compacted);
        // Replies of a few entries make a backlog of every pause, but are too slow for a bound on the delay.
        if scenario.delay_bound().is_none() && seed % 2 == 1 {
            world.with(|world| world.reply_budget_bytes = world.rng.usize(2000..16_000));
        }
        let fleet = Fleet::new(world.clone(), &scenario);
        let mut run = Run { world, scenario, fleet, confirmed: Rc::default() };
        let verdict = run.play().await;
        run.world.with(|world| Outcome {
            scenario: run.scenario.clone(),
            faults: world.faults.clone(),
            changes: world.mongo.changes.values().map(Vec::len).sum(),
            spans_read: world.spans_read,
            trace: world.trace(),
            verdict,
        })
    })
}

pub fn in_virtual_time<T>(run: impl Future<Output = T>) -> T {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    let clock = (START_UNIX_MILLIS, runtime.block_on(async { Instant::now() }));
    SIMULATED_CLOCK.sync_scope(clock, || LocalSet::new().block_on(&runtime, run))
}

impl Run {
    async fn play(&mut self) -> Result<(), String> {
        tokio::task::spawn_local(keep_servers_running(self.world.clone()));
        let initial = self.load_collections().await;
        self.start_stream().await?;
        self.write_under_faults().await;

        // A checkpoint beyond this time has every change.
        self.wait_for("the faults to heal", |run| run.world.with(is_healed)).await?;
        let end = self.world.with(|WorldState { mongo, .. }| {
            let end = mongo.last_write();
            mongo.sets.iter_mut().for_each(|set| {
                set.advance_clock(end);
                set.log_noop("periodic noop");
            });
            mongo.written.notify_one();
            end
        });
        let is_finished = |run: &Self| {
            let is_done =
                |it: Checkpoint| it.reached() >= end && !it.snapshots.is_busy() && !it.sweeps.is_busy();
            let has_all = run.checkpoint().is_some_and(is_done) && run.world.with(has_current_placements);
            run.has_lost_history() || (has_all && run.fleet.processes.len() == run.fleet.mode.daemons())
        };
        let finished = self.wait_for("the stream to finish, with no daemon too many", is_finished).await;
        self.check_exits()?;

        let stopped_at =
            self.checkpoint().filter(|_| self.has_lost_history() || finished.is_err()).map(|it| it.reached());
        self.world.with(|world| {
            let events = match self.scenario.mode {
                Mode::Stdout => std::mem::take(&mut world.stdout.lines),
                _ => world.kafka.take_committed_events(),
            };
            let mut checker = Checker::new(&self.scenario, &world.mongo, initial);
            events.iter().try_for_each(|event| checker.take(event))?;
            match stopped_at {
                Some(checkpoint) => checker.check_delivered_through(checkpoint),
                None => checker.check_complete(&self.confirmed.borrow(), &world.kafka),
            }
        })?;
        finished
    }

    /// Returns the serial of each document that exists before the stream does.
    async fn load_collections(&self) -> BTreeMap<i32, i32> {
        let initial = self.world.with(|WorldState { mongo, rng, .. }| {
            while mongo.collections.len() < 3 {
                let is_sharded = self.scenario.is_sharded && mongo.collections.len() < 2;
                let Some(collection) = create_collection(mongo, rng, is_sharded) else { continue };
                for _ in 0..rng.u8(..30) {
                    Writer { mongo, rng, collection, changes_shard_keys: false }.insert();
                }
            }
            mongo.written.notify_one();
            std::mem::take(&mut mongo.changes).into_keys().map(|id| (id, id)).collect()
        });
        sleep(Duration::from_millis(500)).await;
        initial
    }

    /// The first daemon may crash while it starts. No write is made until the stream has a checkpoint, since the start of
    /// a stream is open until then.
    async fn start_stream(&mut self) -> Result<(), String> {
        self.fleet.supervise().await;
        self.world.with(|world| {
            let wakes = world.rng.u32(..200);
            if wakes < 60
                && self.scenario.profile == Profile::Everything
                && crash_in(&mut world.processes[0], wakes)
            {
                world.count_fault("crash");
            }
        });
        self.wait_for("the first checkpoint", |run| run.checkpoint().is_some()).await?;
        if self.scenario.delay_bound().is_some() {
            // A pool's first rebalances are no fault, and are not held to the bound.
            sleep(Duration::from_secs(5)).await;
        }
        Ok(())
    }

    async fn write_under_faults(&mut self) {
        let Scenario { write_gap_ms, fault_gap_ms, profile, .. } = self.scenario;
        let (end, mut next_fault) = (Instant::now() + TIME_WITH_FAULTS, Instant::now());
        let mut next_write = Instant::now();
        while Instant::now() < end {
            sleep_until(next_write.min(next_fault).min(Instant::now() + SUPERVISION_INTERVAL)).await;
            self.fleet.supervise().await;
            if next_write <= Instant::now() {
                next_write += self.world.millis(0..2 * write_gap_ms);
                self.write();
            }
            if next_fault <= Instant::now() {
                // Each failover must be over before the next.
                let pause = if profile == Profile::Failover {
                    LONGEST_FAULT + Duration::from_secs(5)
                } else {
                    Duration::ZERO
                };
                next_fault += pause + self.world.millis(0..2 * fault_gap_ms);
                Injector { world: &self.world, scenario: &self.scenario, fleet: &mut self.fleet }
                    .inject()
                    .await;
                if self.scenario.delay_bound().is_none() && self.world.with(|world| world.rng.u8(..30) == 0) {
                    self.request_snapshot();
                }
            }
        }
    }

    fn write(&self) {
        self.world.with(|WorldState { mongo, rng, .. }| {
            for _ in 0..if rng.u8(..10) == 0 { rng.u8(2..12) } else { 1 } {
                let collection = mongo.live_collection(rng)?;
                Writer { mongo, rng, collection, changes_shard_keys: self.scenario.changes_shard_keys() }
                    .write_any();
            }
            mongo.written.notify_one();
            Some(())
        });
    }

    fn request_snapshot(&self) -> Option<()> {
        let (process, collection, name) = self.world.with(|WorldState { mongo, rng, .. }| {
            let collection = mongo.live_collection(rng)?;
            Some((
                rng.choice(&self.fleet.processes)?,
                collection,
                mongo.collections[collection].name()?.to_owned(),
            ))
        })?;
        let names = self.world.with(|world| world.mongo.collections[collection].names.len());
        let (reply, answer) = oneshot::channel();
        process
            .requests
            .try_send(Request::Snapshot(SnapshotRequest {
                patterns: vec![name.parse().ok()?],
                purpose: Default::default(),
                reply,
            }))
            .ok()?;
        let request = ConfirmedRequest { collection, names, made_at: Instant::now() };
        let confirmed = Rc::clone(&self.confirmed);
        tokio::task::spawn_local(async move {
            if answer.await.is_ok_and(|answer| answer.is_ok()) {
                confirmed.borrow_mut().push(request);
            }
        });
        Some(())
    }

    /// What the rate limit alone makes them take: those that were requested, and one for each partition that was added.
    fn time_for_snapshots(&self) -> Duration {
        let documents = self.world.with(|WorldState { mongo, faults, .. }| {
            let size = |collection: usize| mongo.collections[collection].documents.len() as u64;
            let requested: u64 = self.confirmed.borrow().iter().map(|it| size(it.collection)).sum();
            let largest = (0..mongo.collections.len()).map(size).max().unwrap_or(0);
            requested + largest * faults.get("partition added").unwrap_or(&0)
        });
        Duration::from_secs(documents) / self.scenario.snapshot_rate
    }

    async fn wait_for(&mut self, what: &str, holds: impl Fn(&Self) -> bool) -> Result<(), String> {
        let began = Instant::now();
        while !holds(self) {
            let allowed = TIME_TO_FINISH + self.time_for_snapshots();
            if began.elapsed() > allowed {
                return Err(format!(
                    "waited {allowed:?} for {what}; the checkpoint is {:?}, and the placement notes {:?}",
                    self.checkpoint(),
                    self.world.with(|world| world.kafka.placement_notes.clone())
                ));
            }
            sleep(SUPERVISION_INTERVAL).await;
            self.fleet.supervise().await;
        }
        Ok(())
    }

    /// Of the whole stream.
    fn checkpoint(&self) -> Option<Checkpoint> {
        match self.scenario.mode {
            Mode::Stdout => self.fleet.only_store()?.load("").unwrap(),
            _ => self.world.with(|world| world.kafka.read().table.merged()),
        }
    }

    fn has_lost_history(&self) -> bool {
        self.fleet.failures.iter().any(|failure| failure.code == Code::HistoryLost)
    }

    /// A daemon may exit only for a reason that the scenario has given it.
    fn check_exits(&self) -> Result<(), String> {
        let has = |kind| self.world.with(|world| world.faults.contains_key(kind));
        let is_justified = |failure: &&Failure| match failure.code {
            Code::HistoryLost => has("every member's oplog expired"),
            Code::StreamTakenOver => has("daemon replaced while it runs"),
            // A pool may replace an at-least-once daemon that has yet to claim the stream.
            Code::PoolRunning if self.scenario.mode == Mode::AtLeastOnce => self.fleet.mode.is_pool(),
            Code::PoolRunning => has("pool changed to or from --pool shards"),
            _ => false,
        };
        self.fleet
            .failures
            .iter()
            .find(|it| !is_justified(it))
            .map_or(Ok(()), |it| Err(format!("a daemon exited with: {it}")))
    }
}

fn has_current_placements(WorldState { kafka, .. }: &mut WorldState) -> bool {
    kafka.placement_notes.iter().all(|note| note.partitions == kafka.partitions(&note.topic))
}

fn is_healed(world: &mut WorldState) -> bool {
    let is_well = |set: &ReplicaSetModel| {
        set.is_writable() && set.members.iter().all(|it| it.state == MemberStatus::Up)
    };
    world.mongo.sets.iter().all(is_well) && world.mongo.prepared.is_empty() && !world.kafka.is_down
}

pub async fn keep_servers_running(world: World) {
    let written = world.with(|world| Arc::clone(&world.mongo.written));
    loop {
        let is_behind = world.with(|WorldState { mongo, kafka, rng, .. }| {
            kafka.expire_transactions();
            mongo.replicate(rng)
        });
        if !is_behind {
            drop(timeout(Duration::from_millis(100), written.notified()).await);
        }
        sleep(world.millis(1..6)).await;
    }
}
