//! What a stream counts and tells of itself as it runs.

mod activity;
pub mod meter;
mod progress;

pub use progress::Progress;
