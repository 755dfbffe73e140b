//! Throwaway servers, and what the demo, the tests and the benchmark do with them.
//!
//! Everything here blocks, so that a test reads from top to bottom; [`Wait`] bridges to the async drivers.

pub mod chaos;
pub mod connectors;
pub mod daemon;
pub mod messages;
pub mod oracle;
pub mod pool;
pub mod process;
pub mod recipes;
pub mod records;
pub mod servers;
pub mod transaction;
mod wait;
pub mod workload;

pub use nix::sys::signal::Signal;
pub use wait::{Wait, wait_for, wait_until};
