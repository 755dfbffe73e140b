//! The source that tails `local.oplog.rs` on the members of each replica set, and merges the shards.

mod batch;
mod config_server;
mod connector;
mod cursor;
mod gap;
mod lookup;
mod member;
mod member_state;
mod merge;
mod noop;
mod pre_images;
mod probe;
mod query;
mod read_ahead;
mod recall;
mod recent_parts;
mod reply;
mod server;
mod source;
mod start;
mod tail;

pub use self::connector::OplogConnector;
pub use self::cursor::CursorError;
pub use self::noop::NoopTrigger;
pub use self::probe::{try_cursor, try_oplogs};
pub use self::source::OplogSource;
pub use self::start::{check_history, last_removal, resolve_start};

// For the models in the simulator.
#[cfg(test)]
pub use self::{member::OplogMember, query::OplogQuery};
