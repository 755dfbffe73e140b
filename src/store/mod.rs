//! The state directory, in which a daemon keeps its checkpoint.

mod backup;
mod checkpoint_store;
mod database;
mod directory;
mod disk_sort;
#[cfg(test)]
mod tests;

pub use self::checkpoint_store::CheckpointStore;
pub use self::directory::{OpenError, StateDirectory};
pub use self::disk_sort::{DiskSorter, SortedEntries, take_field};
