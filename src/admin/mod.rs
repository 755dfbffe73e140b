//! What a running daemon tells about itself.

mod activity;
pub mod control;
pub mod http;
pub mod json_log;
pub mod meter;
mod progress;

pub use activity::Duty;
pub use progress::Progress;
