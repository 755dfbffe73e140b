//! One account of a stream, for `optail status`, `/status`, `/readyz` and the metrics.

pub mod http;
mod inspector;
mod metrics;
mod model;
mod monitor;
mod rates;
mod readiness;
mod roll;
mod survey;
pub mod text;

pub use inspector::Inspector;
pub use model::{Kind, Problem, Status};
pub use monitor::Monitor;
