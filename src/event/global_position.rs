use super::shard_id::{MONGOS, NO_SHARD, ShardId};
use super::{EventId, Position, Timestamp};

/// A position in the merged stream, which is ordered by time, then by shard, then by index in the commit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GlobalPosition {
    pub shard: ShardId,
    pub position: Position,
}

impl GlobalPosition {
    pub fn before(ts: Timestamp) -> Self {
        Self { shard: NO_SHARD, position: Position::Time { ts } }
    }

    /// The equivalent position in this shard's oplog.
    pub fn in_shard(self, shard: ShardId) -> Position {
        let ts = self.position.ts();
        match self.position {
            position if shard == self.shard || !position.names_entry() => position,
            // `mongos` orders the events of one time in its own way, so no shard is known to have had all of its own.
            Position::Within { .. } if self.shard == MONGOS => Position::Time { ts },
            _ if shard < self.shard => Position::Time { ts: ts.next() },
            _ => Position::Time { ts },
        }
    }

    /// The position in the form that `--from` and `checkpoint set` take.
    pub fn argument(self) -> String {
        let after = |ts, index| EventId::of_change(ts, self.shard, index).to_string();
        match self.position {
            Position::Time { ts } | Position::Within { ts, index: 0 } => {
                format!("{}:{}", ts.seconds, ts.increment)
            }
            Position::Within { ts, index } => after(ts, index - 1),
            Position::After { ts } => after(ts, u32::MAX),
        }
    }
}

impl EventId {
    /// The position before this event. It is meaningful only for a change, because a snapshot event is not in the
    /// oplog.
    pub fn before(self) -> GlobalPosition {
        GlobalPosition { shard: self.shard, position: Position::Within { ts: self.ts, index: self.index } }
    }

    pub fn after(self) -> GlobalPosition {
        let (ts, next) = (self.ts, self.index.checked_add(1));
        GlobalPosition {
            shard: self.shard,
            position: next.map_or(Position::After { ts }, |index| Position::Within { ts, index }),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn ids() -> impl Strategy<Value = EventId> {
        (1..4u32, 1..4u32, 0..3u32)
            .prop_map(|(i, shard, index)| EventId::of_change(Timestamp::new(1, i), ShardId(shard), index))
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn what_is_left_after_an_id_is_what_sorts_after_it(last in ids(), other in ids()) {
            let pending = last.after().in_shard(other.shard).first_pending(other.ts);
            prop_assert_eq!(pending.is_some_and(|first| first <= other.index), other > last);
        }
    }

    #[test]
    fn a_shard_keeps_its_id() {
        assert_eq!(["config", "s0"].map(ShardId::of), [0x200b_15e8, 0xebb9_9577].map(ShardId));
    }
}
