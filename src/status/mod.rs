//! One account of a stream, for `optail status`, `/status`, `/readyz` and the metrics.

pub mod http;
mod inspector;
mod metrics;
mod model;
mod monitor;
mod rates;
mod readiness;
mod roll;
mod sources;
mod survey;
pub mod text;

pub use self::inspector::Inspector;
pub use self::model::{Kind, Problem, Status};
pub use self::monitor::StatusMonitor;
pub use self::sources::StatusSources;
