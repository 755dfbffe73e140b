//! Chooses and injects faults. Each heals by itself after a time.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::daemon::{Fleet, Process};
use super::mongo::{
    MemberModel, MemberStatus, add_shard, create_collection, drop_collection, migrate_chunk,
    reload_collection, remove_shard, rename_collection,
};
use super::scenario::{Mode, Profile, Scenario};
use super::world::{ProcessState, Service, World, WorldState};

/// No fault lasts longer.
pub const LONGEST_FAULT: Duration = Duration::from_secs(15);

pub struct Injector<'a> {
    pub world: &'a World,
    pub scenario: &'a Scenario,
    pub fleet: &'a mut Fleet,
}

impl Injector<'_> {
    /// A fault that cannot happen at the moment is left out, and is not counted.
    pub async fn inject(mut self) {
        let (roll, is_sharded) = (self.roll(100), self.scenario.is_sharded);
        let injected = match (self.scenario.profile, roll) {
            (Profile::OneMember, _) => self.member_fault(true),
            (Profile::Failover, _) => self.failover(),
            (Profile::GracefulRestarts, 0..20) => self.terminate(),
            (_, 20..42) if is_sharded => self.change_shards(),
            (_, 42..46) => self.change_collections(),
            (Profile::GracefulRestarts, _) => None,
            (Profile::ExpiringHistory, 0..2) => self.expire_history(),
            (_, 0..42) => self.member_fault(false),
            (_, 46..54) => self.election(),
            (_, 54..58) => self.rollback(),
            (_, 58..62) => self.shorten_one_oplog(),
            (_, 62..80) => self.lose_reply(),
            (_, 80..84) => self.network_fault(),
            (_, 84..86) => self.kafka_outage(),
            (_, 86..88) => self.terminate(),
            (_, 88..91) => self.freeze(),
            (_, 91..97) => self.crash(),
            _ => self.replace_host().await,
        };
        self.world.with(|world| {
            injected.into_iter().for_each(|kind| world.count_fault(kind));
            world.mongo.written.notify_one();
        });
    }

    fn roll(&self, sides: usize) -> usize {
        self.world.with(|world| world.rng.usize(..sides))
    }

    /// Most faults are short, so that the stream moves between them. Some outlast every timeout.
    fn heal_later(&self, heal: impl FnOnce(&mut WorldState) + 'static) {
        let longest = if self.roll(8) == 0 { LONGEST_FAULT.as_millis() as u64 } else { 1500 };
        self.heal_after(self.world.millis(0..longest), heal);
    }

    fn heal_after(&self, time: Duration, heal: impl FnOnce(&mut WorldState) + 'static) {
        let world = self.world.clone();
        tokio::task::spawn_local(async move {
            sleep(time).await;
            world.with(|world| {
                heal(world);
                world.mongo.written.notify_one();
            });
        });
    }

    fn any_set(&self) -> usize {
        self.roll(self.world.with(|world| world.mongo.sets.len()))
    }

    fn any_process(&self) -> Option<usize> {
        self.fleet.processes.get(self.roll(self.fleet.processes.len().max(1))).map(|process| process.id)
    }

    /// If it must be `harmless`, the other members are well, and on a cluster it spares the primary, whose noops the
    /// other shards wait for.
    fn member_fault(&self, harmless: bool) -> Option<&'static str> {
        let (set, member) = (self.any_set(), self.roll(3));
        let (state, kind) = [
            (MemberStatus::Down, "member killed"),
            (MemberStatus::Frozen { since: Instant::now() }, "member frozen"),
            (MemberStatus::CutOff, "member cut off"),
        ][self.roll(3)];
        self.world.with(|world| {
            let model = &mut world.mongo.sets[set];
            let is_well = |it: &MemberModel| it.state == MemberStatus::Up;
            let is_spared = !model.members.iter().all(is_well)
                || (self.scenario.is_sharded && model.primary == Some(member));
            (is_well(&model.members[member]) && !(harmless && is_spared))
                .then(|| model.set_state(member, state))
        })?;
        self.heal_later(move |world| world.mongo.sets[set].set_state(member, MemberStatus::Up));
        Some(kind)
    }

    fn election(&self) -> Option<&'static str> {
        let set = self.any_set();
        self.world.with(|world| world.mongo.sets[set].primary.take()).map(|_| "election")
    }

    fn rollback(&self) -> Option<&'static str> {
        let set = self.any_set();
        let member = self.world.with(|world| world.mongo.sets[set].cut_off_primary())?;
        self.heal_later(move |world| world.mongo.sets[set].set_state(member, MemberStatus::Up));
        Some("rollback")
    }

    /// As after a resync. It is always the same member, so the others still have all the history.
    fn shorten_one_oplog(&self) -> Option<&'static str> {
        let set = self.any_set();
        self.world
            .with(|world| expire_oplog(&mut world.mongo.sets[set].members[2]))
            .then_some("one member's oplog expired")
    }

    fn expire_history(&self) -> Option<&'static str> {
        let set = self.any_set();
        self.world.with(|world| {
            world.mongo.sets[set].members.iter_mut().for_each(|member| _ = expire_oplog(member))
        });
        Some("every member's oplog expired")
    }

    fn change_shards(&self) -> Option<&'static str> {
        self.world.with(|WorldState { mongo, rng, .. }| {
            let [donor, recipient] = [(); 2].map(|()| rng.choice(&mongo.shards).copied().unwrap());
            match rng.u8(..20) {
                0 => add_shard(mongo).map(|()| "shard added"),
                1 => remove_shard(mongo, rng).map(|()| "shard removed"),
                roll => {
                    migrate_chunk(mongo, rng, donor, recipient)?;
                    let crosses = roll < 8 && migrate_chunk(mongo, rng, recipient, donor).is_some();
                    Some(if crosses { "crossing chunk migrations" } else { "chunk migration" })
                }
            }
        })
    }

    fn change_collections(&self) -> Option<&'static str> {
        self.world.with(|WorldState { mongo, kafka, rng, .. }| match rng.u8(..8) {
            0 => {
                let is_sharded = self.scenario.is_sharded && rng.bool();
                create_collection(mongo, rng, is_sharded)?;
                drop_collection(mongo, rng).map(|_| "drop")
            }
            1 | 2 => reload_collection(mongo, rng).map(|()| "drop and reload"),
            3 => rng
                .choice(kafka.partition_counts.values_mut())
                .map(|count| *count += 1)
                .map(|()| "partition added"),
            _ => rename_collection(mongo, rng).map(|()| "rename"),
        })
    }

    /// It is counted when a reply is in fact lost.
    fn lose_reply(&self) -> Option<&'static str> {
        let (process, service) = (self.any_process()?, self.any_service());
        self.world.with(|world| world.processes[process].loses_reply_from = Some(service));
        None
    }

    fn any_service(&self) -> Service {
        if self.scenario.mode == Mode::Stdout || self.roll(2) == 0 { Service::Mongo } else { Service::Kafka }
    }

    fn network_fault(&mut self) -> Option<&'static str> {
        let (process, service, delay) = (self.any_process()?, self.any_service(), self.roll(600) as u64);
        if self.roll(3) == 0 {
            self.replace_daemon();
        }
        if delay < 300 {
            self.world.with(|world| world.processes[process].extra_delay_ms = delay);
            self.heal_later(move |world| world.processes[process].extra_delay_ms = 0);
            return Some("slow network");
        }
        self.world.with(|world| world.processes[process].cut_off_from = Some(service));
        self.heal_later(move |world| world.processes[process].cut_off_from = None);
        Some("daemon cut off")
    }

    fn kafka_outage(&self) -> Option<&'static str> {
        if self.scenario.mode == Mode::Stdout
            || self.world.with(|world| std::mem::replace(&mut world.kafka.is_down, true))
        {
            return None;
        }
        self.heal_later(|world| world.kafka.is_down = false);
        Some("Kafka down")
    }

    fn terminate(&self) -> Option<&'static str> {
        let id = self.any_process()?;
        self.fleet.processes.iter().filter(|process| process.id == id).for_each(Process::terminate);
        Some("SIGTERM")
    }

    fn crash(&self) -> Option<&'static str> {
        let (process, wakes) = (self.any_process()?, self.roll(40) as u32);
        self.world.with(|world| crash_in(&mut world.processes[process], wakes)).then_some("crash")
    }

    fn freeze(&mut self) -> Option<&'static str> {
        let process = self.any_process()?;
        let longest = if self.roll(2) == 0 { LONGEST_FAULT.as_millis() as u64 } else { 3000 };
        self.freeze_for(process, self.world.millis(0..longest))?;
        if self.roll(3) > 0 {
            self.replace_daemon();
        }
        Some("daemon frozen")
    }

    /// Outside a pool, an operator may take the daemon for dead and start another, also with other delivery.
    fn replace_daemon(&mut self) {
        if !matches!(self.fleet.mode, Mode::AtLeastOnce | Mode::ExactlyOnce)
            || self.fleet.processes.len() != 1
        {
            return;
        }
        if self.fleet.mode == Mode::AtLeastOnce && self.roll(10) == 0 {
            self.fleet.change_mode(self.scenario, [Mode::ExactlyOnce, Mode::PoolStandby][self.roll(2)]);
        }
        self.fleet.start(Arc::default());
        self.world.with(|world| world.count_fault("daemon replaced while it runs"));
    }

    fn freeze_for(&self, process: usize, time: Duration) -> Option<()> {
        if self.world.with(|world| std::mem::replace(&mut world.processes[process].is_frozen, true)) {
            return None;
        }
        self.heal_after(time, move |world| {
            let process = &mut world.processes[process];
            process.is_frozen = false;
            process.thawed.notify_waiters();
            process.waker.take().into_iter().for_each(std::task::Waker::wake);
        });
        Some(())
    }

    fn failover(&self) -> Option<&'static str> {
        if self.roll(2) == 0 {
            self.crash()
        } else {
            self.freeze_for(self.any_process()?, LONGEST_FAULT).map(|()| "daemon frozen")
        }
    }

    /// A fault of a whole host, or of every host.
    async fn replace_host(&mut self) -> Option<&'static str> {
        match self.scenario.mode {
            Mode::Stdout => {
                self.kill_all().await;
                self.fleet.only_store()?.cut_power();
                self.world.with(|world| world.stdout.lines.truncate(world.stdout.synced));
                Some("power cut")
            }
            Mode::PoolShards if self.roll(2) == 0 => {
                if self.roll(2) == 0 {
                    self.fleet.processes.iter().for_each(Process::terminate);
                    sleep(self.world.millis(0..1000)).await;
                }
                self.kill_all().await;
                let other = [Mode::ExactlyOnce, Mode::PoolStandby][self.roll(2)];
                self.fleet.change_mode(
                    self.scenario,
                    if self.fleet.mode == Mode::PoolShards { other } else { Mode::PoolShards },
                );
                Some("pool changed to or from --pool shards")
            }
            _ => self.fleet.lose_state_directories().then_some("state directory lost"),
        }
    }

    pub async fn kill_all(&mut self) {
        while !self.fleet.processes.is_empty() {
            self.world.with(|world| {
                self.fleet.processes.iter().for_each(|it| _ = crash_in(&mut world.processes[it.id], 0))
            });
            sleep(Duration::from_millis(1)).await;
            self.fleet.collect_ended().await;
        }
    }
}

/// Returns false if the process is about to crash already.
pub fn crash_in(process: &mut ProcessState, wakes: u32) -> bool {
    process.waker.take().into_iter().for_each(std::task::Waker::wake);
    process.crashes_in.replace(wakes).is_none()
}

pub fn expire_oplog(member: &mut MemberModel) -> bool {
    std::mem::replace(&mut member.oldest, member.committed - 1) != member.oldest
}
