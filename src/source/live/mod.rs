//! The source of a running daemon: the oplog or the change stream, as `--source` says, and the changes between them.

mod choice;
mod connector;
mod fallback;
mod source;
mod sources;
mod start;

pub use self::choice::{Choice, reach, reach_any};
pub use self::connector::LiveConnector;
pub use self::start::resolve_start;
