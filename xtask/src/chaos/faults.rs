//! The faults. MongoDB, the broker, the network and the daemons can each have one at a time, so they overlap.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bson::doc;
use bson::oid::ObjectId;
use rand::Rng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;

use super::daemon::Daemon;
use super::network::{Network, NetworkFault};
use super::{DATABASE, Plan, let_time_pass};
use crate::daemon::Run;
use crate::servers::proxy::Protocol;
use crate::servers::{Broker, Cluster, ReplicaSet};
use crate::{Wait, wait_until};

#[derive(Debug, Clone, Copy)]
enum Fault {
    KillMember,
    FreezeMember,
    StepDown,
    Rollback,
    RestartBroker,
    KillOptail,
    FreezeOptail,
    MoveOptail,
    Network(Protocol, NetworkFault),
    KillRouter,
    KillConfigServer,
}

impl Fault {
    const OF_ANY_DEPLOYMENT: [Self; 14] = [
        Self::KillMember,
        Self::FreezeMember,
        Self::StepDown,
        Self::Rollback,
        Self::RestartBroker,
        Self::KillOptail,
        Self::FreezeOptail,
        Self::MoveOptail,
        Self::Network(Protocol::MongoDb, NetworkFault::Cut),
        Self::Network(Protocol::MongoDb, NetworkFault::BlackHole),
        Self::Network(Protocol::MongoDb, NetworkFault::Delay),
        Self::Network(Protocol::Kafka, NetworkFault::Cut),
        Self::Network(Protocol::Kafka, NetworkFault::BlackHole),
        Self::Network(Protocol::Kafka, NetworkFault::Delay),
    ];
    const OF_A_CLUSTER: [Self; 2] = [Self::KillRouter, Self::KillConfigServer];

    fn can_outlast_start_of(self, later: Self) -> bool {
        let target = |fault| match fault {
            Self::KillMember | Self::FreezeMember | Self::StepDown | Self::Rollback => Some("MongoDB"),
            // Neither a shard nor `mongos` can start while the config server is down.
            Self::KillRouter | Self::KillConfigServer => Some("MongoDB"),
            Self::RestartBroker => Some("broker"),
            Self::KillOptail | Self::FreezeOptail => Some("daemons"),
            Self::Network(..) => Some("network"),
            // Without a checkpoint on its disk, a daemon takes an outage for a wrong address.
            Self::MoveOptail => None,
        };
        // A fault of the network waits for a message to hit, which another fault may keep from being sent.
        !matches!(later, Self::Network(..))
            && target(self).zip(target(later)).is_some_and(|(one, another)| one != another)
    }
}

type Cure = Box<dyn FnOnce(&mut World) -> Result<()>>;

pub struct World {
    /// The replica set, or the shards. The first has the collection `receipts`.
    pub replica_sets: Vec<ReplicaSet>,
    /// Without its shards.
    pub cluster: Option<Cluster>,
    pub broker: Broker,
    pub network: Network,
    pub daemons: [Daemon; 2],
    pub rng: StdRng,
    /// Inserts that were made to be rolled back.
    pub doomed: Vec<ObjectId>,
}

impl World {
    /// Each kind of fault comes once, in random order, before any repeats, so that a short run has every kind. Returns
    /// how many there were of each.
    pub fn inject_faults(&mut self, plan: &Plan) -> Result<BTreeMap<String, usize>> {
        let (count, mut tally) = (plan.faults, BTreeMap::new());
        let mut active: Vec<(Fault, Cure)> = Vec::new();
        let mut deck = Fault::OF_ANY_DEPLOYMENT.to_vec();
        deck.extend(self.cluster.iter().flat_map(|_| Fault::OF_A_CLUSTER));
        if plan.change_source {
            deck.extend([Fault::KillOptail; 6]);
        }
        for number in 0..count {
            if number % deck.len() == 0 {
                deck.shuffle(&mut self.rng);
            }
            let fault = deck[number % deck.len()];
            for (earlier, cure) in std::mem::take(&mut active) {
                if earlier.can_outlast_start_of(fault) && self.rng.random_bool(0.6) {
                    active.push((earlier, cure));
                } else {
                    cure(self)?;
                    let_time_pass(&mut self.rng);
                }
            }
            eprintln!("fault {} of {count}: {fault:?}", number + 1);
            active.push((fault, self.inject(fault).with_context(|| format!("in {fault:?}"))?));
            *tally.entry(format!("{fault:?}")).or_default() += 1;
            let_time_pass(&mut self.rng);
        }
        active.into_iter().try_for_each(|(_, cure)| cure(self))?;
        Ok(tally)
    }

    fn inject(&mut self, fault: Fault) -> Result<Cure> {
        let replica_set = self.rng.random_range(..self.replica_sets.len());
        let member = self.rng.random_range(..self.replica_sets[replica_set].members.len());
        Ok(match fault {
            Fault::KillMember => self.kill_member(replica_set, member),
            Fault::FreezeMember => {
                self.replica_sets[replica_set].members[member].freeze()?;
                Box::new(move |world| world.replica_sets[replica_set].members[member].thaw())
            }
            Fault::StepDown => {
                let step_down = doc! { "replSetStepDown": 2, "force": true };
                wait_until("a step-down", || {
                    Ok(self.replica_sets[replica_set].members[self.replica_sets[replica_set].primary()?]
                        .admin(step_down.clone())
                        .is_ok())
                })?;
                Box::new(move |world| world.replica_sets[replica_set].primary().map(drop))
            }
            Fault::Rollback => self.write_to_the_primary_alone()?,
            Fault::RestartBroker => {
                self.broker.kill();
                Box::new(|world| world.broker.revive())
            }
            Fault::KillOptail => {
                self.daemons.iter_mut().try_for_each(Daemon::kill)?;
                Box::new(|world| world.daemons.iter_mut().try_for_each(Daemon::revive))
            }
            Fault::FreezeOptail => {
                self.runs().try_for_each(Run::freeze)?;
                Box::new(|world| world.runs().try_for_each(Run::thaw))
            }
            Fault::MoveOptail => {
                self.replica_sets.iter().try_for_each(|replica_set| replica_set.primary().map(drop))?;
                self.daemons.iter_mut().try_for_each(Daemon::move_to_another_host)?;
                Box::new(|_| Ok(()))
            }
            Fault::Network(protocol, trouble) => {
                self.network.disturb(protocol, trouble, &mut self.rng)?;
                Box::new(move |world| {
                    world.network.heal(protocol, trouble);
                    Ok(())
                })
            }
            Fault::KillRouter => {
                self.cluster()?.router.kill();
                Box::new(|world| world.cluster()?.router.revive())
            }
            Fault::KillConfigServer => {
                self.cluster()?.config.members[0].kill();
                Box::new(|world| {
                    let config = &mut world.cluster()?.config;
                    config.members[0].revive()?;
                    config.primary().map(drop)
                })
            }
        })
    }

    fn cluster(&mut self) -> Result<&mut Cluster> {
        self.cluster.as_mut().context("there is no cluster")
    }

    fn runs(&mut self) -> impl Iterator<Item = &mut Run> {
        self.daemons.iter_mut().flat_map(|daemon| &mut daemon.run)
    }

    fn kill_member(&mut self, replica_set: usize, index: usize) -> Cure {
        self.replica_sets[replica_set].members[index].kill();
        Box::new(move |world| {
            world.replica_sets[replica_set].members[index].revive()?;
            world.replica_sets[replica_set].wait_until_all_joined()
        })
    }

    /// Leaves writes on the primary alone, and has another elected without them.
    fn write_to_the_primary_alone(&mut self) -> Result<Cure> {
        let id = ObjectId::new();
        let primary = self.replica_sets[0].primary()?;
        let set_others_replicating = |replica_set: &ReplicaSet, replicating| {
            let mut others = (0..replica_set.members.len()).filter(|&index| index != primary);
            others.try_for_each(|index| replica_set.members[index].set_replicating(replicating))
        };
        set_others_replicating(&self.replica_sets[0], false)?;
        let insert = doc! { "insert": "receipts", "documents": [{ "_id": id }], "writeConcern": { "w": 1, "j": true } };
        // It fails if the primary has just lost its role, and then there is nothing to roll back.
        if self.replica_sets[0].members[primary]
            .client()
            .database(DATABASE)
            .run_command(insert)
            .wait()
            .is_ok()
        {
            self.doomed.push(id);
        }
        let_time_pass(&mut self.rng);
        let cure = self.kill_member(0, primary);
        set_others_replicating(&self.replica_sets[0], true)?;
        self.replica_sets[0].primary()?;
        Ok(cure)
    }

    pub fn rolled_back(&self) -> Result<usize> {
        let receipts = self.replica_sets[0].collection(DATABASE, "receipts");
        let survivors = receipts.count_documents(doc! { "_id": { "$in": &self.doomed } }).wait()?;
        Ok(self.doomed.len() - usize::try_from(survivors)?)
    }

    /// What a daemon that saved its checkpoint before Kafka had the records would leave behind when killed.
    pub fn save_checkpoints_early(&mut self) -> Result<()> {
        self.daemons.iter_mut().try_for_each(Daemon::kill)?;
        self.replica_sets[0].collection(DATABASE, "receipts").insert_one(doc! {}).wait()?;
        for daemon in &mut self.daemons {
            daemon.optail.checkpoint(&["set", "now"])?.exits_with(0)?;
            daemon.revive()?;
        }
        self.runs().try_for_each(Run::wait_until_streaming)
    }
}
