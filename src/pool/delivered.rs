//! The time that the heartbeats of a stream that is split by shard may tell of.
//!
//! A `read_committed` consumer reads no further in a partition than the first record of any open transaction. So an event
//! that one task has committed can be hidden by another task's transaction. A time is therefore told only once each task has
//! committed again since that time was delivered, which ends whatever it had open then.

use std::collections::BTreeMap;

use crate::event::Timestamp;
use crate::state::CheckpointTable;

#[derive(Default)]
pub struct VisibleTime {
    /// A time that has been delivered, and where each shard's task stood when that was found.
    candidate: Option<(Timestamp, BTreeMap<String, Timestamp>)>,
}

impl VisibleTime {
    /// `None` unless a further time has become visible since the last call.
    pub fn advance(&mut self, table: &CheckpointTable) -> Option<Timestamp> {
        // The root task's own transaction ends before its next heartbeat can be read.
        let of_shards = table.live_tasks().filter(|(task, _)| !task.is_root());
        let positions = of_shards.map(|(task, checkpoint)| (task.shard.clone(), checkpoint.reached()));
        self.advance_to(table.delivered_through(), positions.collect())
    }

    fn advance_to(
        &mut self,
        delivered: Option<Timestamp>,
        positions: BTreeMap<String, Timestamp>,
    ) -> Option<Timestamp> {
        let visible = self.candidate.take_if(|(_, then)| {
            then.iter().all(|(shard, then)| positions.get(shard).is_none_or(|now| now > then))
        });
        self.candidate = self.candidate.take().or(delivered.map(|time| (time, positions)));
        visible.map(|(time, _)| time)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_waits_until_every_task_has_committed_again() {
        let (mut visible, at) = (VisibleTime::default(), |seconds| Timestamp::new(seconds, 0));
        let told = [(1, 2), (5, 2), (6, 2), (6, 7), (8, 7), (8, 9)].map(|(a, b)| {
            let positions = BTreeMap::from([("a".to_owned(), at(a)), ("b".to_owned(), at(b))]);
            visible.advance_to(Some(at(a.min(b))), positions).map(|time| time.seconds)
        });
        assert_eq!(told, [None, None, None, Some(1), None, Some(6)]);
    }
}
