use std::sync::Arc;

use crate::config::{KafkaSettings, PoolMode, Settings};
use crate::pipeline::LocalCheckpoint;
use crate::source::Connector;
use crate::telemetry::{Progress, RunningTasks};

/// What all the tasks of one daemon share.
pub struct PoolDaemon<C, K> {
    /// As the group shows it.
    pub name: String,
    pub settings: Arc<Settings>,
    pub kafka_settings: Arc<KafkaSettings>,
    pub connector: Arc<C>,
    pub kafka: K,
    pub local: Arc<LocalCheckpoint>,
    /// Of the daemon as a whole. Each task has its own, with the same totals.
    pub progress: Arc<Progress>,
    pub tasks: Arc<RunningTasks>,
}

impl<C: Connector, K> PoolDaemon<C, K> {
    /// Otherwise the root task runs the whole stream, and the other daemons stand by.
    pub fn splits_by_shard(&self) -> bool {
        self.settings.pool_mode() == PoolMode::Shards && self.connector.deployment().is_cluster()
    }
}

pub fn daemon_name() -> String {
    let host = nix::unistd::gethostname().unwrap_or_default();
    format!("{}:{}", host.display(), std::process::id())
}
