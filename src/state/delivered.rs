//! The time up to which a committed checkpoint shows that consumers have all of the stream, for heartbeats.

use super::checkpoint::Checkpoint;
use super::table::CheckpointTable;
use crate::event::Timestamp;

impl Checkpoint {
    /// `None` while a snapshot or a sweep is owed, since what that publishes may stand for a change of any earlier time.
    pub fn delivered_through(&self) -> Option<Timestamp> {
        let Self { snapshots, sweeps, .. } = self;
        let before_repairs = sweeps.repairs().iter().map(|repair| repair.since.previous());
        let time = before_repairs.fold(self.reached(), Timestamp::min);
        (!snapshots.is_busy() && !sweeps.is_busy_as_of(time) && time > Timestamp::ZERO).then_some(time)
    }
}

impl CheckpointTable {
    /// Of a stream that is split by shard. A snapshot that is on its way to a task is in no task's checkpoint.
    pub fn delivered_through(&self) -> Option<Timestamp> {
        let is_requested =
            self.live_tasks().any(|(task, _)| self.requests_from(task.request_offset).next().is_some());
        let is_on_its_way = is_requested || self.handoffs().any(|it| !self.is_acknowledged(it));
        // `None` sorts first, so one task that has no time leaves the stream without one.
        self.live_tasks()
            .map(|(_, checkpoint)| checkpoint.delivered_through())
            .min()?
            .filter(|_| !is_on_its_way)
    }
}
