//! Gives each event its id, and leaves out those that the stream has passed.
//!
//! On a replica set the token has the operation's index, so the id is the one that the oplog source gives. Through
//! `mongos`, several shards can have an event with the same time and index, and no event names its shard. There the
//! id's index also holds the first byte of the collection's UUID, by which tokens sort next, and below that a count of
//! the events that are still alike. So it ascends, and hardly depends on which other collections are watched.

use bytes::Bytes;

use super::cursor::RawEvent;
use crate::change_stream::{Fate, ServerEvent};
use crate::event::{EventId, MONGOS, Position, ShardId};
use crate::raw::{Document, DocumentBuf};

const COUNT_BITS: u32 = 4;
/// An operation beyond this index in its commit is only counted, so that the id cannot overflow.
const MAX_SPACED_INDEX: u32 = (1 << 19) - 1;

/// Consecutive events, and the id of each.
#[derive(Default)]
pub struct Placed {
    pub events: Vec<Bytes>,
    pub ids: Vec<EventId>,
}

pub struct Placement {
    shard: ShardId,
    start: Position,
    last: Option<EventId>,
    /// Before MongoDB 6.0 only the token has the collection's UUID, which lookups need.
    adds_uuids: bool,
}

impl Placement {
    pub fn new(shard: ShardId, start: Position, adds_uuids: bool) -> Self {
        Self { shard, start, last: None, adds_uuids }
    }

    /// The events of a time must be given from its first, even if the start lies within it.
    pub fn place(&mut self, events: Vec<RawEvent>, fates: Option<Vec<Fate>>) -> Placed {
        let mut placed =
            Placed { events: Vec::with_capacity(events.len()), ids: Vec::with_capacity(events.len()) };
        let mut fates = fates.into_iter().flatten();
        for event in events {
            let hoisted = match fates.next() {
                Some(Fate::Hoisted) => continue,
                Some(Fate::After(hoisted)) => hoisted,
                None => Vec::new(),
            };
            let (time, least_index) = (event.time, self.least_index(&event));
            for bytes in hoisted.into_iter().chain([event.bytes]) {
                let after_last = self.last.filter(|last| last.ts == time).map_or(0, |last| last.index + 1);
                let index = if self.shard == MONGOS { least_index.max(after_last) } else { least_index };
                let id = *self.last.insert(EventId::of_change(time, self.shard, index));
                if self.start.first_pending(time).is_some_and(|first| first <= index) {
                    placed.events.push(if self.adds_uuids { with_uuid(bytes) } else { bytes });
                    placed.ids.push(id);
                }
            }
        }
        placed
    }

    fn least_index(&self, event: &RawEvent) -> u32 {
        if self.shard != MONGOS {
            return event.index;
        }
        let uuid = event.token().and_then(|token| token.collection_uuid()).map_or(0, |uuid| uuid[0]);
        (event.index.min(MAX_SPACED_INDEX) << u8::BITS | u32::from(uuid)) << COUNT_BITS
    }
}

fn with_uuid(bytes: Bytes) -> Bytes {
    let extended = || {
        let event = Document::new(&bytes).ok()?;
        let uuid = ServerEvent::parse(&bytes)
            .ok()
            .filter(|it| it.operation == b"update")?
            .token()?
            .collection_uuid()?;
        let mut extended = DocumentBuf::from(event);
        extended.push_uuid(b"collectionUUID", uuid);
        Some(extended.into())
    };
    extended().unwrap_or(bytes)
}
