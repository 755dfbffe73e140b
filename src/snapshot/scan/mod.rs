//! Reads the collections of real servers as they stood at a cluster time.

mod collections;
mod list;
mod natural;
mod plan;
mod read;
mod scanner;
mod sharded;

pub use self::collections::LiveCollections;
pub use self::list::{list_committed, list_uncommitted};
