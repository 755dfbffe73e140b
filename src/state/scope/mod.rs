//! What a checkpoint's position is good for: the collections that were watched, and where the events of each went.
//!
//! A position says nothing of other collections or other topics. So when a daemon with another scope goes on from a
//! checkpoint, the checkpoint remembers where the earlier scope ended. A daemon that later publishes those collections
//! again goes back there, and leaves out the events that consumers have had meanwhile. Two streams that share a name
//! by mistake then lose nothing, and need not be told from one stream whose `--include` is changed and changed back.

mod change;
mod definition;
mod ends;
mod overlap;
mod published;
#[cfg(test)]
mod tests;

pub use self::change::{Returning, ScopeChange};
pub use self::definition::{OutputName, Scope};
pub use self::ends::{ScopeEnd, Scopes};
pub use self::published::PublishedPositions;
