//! How large one shard's replies may be, so that those of all shards fit one budget.
//!
//! A cursor can be limited only in entries. So the limit follows the size of the entries, and a reply that is too
//! large all the same is cut short.

/// For one reply from each shard.
const BUDGET_BYTES: usize = 32 << 20;

/// Replies of a couple of megabytes stay in the CPU's cache, and let reading and formatting overlap.
const MAX_ENTRIES: usize = 4096;
/// A cursor's first entry may only prove its start.
const MIN_ENTRIES: usize = 2;
const LIKELY_ENTRY_BYTES: usize = 1024;

/// A trickle of small replies is gathered up to this size, so that one wait for an idle shard serves them all.
const GATHERED_BYTES: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct BatchBudget {
    bytes: usize,
    pub entries: usize,
}

impl BatchBudget {
    pub fn among(shards: usize) -> Self {
        Self { bytes: BUDGET_BYTES / shards, entries: 0 }.for_entries_of(LIKELY_ENTRY_BYTES)
    }

    /// Whether to take another reply from a shard that has this much waiting to be merged.
    pub fn has_room_beside(self, buffered_bytes: usize) -> bool {
        buffered_bytes < GATHERED_BYTES.min(self.bytes / 2)
    }

    /// How many entries to keep of a reply, in which they end at these offsets.
    pub fn keeps(self, ends: &[usize]) -> usize {
        ends.partition_point(|&end| end <= self.bytes).max(MIN_ENTRIES).min(ends.len())
    }

    /// The ration after such a reply. A change takes a new cursor, so only a large one is made.
    pub fn after(self, ends: &[usize]) -> Self {
        match ends.last() {
            Some(&bytes) if bytes > self.bytes || (ends.len() == self.entries && bytes < self.bytes / 4) => {
                self.for_entries_of(bytes.div_ceil(ends.len()))
            }
            _ => self,
        }
    }

    fn for_entries_of(self, bytes_each: usize) -> Self {
        Self { entries: (self.bytes / 2 / bytes_each).clamp(MIN_ENTRIES, MAX_ENTRIES), ..self }
    }
}
