//! The source that reads the server's change stream, through the hosts in the URI alone.

mod clones;
mod connector;
mod cursor;
mod history;
mod lag;
mod lookahead;
mod lookup;
mod merge;
mod noop;
mod placement;
mod recovery;
mod request;
mod searches;
mod servers;
mod shards;
mod slices;
mod source;
mod streams;
mod target;
mod unsettled;

pub use self::connector::ChangeStreamConnector;
pub use self::history::resolve_start;
pub use self::lag::StreamLagProbe;
pub use self::source::ChangeStreamSource;
pub use self::streams::ChangeStreams;
