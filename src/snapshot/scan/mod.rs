//! Reads the collections of real servers as they stood at a cluster time.

mod by_ids;
mod collections;
mod list;
mod lookup;
mod natural;
mod plan;
mod ranges;
mod read;
mod scanner;
mod sharded;

pub use self::collections::LiveCollections;
pub use self::list::{list_committed, list_uncommitted};
