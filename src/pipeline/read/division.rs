//! Where a pool may divide the stream by shard.

use bson::oid::ObjectId;
use tracing::info;

use super::Reader;
use crate::checkpoint::Unit;
use crate::code::Code;
use crate::event::{Position, Timestamp};

impl Reader<'_> {
    /// The stream cannot be divided before this time.
    pub fn began_through(&self) -> Timestamp {
        self.began_through
    }

    /// It takes one time for all shards, and no work half done that spans them: a copy, or a transaction of which
    /// one shard may have published another's part.
    pub fn divide_if_possible(&mut self) -> bool {
        let is_possible = self.reached >= self.began_through
            && self.outlet.snapshots.copies().is_empty()
            && self.prepared.as_ref().is_none_or(|prepared| !prepared.is_any_half_committed());
        if is_possible {
            let position = Position::Time { ts: self.reached.next() };
            info!(code = %Code::StreamDivided, "dividing the stream by shard {position}");
            self.outlet.standings.iter_mut().for_each(|standing| standing.position = position);
            self.outlet.unit = Some(Unit::root(ObjectId::new().to_hex()));
        }
        is_possible
    }
}
