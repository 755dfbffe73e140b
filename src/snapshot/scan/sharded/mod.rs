//! Plans and reads the scan of a sharded collection.

mod keys;
mod plan;
mod ranges;
mod read;
mod routing;

pub use self::plan::plan_sharded;
pub use self::read::{confirm_sharding, read_sharded};
pub use self::routing::Routing;
