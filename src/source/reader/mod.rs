//! Turns oplog entries into batches of events. The live oplog and a dump share it.

mod client_ops;
mod dumped;
mod entry_reader;
mod gather;
mod lookup;
mod prepared;
mod temporary;
mod transaction;

pub use self::entry_reader::{EntryReader, Window};
pub use self::gather::SilentWrites;
pub use self::lookup::{CatalogLookup, ClientWrite, EntryLookup, parse_entry, parse_part};
pub use self::prepared::PreparedTransactions;
pub use self::temporary::TemporaryCollections;
