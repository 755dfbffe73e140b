use std::sync::{Arc, OnceLock};

use crate::kafka::{Brokers, CheckpointWatcher};
use crate::mongo::Deployment;
use crate::source::live::LiveConnector;
use crate::telemetry::RunningTasks;

/// What the daemon has connected to so far, and what it runs.
pub struct StatusSources {
    pub deployment: OnceLock<Arc<Deployment>>,
    pub connector: OnceLock<Arc<LiveConnector>>,
    pub kafka: OnceLock<Arc<Brokers>>,
    pub watcher: OnceLock<CheckpointWatcher>,
    pub tasks: Arc<RunningTasks>,
}

impl StatusSources {
    pub fn new(tasks: RunningTasks) -> Self {
        let (deployment, connector, kafka, watcher) = Default::default();
        Self { deployment, connector, kafka, watcher, tasks: Arc::new(tasks) }
    }
}
