//! Finds out whether a stream would work, and changes nothing.
//!
//! The steps come in the order in which `run` takes them, so the first failure is the one that `run` would exit
//! with. A step is left out only if it needs something that has already been reported as missing.

mod change_stream;
mod kafka;
mod members;
mod oplog;
mod patterns;
mod reads;
mod report;
mod rules;
mod schemas;
mod start;
mod steps;
mod stored;
mod timeout;

pub use self::report::Report;
pub use self::steps::examine;
