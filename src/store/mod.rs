//! The state directory, in which a daemon keeps its checkpoint.

mod backup;
mod checkpoint_store;
mod database;
mod directory;
#[cfg(test)]
mod tests;

pub use self::checkpoint_store::CheckpointStore;
pub use self::directory::{OpenError, StateDirectory};
