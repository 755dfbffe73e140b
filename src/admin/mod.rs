//! What a running daemon tells about itself.

pub mod control;
pub mod meter;
mod progress;

pub use progress::Progress;
