use std::fmt;

use serde::{Deserialize, Serialize};

use super::Timestamp;

/// A position between two changes of one replica set. Every change before it has been handled, and none after it.
///
/// `Within` and `After` name an entry. On resuming, that entry must be found, which proves that no history is missing.
/// A `Time` names no entry, so it needs an oplog that reaches back at least that far.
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

    /// The latest time whose changes all lie before this position.
    pub fn reached(self) -> Timestamp {
        if let Self::After { ts } = self { ts } else { self.ts().previous() }
    }

    /// The latest time of which at least one change lies before this position.
    pub fn touched(self) -> Timestamp {
        if let Self::Within { ts, index: 1.. } = self { ts } else { self.reached() }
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

    pub fn or_later(self, other: Self) -> Self {
        std::cmp::max_by_key(self, other, Self::rank)
    }

    fn rank(&self) -> (Timestamp, Option<u32>) {
        (self.reached(), self.first_pending(self.ts()))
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

#[cfg(test)]
mod tests {
    use super::*;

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
