//! The scope of a checkpoint: the collections that were watched, and the topic to which the events of each went.
//!
//! A position says nothing about other collections or other topics. So when a daemon with another scope resumes from a
//! checkpoint, the checkpoint records where the earlier scope ended. A daemon that later publishes those collections
//! again goes back to that end, and leaves out the events that consumers have received meanwhile. Two streams that
//! share a name by mistake therefore lose nothing, and need not be distinguished from one stream whose `--include` is
//! changed and changed back.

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
