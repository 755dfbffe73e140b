//! How far a stream has published, in each of its shards.

use serde::{Deserialize, Serialize};

use crate::event::{EventId, Position, ShardId, Timestamp};
use crate::state::position::ShardPosition;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublishedPositions {
    /// The time of the latest event that may have been published.
    pub time: Timestamp,
    /// Empty for a pool's task, which does not know the positions of the other shards.
    positions: Vec<(ShardId, Position)>,
}

impl PublishedPositions {
    /// `None` if there are no `shards`. With `is_split`, they are only those of one task of a pool.
    pub fn new(shards: &[ShardPosition], is_split: bool) -> Option<Self> {
        let positions = shards.iter().map(|shard| (shard.shard_id, shard.position));
        Some(Self {
            time: shards.iter().map(|shard| shard.position.touched()).max()?,
            positions: positions.filter(|_| !is_split).collect(),
        })
    }

    pub fn earliest(&self) -> Option<Timestamp> {
        self.positions.iter().map(|(_, position)| position.ts()).min()
    }

    /// It is also true at equal times with different positions, because all operations of a transaction share one time.
    pub fn may_be_behind(&self, other: &Self) -> bool {
        self.time <= other.time && self != other
    }

    /// Advances each shard to its position in `other`, if that is later.
    pub fn extend_to(&mut self, other: &Self) {
        self.time = self.time.max(other.time);
        for (shard, position) in &mut self.positions {
            *position = other.position_in(*shard).map_or(*position, |other| other.or_later(*position));
        }
    }

    pub fn has_passed(&self, id: EventId) -> bool {
        match self.position_in(id.shard) {
            Some(position) => position.first_pending(id.ts).is_none_or(|first| id.index < first),
            // That shard had been read to its end and removed, or had yet to be added.
            None => self.earliest().is_some_and(|earliest| id.ts < earliest),
        }
    }

    fn position_in(&self, shard: ShardId) -> Option<Position> {
        self.positions.iter().find(|(shard_id, _)| *shard_id == shard).map(|&(_, position)| position)
    }
}
