use std::fmt;

use serde::{Deserialize, Serialize};

use super::Timestamp;

/// A place between two changes of one replica set. All before it is done, and nothing after it.
///
/// `Within` and `After` name an entry, which must be found there on resuming: that is the proof that no
/// history is missing. A `Time` names none, so it needs an oplog that reaches back at least that far.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Position {
    /// Before everything at `ts` or later.
    Time { ts: Timestamp },
    /// Before operation `index` of the entry, or of the transaction, that commits at `ts`.
    Within { ts: Timestamp, index: u32 },
    /// After the whole entry at `ts`.
    After { ts: Timestamp },
}

impl Position {
    pub fn ts(self) -> Timestamp {
        let (Self::Time { ts } | Self::Within { ts, .. } | Self::After { ts }) = self;
        ts
    }

    pub fn names_entry(self) -> bool {
        !matches!(self, Self::Time { .. })
    }

    /// The first operation still to do in a commit at `commit`, or `None` if all of it is done.
    #[inline]
    pub fn first_pending(self, commit: Timestamp) -> Option<u32> {
        match self {
            _ if commit > self.ts() => Some(0),
            Self::Time { ts } if commit == ts => Some(0),
            Self::Within { ts, index } if commit == ts => Some(index),
            _ => None,
        }
    }

    pub fn has_passed(self, commit: Timestamp) -> bool {
        self.first_pending(commit).is_none()
    }

    /// This position as `--from` and `checkpoint set` take it.
    pub fn argument(self) -> String {
        let after = |ts, index| EventId { ts, shard: 0, index }.to_string();
        match self {
            Self::Time { ts } | Self::Within { ts, index: 0 } => format!("{}:{}", ts.seconds, ts.increment),
            Self::Within { ts, index } => after(ts, index - 1),
            Self::After { ts } => after(ts, u32::MAX),
        }
    }

    /// Moves past the entry at `ts`, and never backwards.
    pub fn pass(&mut self, ts: Timestamp) {
        if !self.has_passed(ts) {
            *self = Self::After { ts };
        }
    }
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Time { ts } | Self::Within { ts, index: 0 } => write!(f, "at {ts}"),
            Self::Within { ts, index } => write!(f, "at operation {index} of {ts}"),
            Self::After { ts } => write!(f, "after {ts}"),
        }
    }
}

/// An event's `_id`. Its text is `TIME-SHARD-INDEX` in fixed-width hex, which sorts as the stream does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EventId {
    pub ts: Timestamp,
    /// Zero on a replica set.
    pub shard: u32,
    /// The place in its commit, counting operations that are not watched too.
    pub index: u32,
}

impl EventId {
    pub const TEXT_LENGTH: usize = 34;

    #[inline]
    pub fn text(self) -> [u8; Self::TEXT_LENGTH] {
        const DIGITS: &[u8; 16] = b"0123456789abcdef";
        let mut text = [b'-'; Self::TEXT_LENGTH];
        for (start, word) in
            [(0, self.ts.seconds), (8, self.ts.increment), (17, self.shard), (26, self.index)]
        {
            for digit in 0..8 {
                text[start + digit] = DIGITS[(word >> (28 - 4 * digit)) as usize & 0xf];
            }
        }
        text
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        let id = Self {
            ts: Timestamp::from_bits(u64::from_str_radix(parts.next()?, 16).ok()?),
            shard: u32::from_str_radix(parts.next()?, 16).ok()?,
            index: u32::from_str_radix(parts.next()?, 16).ok()?,
        };
        id.text().eq_ignore_ascii_case(text.as_bytes()).then_some(id)
    }

    pub fn before(self) -> Position {
        Position::Within { ts: self.ts, index: self.index }
    }

    pub fn after(self) -> Position {
        let ts = self.ts;
        self.index.checked_add(1).map_or(Position::After { ts }, |index| Position::Within { ts, index })
    }
}

impl fmt::Display for EventId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text().escape_ascii().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    fn ids() -> impl Strategy<Value = EventId> {
        let word = || prop_oneof![0..3u32, any::<u32>()];
        (word(), word(), word(), word()).prop_map(|(t, i, shard, index)| EventId {
            ts: Timestamp::new(t, i),
            shard,
            index,
        })
    }

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn ids_sort_as_their_text_and_read_back(a in ids(), b in ids()) {
            prop_assert_eq!(a.cmp(&b), a.text().cmp(&b.text()));
            prop_assert_eq!(EventId::parse(&a.to_string()), Some(a));
        }
    }

    #[test]
    fn a_position_tells_what_is_left_of_each_commit() {
        let [earlier, ts, later] = [4, 5, 6].map(|increment| Timestamp::new(9, increment));
        for (position, pending) in [
            (Position::Time { ts }, Some(0)),
            (Position::Within { ts, index: 7 }, Some(7)),
            (Position::After { ts }, None),
        ] {
            assert_eq!(position.first_pending(earlier), None);
            assert_eq!(position.first_pending(ts), pending);
            assert_eq!(position.first_pending(later), Some(0));
        }
    }
}
