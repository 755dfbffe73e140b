//! The state directory, in which a daemon keeps its checkpoint and the schemas of its rows.

mod backup;
mod checkpoint_store;
mod database;
mod directory;
mod disk_sort;
mod schema_file;
#[cfg(test)]
mod tests;

pub use self::checkpoint_store::CheckpointStore;
pub use self::directory::{OpenError, StateDirectory};
pub use self::disk_sort::{DiskSorter, SortedEntries, take_field};
pub use self::schema_file::SchemaFile;
