use std::fmt;
use std::ops::Deref;

use super::shard_id::{SNAPSHOT, ShardId};
use super::timestamp::Timestamp;

const CHANGE_LENGTH: usize = 34;
const SNAPSHOT_LENGTH: usize = CHANGE_LENGTH + 33;
/// In place of a snapshot's number, for the events of sweeps and repairs.
const SWEEP: u32 = u32::MAX;
/// Set in the number of a snapshot that takes only some of its collection's documents.
const PARTIAL: u32 = 1 << 31;

/// An event's `_id`. For a change, its text is `TIME-SHARD-INDEX` in fixed-width hex, which sorts as the changes do.
/// For a snapshot event, it is `TIME-ffffffff-NUMBER-HASH`. An event of a sweep is a snapshot event with the highest
/// number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EventId {
    pub ts: Timestamp,
    pub shard: ShardId,
    /// For a change, its index in its commit, counting unwatched operations too. For a snapshot event, the number of
    /// the collection's snapshot.
    pub index: u32,
    /// For a snapshot event, the hash of the document's namespace and key.
    hash: [u8; 16],
}

pub struct IdText {
    digits: [u8; SNAPSHOT_LENGTH],
    length: usize,
}

impl EventId {
    #[inline]
    pub fn of_change(ts: Timestamp, shard: ShardId, index: u32) -> Self {
        Self { ts, shard, index, hash: [0; 16] }
    }

    #[inline]
    pub fn of_snapshot(ts: Timestamp, number: u32, hash: u128) -> Self {
        Self { ts, shard: SNAPSHOT, index: number, hash: hash.to_be_bytes() }
    }

    pub fn of_partial_snapshot(ts: Timestamp, number: u32, hash: u128) -> Self {
        Self::of_snapshot(ts, number | PARTIAL, hash)
    }

    /// Whether it is of a snapshot that publishes every document of its collection.
    pub fn is_of_whole_snapshot(self) -> bool {
        self.is_of_snapshot() && self.index & PARTIAL == 0
    }

    /// `sequence` rises from each event to the next, so that a consumer who drops repeats by their ids drops no delete.
    #[inline]
    pub fn of_sweep(ts: Timestamp, sequence: u64, key_hash: u64) -> Self {
        Self::of_snapshot(ts, SWEEP, u128::from(sequence) << 64 | u128::from(key_hash))
    }

    #[inline]
    pub fn is_of_sweep(self) -> bool {
        self.is_of_snapshot() && self.index == SWEEP
    }

    /// An id for a record that has none, and that directly follows this one in its partition. It sorts after this one,
    /// and before the next event of any sweep.
    pub fn successor(self) -> Self {
        let hash = if self.is_of_sweep() { u128::from_be_bytes(self.hash).saturating_add(1) } else { 0 };
        Self::of_snapshot(self.ts, SWEEP, hash)
    }

    #[inline]
    pub fn is_of_snapshot(self) -> bool {
        self.shard == SNAPSHOT
    }

    /// The part of the id that is the same in every session. After a restart, a snapshot may read the same document at
    /// another time and under another number.
    pub fn without_read_time(self) -> Self {
        match self {
            _ if self.is_of_sweep() => {
                Self::of_sweep(Timestamp::ZERO, 0, u128::from_be_bytes(self.hash) as u64)
            }
            _ if self.is_of_snapshot() => Self { ts: Timestamp::ZERO, index: 0, ..self },
            _ => self,
        }
    }

    #[inline]
    pub fn text(self) -> IdText {
        let mut digits = [b'-'; SNAPSHOT_LENGTH];
        write_hex(&self.ts.to_bits().to_be_bytes(), &mut digits[..16]);
        write_hex(&self.shard.0.to_be_bytes(), &mut digits[17..25]);
        write_hex(&self.index.to_be_bytes(), &mut digits[26..CHANGE_LENGTH]);
        if !self.is_of_snapshot() {
            return IdText { digits, length: CHANGE_LENGTH };
        }
        write_hex(&self.hash, &mut digits[CHANGE_LENGTH + 1..]);
        IdText { digits, length: SNAPSHOT_LENGTH }
    }

    /// The `TIME-SHARD` that the ids of one commit begin with.
    pub fn commit_text(self) -> String {
        format!("{:016x}-{:08x}", self.ts.to_bits(), self.shard.0)
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        let id = Self {
            ts: Timestamp::from_bits(u64::from_str_radix(parts.next()?, 16).ok()?),
            shard: ShardId(u32::from_str_radix(parts.next()?, 16).ok()?),
            index: u32::from_str_radix(parts.next()?, 16).ok()?,
            hash: u128::from_str_radix(parts.next().unwrap_or("0"), 16).ok()?.to_be_bytes(),
        };
        id.text().eq_ignore_ascii_case(text.as_bytes()).then_some(id)
    }
}

#[inline(always)]
fn write_hex(bytes: &[u8], digits: &mut [u8]) {
    bytes.iter().zip(digits.as_chunks_mut().0).for_each(|(&byte, pair)| *pair = hex_pair(byte));
}

#[inline(always)]
pub fn hex_pair(byte: u8) -> [u8; 2] {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    [DIGITS[usize::from(byte >> 4)], DIGITS[usize::from(byte & 0xf)]]
}

impl Deref for IdText {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.digits[..self.length]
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
        (word(), word(), word(), any::<Option<u128>>()).prop_map(|(t, i, index, hash)| match hash {
            Some(hash) => EventId::of_snapshot(Timestamp::new(t, i), index, hash),
            None => EventId::of_change(Timestamp::new(t, i), ShardId(i % 3), index),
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
    fn a_snapshot_event_sorts_between_the_changes_at_its_time_and_the_next() {
        let [ts, next] = [1, 2].map(|increment| Timestamp::new(9, increment));
        assert!(EventId::of_change(ts, ShardId(u32::MAX - 1), u32::MAX) < EventId::of_snapshot(ts, 0, 0));
        assert!(EventId::of_snapshot(ts, u32::MAX, u128::MAX) < EventId::of_change(next, ShardId(0), 0));
    }
}
