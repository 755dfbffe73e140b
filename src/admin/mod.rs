//! What a running daemon tells about itself.

pub mod control;
mod progress;

pub use progress::Progress;
