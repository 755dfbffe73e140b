//! Measures a position against one replica set's oplog. The probe reads only timestamps, and takes the current time
//! from the server.
//!
//! Lag is the age of the oldest watched change beyond the position. The distance to the last write would overstate it:
//! a quiet stream stays up to ten seconds behind the last write while it waits for an idle shard's noop.

mod head;
mod probe;
mod watched;

pub use self::head::OplogHead;
pub use self::probe::{LagPosition, LagProbe, LagSample};
pub use self::watched::watched_entries;
