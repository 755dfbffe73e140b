//! Reads collections as they stood at a cluster time.
//!
//! Each read is one command with one reply. No cursor stays open, so there is none to time out or be killed.

mod chunk;
mod members;
mod plan;
mod scanner;
mod sharded;
mod survey;

pub use chunk::Chunk;
pub use members::{Absence, Members};
pub use plan::{Plan, Wishes};
pub use scanner::{Miss, Scanner};
pub use survey::{Survey, await_rename, glance, survey};
