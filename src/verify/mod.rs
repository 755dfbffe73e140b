//! Compares collections with their topics, while both go on changing.
//!
//! Each document is read as of some cluster time, and each record says when its change was made. Both are sorted by key
//! on disk, so that the records of one key at a time can be folded up to the time at which its document was read.

mod codec;
mod compare;
mod content;
mod finding;
mod fold;
mod history;
mod inserts;
mod overwritten;
mod repair;
mod rows;
mod scan;
mod schemas;
mod spill;
mod steps;
mod target;
#[cfg(test)]
mod tests;
mod topics;
mod wait;

pub use self::finding::{Finding, Mismatch, Tally};
pub use self::repair::Repairs;
pub use self::steps::Verifier;
