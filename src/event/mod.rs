//! Change events that borrow raw BSON, their ids, and positions in the stream.

mod batch;
mod change;
mod collection;
mod filter;
mod global_position;
mod id;
mod namespace;
mod position;
mod shard_id;
mod timestamp;
mod update;

pub use self::batch::{
    CatalogChange, CollectionId, EventBatch, OperationId, PreImageId, ShardIndex, SourceEvent,
};
pub use self::change::{
    Change, CollectionKind, Commit, DocumentKey, Event, Images, TransactionId, TransactionPlace,
    document_hash,
};
pub use self::collection::Collection;
pub use self::filter::{Filter, Pattern};
pub use self::global_position::GlobalPosition;
pub use self::id::{EventId, hex_pair};
pub use self::namespace::Namespace;
pub use self::position::Position;
pub use self::shard_id::{MONGOS, NO_SHARD, ShardId};
pub use self::timestamp::Timestamp;
pub use self::update::{Segment, UpdateDescription, UpdateForm, reads_as_index};
