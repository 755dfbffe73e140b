//! The source that reads a dumped oplog, for `optail replay`.

mod entry;
mod extended_json;
mod file;
mod json;
mod name_check;
mod source;
mod spool;

pub use self::file::Dump;
pub use self::source::DumpSource;
