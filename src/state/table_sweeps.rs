//! Sweeps in a stream that is split by shard. The root task runs them all, and the other tasks hand it what they owe.
//!
//! A key does not say which shard may insert its document next, so a delete must not race with any task. The root task
//! therefore asks for a hold on the collection, in its checkpoint. Each task answers in its own checkpoint, with its
//! position, and publishes nothing more to that collection's topic until the hold has ended. The root task looks keys
//! up as of a time beyond all those positions, and ends the hold with or after its last delete. So a change that the lookup
//! did not show follows the delete. A crash cannot break this, because a hold and its answers are in the checkpoints.

use super::checkpoint::Checkpoint;
use super::snapshot::Snapshots;
use super::sweep::{Sweep, Sweeps};
use super::table::CheckpointTable;
use super::task::{Hold, Task};
use crate::event::Timestamp;

impl CheckpointTable {
    /// Brings a task's checkpoint up to date with what the others have committed. Returns whether it has changed.
    pub fn share_sweeps(&self, checkpoint: &mut Checkpoint) -> bool {
        let touched = checkpoint.touched();
        let Checkpoint { task: Some(task), sweeps, .. } = checkpoint else { return false };
        let before = (task.hold.clone(), task.taken_sweeps.clone(), sweeps.numbers().count());
        if task.is_root() {
            let owed = Vec::from_iter(self.shard_tasks().flat_map(|(other, checkpoint)| {
                checkpoint.sweeps.numbers().map(|number| ((other.shard.clone(), number), &checkpoint.sweeps))
            }));
            task.taken_sweeps.retain(|taken| owed.iter().any(|(id, _)| id == taken));
            let mut repair_bytes = None;
            for (id, of_task) in owed {
                if !task.taken_sweeps.contains(&id) && sweeps.take_on(of_task, id.1, &mut repair_bytes) {
                    task.taken_sweeps.insert(id);
                }
            }
        } else if let Some(root) = self.root_task() {
            forget_taken(sweeps, task, root);
            if !self.is_current(task.hold.as_ref()) {
                task.hold = root.hold.clone().map(|hold| Hold { at: touched, ..hold });
            }
        }
        before != (task.hold.clone(), task.taken_sweeps.clone(), sweeps.numbers().count())
    }

    /// Whether [`share_sweeps`](Self::share_sweeps) would change the checkpoint.
    pub fn has_sweeps_to_share(&self, checkpoint: &Checkpoint) -> bool {
        let is_idle = |it: &Checkpoint| {
            !it.sweeps.is_busy()
                && it.task.iter().all(|task| task.hold.is_none() && task.taken_sweeps.is_empty())
        };
        !(is_idle(checkpoint) && self.tasks().all(|(_, it)| is_idle(it)))
            && self.share_sweeps(&mut checkpoint.clone())
    }

    /// Whether this is the hold that the root task asks for, or both are absent.
    pub fn is_current(&self, hold: Option<&Hold>) -> bool {
        let number = |hold: &Hold| hold.number;
        self.root_task().and_then(|root| root.hold.as_ref()).map(number) == hold.map(number)
    }

    /// The latest position at which a task has answered this hold. `None` until all have.
    pub fn held_through(&self, hold: &Hold) -> Option<Timestamp> {
        // Until the table shows the hold itself, it may lack a task that the root task has spawned before.
        let start = self.is_current(Some(hold)).then_some(hold.at)?;
        self.shard_tasks().filter(|(_, it)| !it.is_finished()).try_fold(start, |latest, (task, _)| {
            task.hold.as_ref().filter(|it| it.number == hold.number).map(|answer| answer.at.max(latest))
        })
    }

    /// Whether the other tasks have published all that the sweep is to follow.
    pub fn allows_sweep(&self, sweep: &Sweep, waits_for: impl Fn(&Snapshots) -> bool) -> bool {
        let mut live = self.shard_tasks().map(|(_, it)| it).filter(|it| !it.is_finished());
        live.all(|it| it.reached() >= sweep.since && !waits_for(&it.snapshots))
    }

    /// What each task owes, less what the root task has taken on. A finished task never gets to forget those itself.
    pub(super) fn sweeps_not_taken_on(&self) -> impl Iterator<Item = Sweeps> {
        self.shard_tasks().map(|(task, checkpoint)| {
            let mut sweeps = checkpoint.sweeps.clone();
            self.root_task().into_iter().for_each(|root| forget_taken(&mut sweeps, task, root));
            sweeps
        })
    }

    /// A finished task is included, since it may have left sweeps that the root task has yet to take on.
    fn shard_tasks(&self) -> impl Iterator<Item = (&Task, &Checkpoint)> {
        self.tasks().filter(|(task, _)| !task.is_root())
    }
}

fn forget_taken(sweeps: &mut Sweeps, task: &Task, root: &Task) {
    sweeps.finish(|number| root.taken_sweeps.contains(&(task.shard.clone(), number)));
}
