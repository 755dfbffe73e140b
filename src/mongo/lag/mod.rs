//! Measures a position against one replica set's oplog. It reads only times, and takes "now" from the server.
//!
//! Lag is the age of the oldest watched change beyond the position. The distance to the last write would not do:
//! a quiet stream stands up to ten seconds before that, waiting for an idle shard's noop.

mod probe;
mod watched;

pub use self::probe::{LagPosition, LagProbe, LagSample};
pub use self::watched::watched_entries;
