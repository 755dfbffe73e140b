//! What a pipeline counts and reports of itself as it runs. The pipeline only writes here, and decides nothing by it.

mod activity;
mod collections;
mod progress;
pub mod progress_bars;
mod tasks;

pub use self::collections::{EventCounts, OPERATIONS};
pub use self::progress::{Progress, Totals};
pub use self::tasks::{RunningTasks, TaskProgress};
