//! Makes one ordered stream out of several members, which all have the same entries, and out of several shards, which
//! have different entries.

mod budget;
mod choice;
mod dedup;
mod density;
mod merge;
mod moves;
#[cfg(test)]
mod tests;

pub use budget::{BUDGET_BYTES, BatchBudget};
pub use choice::{Candidate, Follow, MAX_LAG_SECONDS, Role, choose};
pub use dedup::{BatchBounds, Dedup, Lineage};
pub use density::Density;
pub use merge::{Merge, SortedBatch};
pub use moves::{Effect, Moves, Write, moves};
