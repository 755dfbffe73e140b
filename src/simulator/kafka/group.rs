//! A consumer group with cooperative rebalancing: a slot goes to a new member only once its owner has released it, or
//! has missed the session timeout.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep};

use super::broker::KafkaModel;
use crate::config::PoolMode;
use crate::kafka::GroupEvent;
use crate::simulator::link::Link;
use crate::simulator::world::{Service, WorldState};

pub const SESSION_TIMEOUT: Duration = Duration::from_secs(10);
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct GroupModel {
    /// By member id, when each was last heard from.
    pub members: BTreeMap<u32, Instant>,
    /// The mode of the pool whose members they are.
    pub mode: Option<PoolMode>,
    slots: Vec<Slot>,
    joins: u32,
}

#[derive(Default)]
struct Slot {
    owner: Option<u32>,
    /// The member that should have it.
    target: Option<u32>,
}

#[derive(Clone)]
pub struct SimLease {
    pub member: u32,
    pub is_over: Arc<AtomicBool>,
}

impl GroupModel {
    pub fn ensure_slots(&mut self, slots: i32) {
        self.slots.resize_with(self.slots.len().max(slots as usize), Slot::default);
    }

    pub fn expire_members(&mut self) {
        self.members.retain(|_, heard| heard.elapsed() < SESSION_TIMEOUT);
    }

    fn join(&mut self) -> u32 {
        self.joins += 1;
        self.members.insert(self.joins, Instant::now());
        self.joins
    }

    /// Returns the slots that the member is to have now. `None` if it has been removed from the group.
    fn heartbeat(&mut self, member: u32, held: &[i32]) -> Option<Vec<i32>> {
        self.expire_members();
        *self.members.get_mut(&member)? = Instant::now();
        self.balance();
        let mut assigned = Vec::new();
        for (slot, number) in self.slots.iter_mut().zip(0..) {
            slot.owner.take_if(|owner| {
                !self.members.contains_key(owner) || (*owner == member && !held.contains(&number))
            });
            if slot.target == Some(member) && *slot.owner.get_or_insert(member) == member {
                assigned.push(number);
            }
        }
        Some(assigned)
    }

    /// Moves as few slots as it takes to give every member about as many.
    fn balance(&mut self) {
        self.slots
            .iter_mut()
            .for_each(|slot| _ = slot.target.take_if(|target| !self.members.contains_key(target)));
        for place in 0..self.slots.len() {
            let load = |member: u32| self.slots.iter().filter(|slot| slot.target == Some(member)).count();
            let Some(idlest) = self.members.keys().copied().min_by_key(|&member| load(member)) else {
                return;
            };
            if self.slots[place].target.is_none_or(|target| load(target) > load(idlest) + 1) {
                self.slots[place].target = Some(idlest);
            }
        }
    }
}

/// What librdkafka does for one member, until `events` is closed. `current` takes the member's id.
pub async fn take_part(
    link: Link,
    events: mpsc::UnboundedSender<GroupEvent<SimLease>>,
    current: Arc<Mutex<Option<u32>>>,
) {
    while !events.is_closed() {
        let join = link
            .call_until_answered(Service::Kafka, KafkaModel::reachability, |world| world.kafka.group.join());
        let (member, mut leases, mut heard) = (join.await, BTreeMap::<i32, SimLease>::new(), Instant::now());
        *current.lock().unwrap() = Some(member);
        loop {
            let held = Vec::from_iter(leases.keys().copied());
            let heartbeat = |world: &mut WorldState| world.kafka.group.heartbeat(member, &held);
            let assigned = match link
                .call(Service::Kafka, Duration::from_secs(1), KafkaModel::reachability, heartbeat)
                .await
            {
                Ok(assigned) => {
                    heard = Instant::now();
                    assigned
                }
                Err(_) if heard.elapsed() < SESSION_TIMEOUT => continue,
                Err(_) => None,
            };
            let (are_lost, assigned) = (assigned.is_none(), assigned.unwrap_or_default());
            let revoked = Vec::from_iter(leases.extract_if(.., |slot, _| !assigned.contains(slot)));
            if !revoked.is_empty() {
                revoked.iter().for_each(|(_, lease)| lease.is_over.store(true, Ordering::Relaxed));
                let (slots, (released, release)) =
                    (revoked.iter().map(|&(slot, _)| slot).collect(), oneshot::channel());
                drop(events.send(GroupEvent::Revoked { slots, are_lost, released }));
                drop(release.await);
            }
            if are_lost || events.is_closed() {
                break;
            }
            for slot in assigned.into_iter().filter(|slot| !held.contains(slot)) {
                let lease =
                    leases.entry(slot).or_insert(SimLease { member, is_over: Arc::default() }).clone();
                drop(events.send(GroupEvent::Assigned { slot, lease }));
            }
            sleep(HEARTBEAT_INTERVAL).await;
        }
    }
}
