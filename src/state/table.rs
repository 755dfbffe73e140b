//! The latest checkpoints in a stream's checkpoint topic: the root task's, and while the stream is split, one for each
//! shard.
//!
//! Invariant: exactly one task publishes each shard. The root task reads the config server's oplog, so it is the first
//! to learn of a new shard, and adds that shard to its own checkpoint. One Kafka transaction then removes the shard
//! from the root task's checkpoint and writes the first checkpoint of the shard's task. A crash leaves both writes or
//! neither.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::snapshot::{CollectionSelector, SnapshotPurpose, Snapshots};
use super::sweep::{Repair, Sweeps};
use super::task::{SnapshotHandoff, Task};
use super::transaction::TransactionCounts;
use super::{CONFIG_SHARD, Checkpoint, ShardPosition};
use crate::event::{Pattern, Position, Timestamp};

/// Asks every task of an epoch to snapshot its shard's part of these collections.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PoolSnapshotRequest {
    #[serde(rename = "division")]
    pub epoch: String,
    pub patterns: Vec<Pattern>,
    #[serde(default, skip_serializing_if = "SnapshotPurpose::is_default")]
    pub purpose: SnapshotPurpose,
    /// The collections' topics have changed in a way that a running producer learns of only after minutes.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_new_session: bool,
    /// In place of patterns. Only the root task takes it on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repair: Option<Repair>,
}

#[derive(Debug, Clone, Default)]
pub struct CheckpointTable {
    pub root: Option<Checkpoint>,
    /// By the name of the shard. Checkpoints from earlier epochs are included.
    pub shards: BTreeMap<String, Checkpoint>,
    /// By their offset in the topic.
    pub requests: BTreeMap<i64, PoolSnapshotRequest>,
}

impl CheckpointTable {
    /// The root task, if the stream is split.
    pub fn root_task(&self) -> Option<&Task> {
        self.root.as_ref()?.task.as_ref()
    }

    /// The tasks of the current epoch, including finished ones. The root task comes first.
    pub fn tasks(&self) -> impl Iterator<Item = (&Task, &Checkpoint)> {
        let all = self.root.iter().chain(self.shards.values());
        all.filter_map(|checkpoint| Some((checkpoint.task.as_ref()?, checkpoint)))
            .filter(|(task, _)| self.root_task().is_some_and(|root| root.epoch == task.epoch))
    }

    pub fn live_tasks(&self) -> impl Iterator<Item = (&Task, &Checkpoint)> {
        self.tasks().filter(|(_, checkpoint)| !checkpoint.is_finished())
    }

    pub fn live_task(&self, shard: &str) -> Option<&Checkpoint> {
        self.live_tasks().find(|(task, _)| task.shard == shard).map(|(_, checkpoint)| checkpoint)
    }

    /// A shard for which the root task has spawned a task, but whose checkpoint is missing from the topic.
    pub fn missing_task(&self) -> Option<&str> {
        let root = self.root_task()?;
        let is_here = |shard: &&String| {
            self.shards
                .get(*shard)
                .and_then(|it| it.task.as_ref())
                .is_some_and(|task| task.epoch == root.epoch)
        };
        root.spawned.iter().find(|shard| !is_here(shard)).map(String::as_str)
    }

    /// How many partitions the pool's topic needs.
    pub fn slots(&self) -> i32 {
        self.live_tasks().map(|(task, _)| task.slot + 1).max().unwrap_or(1)
    }

    /// A shard that has yet to reach the migration barrier at `time`. Only `donor` is considered, or every shard if the
    /// donor is unknown.
    pub fn awaited(&self, donor: Option<&str>, time: Timestamp) -> Option<&str> {
        self.first_pending_task(donor, |task, checkpoint| {
            checkpoint.reached() >= time || task.barrier >= Some(time)
        })
    }

    pub fn is_acknowledged(&self, handoff: &SnapshotHandoff) -> bool {
        self.first_pending_task(handoff.recipient.as_deref(), |_, recipient| {
            recipient.reached() >= handoff.at
        })
        .is_none()
    }

    /// The shard of a task that fails `test`. Only the task of `shard` is tested, or every task if `shard` is `None`.
    /// If the shard has no task, the root task is tested instead: once the root task passes, the shard either has a
    /// task or has nothing more to publish.
    fn first_pending_task(
        &self,
        shard: Option<&str>,
        test: impl Fn(&Task, &Checkpoint) -> bool,
    ) -> Option<&str> {
        let has_task = shard.is_some_and(|shard| self.live_task(shard).is_some());
        let mut asked = self.live_tasks().filter(|(task, _)| match shard {
            Some(shard) if has_task => task.shard == shard,
            Some(_) => task.is_root(),
            None => true,
        });
        let is_spawning =
            |task: &Task, checkpoint: &Checkpoint| task.is_root() && checkpoint.replica_sets.len() > 1;
        let failing =
            asked.find(|&(task, checkpoint)| !test(task, checkpoint) || is_spawning(task, checkpoint));
        failing.map(|(task, _)| task.shard.as_str()).or(self.root_task().is_none().then_some(CONFIG_SHARD))
    }

    pub fn handoffs(&self) -> impl Iterator<Item = &SnapshotHandoff> {
        self.tasks().flat_map(|(task, _)| &task.handoffs)
    }

    pub fn requests_from(&self, offset: i64) -> impl Iterator<Item = (i64, &PoolSnapshotRequest)> {
        let requests = self.requests.range(offset..).map(|(&offset, request)| (offset, request));
        requests.filter(|(_, request)| self.root_task().is_some_and(|root| root.epoch == request.epoch))
    }

    /// Makes a job of each request that is new to the task, and forgets its handoffs that have been acknowledged.
    pub fn update_task(&self, task: &mut Task, snapshots: &mut Snapshots, sweeps: &mut Sweeps) {
        task.handoffs.retain(|handoff| !self.is_acknowledged(handoff));
        for (offset, request) in self.requests_from(task.request_offset) {
            match &request.repair {
                None => drop(snapshots.add_for(
                    request.purpose.clone(),
                    CollectionSelector::Matching(request.patterns.clone()),
                )),
                // Its sender has waited until there was room.
                Some(repair) if task.is_root() => sweeps.add_repair(repair.clone()),
                Some(_) => {}
            }
            task.needs_new_session |= request.needs_new_session;
            task.request_offset = offset + 1;
        }
    }

    /// Whether every task has made a job of the request at this offset, or the request's epoch is over.
    pub fn has_served(&self, request: i64) -> bool {
        self.requests_from(self.least_request_offset()).all(|(pending, _)| pending != request)
    }

    fn least_request_offset(&self) -> i64 {
        self.live_tasks().map(|(task, _)| task.request_offset).min().unwrap_or_default()
    }

    /// Removes the shards from the root task's checkpoint. Returns the first checkpoint of a new task for each shard
    /// that has no task yet.
    pub fn spawn_tasks(&self, root: &mut Checkpoint) -> Vec<Checkpoint> {
        let Some(mut root_task) = root.task.clone() else { return Vec::new() };
        let (config, shards): (Vec<_>, Vec<_>) =
            root.positions().into_iter().partition(ShardPosition::identifies_deployment);
        let named = shards.into_iter().filter_map(|own| Some((own.shard_name()?.to_owned(), own)));
        // The root task has little work, so the first shard's task shares its slot.
        let is_free = |slot: &i32| self.live_tasks().all(|(task, _)| task.is_root() || task.slot != *slot);

        let mut spawned = Vec::new();
        for ((shard, own), slot) in
            named.filter(|(shard, _)| self.live_task(shard).is_none()).zip((0..).filter(is_free))
        {
            let finished = self.tasks().find(|(former, _)| former.shard == shard);
            let handoffs = finished.map(|(former, _)| former.handoffs.clone()).unwrap_or_default();
            let position = Position::Time { ts: own.position.reached().next() };
            let positions =
                config.iter().map(|config| ShardPosition { position, ..config.clone() }).chain([own]);
            root_task.spawned.insert(shard.clone());
            let task = Task {
                shard,
                slot,
                handoffs,
                request_offset: root_task.request_offset,
                ..Task::root(root_task.epoch.clone())
            };
            spawned.push(Checkpoint {
                task: Some(task),
                // The root task remembers sweeps by their numbers, so a shard that is added again goes on counting.
                sweeps: finished.map(|(_, former)| former.sweeps.clone()).unwrap_or_default(),
                ..root.at(&Vec::from_iter(positions)).with_snapshots(root.snapshots.without_running())
            });
        }
        *root = Checkpoint { task: Some(root_task), ..root.at(&config) };
        spawned
    }

    /// The checkpoint from which one daemon continues the stream with all shards.
    pub fn merged(&self) -> Option<Checkpoint> {
        let root = self.root.as_ref()?;
        if root.task.is_none() {
            return Some(root.clone());
        }
        let mut positions = root.positions();
        for (task, checkpoint) in self.live_tasks().filter(|(task, _)| !task.is_root()) {
            positions.retain(|stored| !stored.is_in(&task.shard));
            positions.extend(checkpoint.positions().into_iter().filter(|own| own.is_in(&task.shard)));
        }

        let parts = || self.live_tasks().map(|(_, checkpoint)| checkpoint);
        let mut snapshots = Snapshots::merged(parts().map(|part| &part.snapshots));
        let requested = self
            .requests_from(self.least_request_offset())
            .filter(|(_, request)| request.repair.is_none())
            .map(|(_, it)| (it.purpose.clone(), CollectionSelector::Matching(it.patterns.clone())));
        let handed_off = self.handoffs().filter(|it| !self.is_acknowledged(it));
        // A task that has yet to run with the root task's filters and renames has yet to take their snapshot.
        let outdated = parts().map(|part| part.shapes.differences(&root.shapes)).filter(|it| !it.is_empty());
        requested
            .chain(handed_off.map(|it| (it.purpose.clone(), it.selector.clone())))
            .chain(outdated.map(|it| (SnapshotPurpose::Reshape, CollectionSelector::Matching(it))))
            .for_each(|(purpose, selector)| snapshots.add_once_for(purpose, selector, None));
        let (mut sweeps, mut requested_repairs) = (root.sweeps.clone(), Sweeps::default());
        let unserved = self.requests_from(root.task.as_ref().map_or(0, |task| task.request_offset));
        unserved.filter_map(|(_, it)| it.repair.clone()).for_each(|it| requested_repairs.add_repair(it));
        for owed in self.sweeps_not_taken_on().chain([requested_repairs]) {
            for name in sweeps.merge(&owed) {
                snapshots.add_once(CollectionSelector::Named(name), None);
            }
        }
        // After a change of settings, some tasks may have yet to run with the new scope.
        let mut root = root.clone();
        for scope in parts().filter_map(Checkpoint::scope) {
            root.enter_scope(scope.clone(), None);
        }
        Some(Checkpoint {
            task: None,
            sweeps,
            transactions: TransactionCounts::merged(parts().map(|part| &part.transactions)),
            merge_positions: positions
                .iter()
                .map(|stored| (stored.set.name.clone(), stored.position))
                .collect(),
            prepared_since: parts().filter_map(|part| part.prepared_since).min(),
            ..root.at(&positions).with_snapshots(snapshots)
        })
    }
}
