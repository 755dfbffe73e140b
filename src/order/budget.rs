//! Limits the size of each shard's replies, so that the replies of all shards fit one memory budget.
//!
//! A cursor's batch can be limited only by its number of entries. So that limit follows the size of the entries, and a
//! reply that is still too large is truncated.

/// The total for one reply from each shard.
pub const BUDGET_BYTES: usize = 32 << 20;

/// Replies of a few megabytes stay in the CPU's cache, and let reading and formatting overlap.
const MAX_TARGET_BYTES: usize = 4 << 20;
const MAX_ENTRIES: usize = 4096;
/// A cursor's first entry may be one that was already read, which only proves that no history is missing.
const MIN_ENTRIES: usize = 2;
const LIKELY_ENTRY_BYTES: usize = 1024;

/// Small replies are buffered up to this size, so that one wait for an idle shard serves them all.
const GATHERED_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchBudget {
    pub bytes: usize,
    pub entries: usize,
}

impl BatchBudget {
    pub fn among(shards: usize) -> Self {
        Self::of(BUDGET_BYTES / shards)
    }

    pub fn of(bytes: usize) -> Self {
        Self { bytes, entries: 0 }.for_entries_of(LIKELY_ENTRY_BYTES)
    }

    /// Whether to take another reply from a shard that has this much waiting to be merged.
    pub fn has_room_beside(self, buffered_bytes: usize) -> bool {
        buffered_bytes < GATHERED_BYTES.min(self.bytes / 2)
    }

    /// How many entries of a reply to keep. `ends` are the byte offsets at which its entries end.
    pub fn keeps(self, ends: &[usize]) -> usize {
        ends.partition_point(|&end| end <= self.bytes).max(MIN_ENTRIES).min(ends.len())
    }

    /// The budget after a reply whose entries end at `ends`. A new limit needs a new cursor, so the limit changes only
    /// when it is far off.
    pub fn after(self, ends: &[usize]) -> Self {
        let target = self.target_bytes();
        // One large entry, as of a transaction, says nothing of those that follow it.
        let largest =
            ends.iter().zip([&0].into_iter().chain(ends)).map(|(end, start)| end - start).max().unwrap_or(0);
        match ends.last() {
            Some(&bytes)
                if bytes > self.bytes
                    || bytes - largest > 2 * target
                    || (ends.len() == self.entries && bytes < target / 2) =>
            {
                self.for_entries_of(bytes.div_ceil(ends.len()))
            }
            _ => self,
        }
    }

    fn target_bytes(self) -> usize {
        (self.bytes / 2).min(MAX_TARGET_BYTES)
    }

    fn for_entries_of(self, bytes_each: usize) -> Self {
        Self { entries: (self.target_bytes() / bytes_each).clamp(MIN_ENTRIES, MAX_ENTRIES), ..self }
    }
}
