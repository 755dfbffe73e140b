use std::sync::{Arc, Mutex};

use crate::kafka::{Brokers, CheckpointWatcher};
use crate::mongo::Deployment;
use crate::runtime::locked;
use crate::source::live::LiveConnector;
use crate::telemetry::RunningTasks;

/// What the daemon has connected to so far, and what it runs.
#[derive(Default)]
pub struct StatusSources {
    pub deployment: Latest<Arc<Deployment>>,
    pub connector: Latest<Arc<LiveConnector>>,
    pub kafka: Latest<Arc<Brokers>>,
    pub watcher: Latest<CheckpointWatcher>,
    /// Set while the daemon waits for the rest of its pool to get its settings.
    pub awaited_settings: Latest<String>,
    pub reload_failure: Latest<String>,
    pub tasks: Arc<RunningTasks>,
}

/// A value that a reload of the settings may replace.
pub struct Latest<T>(Mutex<Option<T>>);

impl StatusSources {
    pub fn new(tasks: RunningTasks) -> Self {
        Self { tasks: Arc::new(tasks), ..Self::default() }
    }
}

impl<T> Default for Latest<T> {
    fn default() -> Self {
        Self(Mutex::new(None))
    }
}

impl<T: Clone> Latest<T> {
    pub fn get(&self) -> Option<T> {
        locked(&self.0).clone()
    }

    pub fn set(&self, value: impl Into<Option<T>>) {
        *locked(&self.0) = value.into();
    }
}
