//! One stream out of several members, which all offer the same entries, and out of several shards, which do not.

mod choice;
mod merge;
mod moves;
mod race;
mod ration;
#[cfg(test)]
mod tests;

pub use choice::{Candidate, Follow, MAX_LAG_SECONDS, Role, choose};
pub use merge::{Merge, Run};
pub use moves::{Effect, Moves, Write, moves};
pub use race::{Lineage, Offer, Race};
pub use ration::Ration;
