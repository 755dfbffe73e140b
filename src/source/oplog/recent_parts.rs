//! The latest entries of large transactions, which would otherwise be fetched a second time at their commit.
//!
//! A server logs a transaction's entries just before its commit, so few need to be kept. Any other is fetched as usual.

use std::collections::VecDeque;

use bytes::Bytes;

use crate::event::{ShardIndex, Timestamp};
use crate::source::reader::{Window, parse_part};

/// Each keeps a reply of up to 16 MB in memory.
const MAX_PARTS: usize = 2;
/// The server begins a further entry only when one is full. A small one is that of a prepared transaction.
const LEAST_BYTES: usize = 1 << 20;
/// By then a transaction has been committed, or else it is not about to be.
const SECONDS_KEPT: u32 = 5;

#[derive(Default)]
pub struct RecentParts(VecDeque<(ShardIndex, Timestamp, Bytes)>);

impl RecentParts {
    pub fn keep_from(&mut self, window: &Window) {
        for (entry, &shard) in
            window.entries.iter().zip(&window.shards).filter(|(it, _)| it.len() >= LEAST_BYTES)
        {
            self.0.extend(parse_part(entry).ok().map(|part| (shard, part.commit.ts, entry.clone())));
        }
        self.0.retain(|(_, ts, _)| window.through.seconds.saturating_sub(ts.seconds) <= SECONDS_KEPT);
        self.0.drain(..self.0.len().saturating_sub(MAX_PARTS));
    }

    pub fn get(&self, shard: ShardIndex, ts: Timestamp) -> Option<&Bytes> {
        self.0.iter().find(|kept| (kept.0, kept.1) == (shard, ts)).map(|(.., entry)| entry)
    }
}
