//! The status of a stream, for `optail status`, `/status`, `/readyz` and the metrics.

mod describe;
pub mod http;
mod metrics;
mod model;
mod monitor;
mod offline;
mod pool_members;
mod rates;
mod readiness;
mod shards;
mod sources;
pub mod text;

pub use self::model::{Kind, Problem, Status};
pub use self::monitor::StatusMonitor;
pub use self::offline::OfflineStatus;
pub use self::sources::StatusSources;
