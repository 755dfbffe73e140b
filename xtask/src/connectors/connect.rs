//! A standalone Kafka Connect worker, with Debezium's connectors or with MongoDB's own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use serde_json::Value;
use tempfile::TempDir;

use super::{Properties, debezium};
use crate::daemon::last_lines;
use crate::process::{Process, scratch_dir};
use crate::servers::install::{self, Artifact, Jvm};
use crate::servers::{Broker, Port};
use crate::wait_until;

const MONGODB_ARTIFACTS: [Artifact; 2] = [
    Artifact::new("org.apache.kafka", "connect-runtime", "4.1.2"),
    Artifact::new("org.mongodb.kafka", "mongo-kafka-connect", "2.0.1"),
];

pub(super) fn mongodb_libs() -> Result<PathBuf> {
    install::from_maven("mongo-kafka-connect-2.0.1", &MONGODB_ARTIFACTS)
}

/// Its JDBC driver for PostgreSQL comes with the sink.
const JDBC_SINK_ARTIFACTS: [Artifact; 3] = [
    Artifact::new("org.apache.kafka", "connect-runtime", "4.3.0"),
    Artifact::new("io.debezium", "debezium-connector-jdbc", "3.3.1.Final"),
    debezium::AVRO_CONVERTER,
];

pub(super) fn jdbc_sink_libs() -> Result<PathBuf> {
    install::from_maven("debezium-jdbc-3.3.1.Final", &JDBC_SINK_ARTIFACTS)
}

pub struct Connect {
    _process: Process,
    rest_port: Port,
    dir: TempDir,
}

impl Connect {
    pub fn with_debezium(broker: &Broker, jvm: Jvm) -> Result<Self> {
        Self::start(broker, &debezium::libs()?, jvm)
    }

    pub fn with_mongodb_connectors(broker: &Broker, jvm: Jvm) -> Result<Self> {
        Self::start(broker, &mongodb_libs()?, jvm)
    }

    pub fn with_jdbc_sink(broker: &Broker) -> Result<Self> {
        Self::start(broker, &jdbc_sink_libs()?, Jvm::QuickStart)
    }

    fn start(broker: &Broker, libs: &Path, jvm: Jvm) -> Result<Self> {
        let (dir, rest_port) = (scratch_dir()?, Port::reserve()?);
        let strings = "org.apache.kafka.connect.storage.StringConverter";
        let settings = Properties::default()
            .with("bootstrap.servers", broker.address())
            .with("listeners", format!("http://{}", rest_port.address()))
            .with("key.converter", strings)
            .with("value.converter", strings)
            .with("offset.storage.file.filename", "offsets")
            .with("plugin.discovery", "only_scan");
        fs::write(dir.path().join("worker.properties"), settings.to_string())?;

        let class_path = format!("{}/*", libs.display());
        let mut java = jvm.command(&class_path, "org.apache.kafka.connect.cli.ConnectStandalone")?;
        let log = File::create(dir.path().join("log"))?;
        java.current_dir(&dir).arg("worker.properties").stdout(log.try_clone()?).stderr(log);
        let worker = Self { _process: Process::spawn(&mut java)?, rest_port, dir };
        wait_until("Kafka Connect to answer", || Ok(agent().get(worker.url("health")).call().is_ok()))
            .with_context(|| worker.log_tail())?;
        Ok(worker)
    }

    pub fn add(&self, name: &str, connector: &Properties) -> Result<()> {
        let request = agent().put(self.url(&format!("connectors/{name}/config")));
        request.send_json(connector).map(drop).with_context(|| self.log_tail())
    }

    /// Fails with the stack trace if the connector's task has failed.
    pub fn check_running(&self, name: &str) -> Result<()> {
        let status: Value =
            agent().get(self.url(&format!("connectors/{name}/status"))).call()?.body_mut().read_json()?;
        status["tasks"][0]["trace"]
            .as_str()
            .map_or(Ok(()), |trace| bail!("connector {name} has failed: {trace}"))
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        Ok(agent().delete(self.url(&format!("connectors/{name}"))).call().map(drop)?)
    }

    pub fn log_tail(&self) -> String {
        last_lines(&self.dir.path().join("log"))
    }

    fn url(&self, path: &str) -> String {
        format!("http://{}/{path}", self.rest_port.address())
    }
}

/// The worker is on loopback, whatever proxy the environment names.
fn agent() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).build().into()
}
