//! MongoDB's sink connector, on a standalone Kafka Connect worker.

use std::fs::{self, File};

use anyhow::Result;
use tempfile::TempDir;

use crate::daemon::last_lines;
use crate::process::{Process, scratch_dir};
use crate::servers::install::{self, Artifact};
use crate::servers::{Broker, Port};

const ARTIFACTS: [Artifact; 2] = [
    Artifact::new("org.apache.kafka", "connect-runtime", "4.1.2"),
    Artifact::new("org.mongodb.kafka", "mongo-kafka-connect", "2.0.1"),
];

pub struct SinkConnector {
    _process: Process,
    _rest_port: Port,
    dir: TempDir,
}

impl SinkConnector {
    /// Applies the change events in `topic` to a collection.
    pub fn start(broker: &Broker, topic: &str, uri: &str, database: &str, collection: &str) -> Result<Self> {
        let (dir, rest_port) = (scratch_dir()?, Port::reserve()?);
        let strings = "org.apache.kafka.connect.storage.StringConverter";
        let worker = format!(
            "bootstrap.servers={}\nlisteners=http://{}\nkey.converter={strings}\nvalue.converter={strings}\n\
             offset.storage.file.filename=offsets\nplugin.discovery=only_scan\n",
            broker.address(),
            rest_port.address()
        );
        let connector = format!(
            "name={database}\nconnector.class=com.mongodb.kafka.connect.MongoSinkConnector\ntopics={topic}\n\
             connection.uri={uri}\ndatabase={database}\ncollection={collection}\n\
             change.data.capture.handler=com.mongodb.kafka.connect.sink.cdc.mongodb.ChangeStreamHandler\n"
        );
        fs::write(dir.path().join("worker.properties"), worker)?;
        fs::write(dir.path().join("connector.properties"), connector)?;

        let libs = install::from_maven("mongo-kafka-connect-2.0.1", &ARTIFACTS)?;
        let mut java = install::java(
            &format!("{}/*", libs.display()),
            "org.apache.kafka.connect.cli.ConnectStandalone",
        )?;
        let log = File::create(dir.path().join("log"))?;
        java.current_dir(&dir)
            .args(["worker.properties", "connector.properties"])
            .stdout(log.try_clone()?)
            .stderr(log);
        Ok(Self { _process: Process::spawn(&mut java)?, _rest_port: rest_port, dir })
    }

    pub fn log_tail(&self) -> String {
        last_lines(&self.dir.path().join("log"))
    }
}
