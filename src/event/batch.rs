//! Events together with the buffers that they borrow from, so that a batch can be kept, or sent to another thread.

use std::sync::Arc;

use bytes::Bytes;
use self_cell::self_cell;

use super::timestamp::Timestamp;
use super::{Change, Event, Images, Namespace};
use crate::raw::Value;

/// An event as its source read it.
#[derive(Debug)]
pub struct SourceEvent<'a> {
    pub event: Event<'a>,
    pub pre_image: PreImageId<'a>,
}

/// The collection that a change was made in. Its name may since have changed, or passed to another collection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct CollectionId<'a> {
    pub namespace: Namespace<'a>,
    /// A client's `applyOps` need not give one.
    pub uuid: Option<Value<'a>>,
}

/// The key under which the server stores the pre-image of an operation.
#[derive(Debug, Clone, Copy, Default)]
pub struct PreImageId<'a> {
    /// The shard that logged the operation. In a cross-shard transaction, the event may be published with another
    /// shard's commit.
    pub shard: ShardIndex,
    /// The collection's UUID.
    pub collection: Option<Value<'a>>,
    pub operation: OperationId,
    /// A change stream sends the images with the event, so that none has to be fetched.
    pub in_event: Images<'a>,
}

/// Where an operation lies in its shard's oplog.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct OperationId {
    /// The entry that holds the operation, which in a transaction need not be the commit.
    pub entry: Timestamp,
    pub index: u32,
}

/// A shard's index among the shards that one source reads. It means nothing to another source, and is never stored.
pub type ShardIndex = usize;

type Events<'a> = Vec<SourceEvent<'a>>;

self_cell! {
    struct Cell {
        owner: Arc<[Bytes]>,
        #[covariant]
        dependent: Events,
    }
}

/// No document is built for an event: it points into a server's reply, which the batch keeps alive.
pub struct EventBatch(Cell);

impl EventBatch {
    /// `decode` adds the events that it finds in the buffers. Its result is returned beside the batch.
    pub fn decode<T>(
        buffers: Arc<[Bytes]>,
        decode: impl for<'a> FnOnce(&'a [Bytes], &mut Vec<SourceEvent<'a>>) -> T,
    ) -> (Self, T) {
        let mut cell = Cell::new(buffers, |_| Vec::new());
        let outcome = cell.with_dependent_mut(|buffers, events| decode(buffers, events));
        (Self(cell), outcome)
    }

    pub fn events(&self) -> &[SourceEvent<'_>] {
        self.0.borrow_dependent()
    }

    pub fn truncate(&mut self, length: usize) {
        self.0.with_dependent_mut(|_, events| events.truncate(length));
    }
}

/// An operation that gives a collection documents, or takes them away, without an event for each. It can therefore
/// start or end a snapshot. The names are in full.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CatalogChange {
    Drop {
        name: String,
        at: Timestamp,
    },
    /// Before MongoDB 8.0, `movePrimary` logs a plain drop of each unsharded collection that it has moved.
    DropOrMove {
        name: String,
        at: Timestamp,
    },
    Rename {
        from: String,
        to: String,
        at: Timestamp,
    },
    /// `cloneCollectionAsCapped` is filling this collection, with inserts that give no events.
    Clone {
        name: String,
    },
    /// The collection was sharded, resharded or refined, so its documents have other `documentKey`s. It is noted only
    /// where those are the record keys.
    ShardKey {
        name: String,
    },
}

impl CatalogChange {
    /// `None` unless the event is a drop or a rename.
    pub fn of(Event { id, namespace, change, .. }: &Event<'_>, drop_may_be_move: bool) -> Option<Self> {
        let (name, at) = (namespace.full_name(), id.ts);
        match change {
            Change::Rename { to, .. } => Some(Self::Rename { from: name, to: to.full_name(), at }),
            Change::Drop if drop_may_be_move => Some(Self::DropOrMove { name, at }),
            Change::Drop => Some(Self::Drop { name, at }),
            _ => None,
        }
    }
}
