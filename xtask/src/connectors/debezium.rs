//! Debezium's MongoDB connector in its embedded engine.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use bson::doc;
use tempfile::TempDir;

use crate::daemon::{last_lines, whole_lines};
use crate::process::{Process, run_tool, scratch_dir};
use crate::servers::ReplicaSet;
use crate::servers::install::{self, Artifact, Jvm};
use crate::{Wait, wait_for, wait_until};

const VERSION: &str = "3.6.1.Final";
const PROBE_DATABASE: &str = "readiness";
/// Confluent's own converter is not on Maven Central. This one writes the same wire format.
pub(super) const AVRO_CONVERTER: Artifact =
    Artifact::new("io.apicurio", "apicurio-registry-utils-converter", "2.6.13.Final");
const ARTIFACTS: [Artifact; 3] = [
    Artifact::new("io.debezium", "debezium-connector-mongodb", VERSION),
    Artifact::new("io.debezium", "debezium-embedded", VERSION),
    AVRO_CONVERTER,
];

#[derive(Debug)]
pub struct ConnectorRecord {
    pub topic: String,
    pub key: String,
    /// Empty for a tombstone.
    pub value: String,
}

pub struct Debezium {
    process: Process,
    class_path: String,
    dir: TempDir,
}

impl Debezium {
    /// Returns once it streams. All that `properties` does not set is Debezium's default, but for the snapshot.
    pub fn start(replica_set: &ReplicaSet, prefix: &str, properties: &str) -> Result<Self> {
        let (dir, uri) = (scratch_dir()?, replica_set.uri());
        let class_path = compile(dir.path(), "RunDebezium", include_str!("RunDebezium.java"))?;
        let settings = format!(
            "name={prefix}\ntopic.prefix={prefix}\nmongodb.connection.string={uri}\n\
             connector.class=io.debezium.connector.mongodb.MongoDbConnector\nsnapshot.mode=no_data\n\
             offset.storage.file.filename=offsets\noffset.flush.interval.ms=0\nrecord.processing.order=ORDERED\n{properties}"
        );
        fs::write(dir.path().join("settings"), settings)?;
        let mut java = Jvm::QuickStart.command(&class_path, "RunDebezium")?;
        java.current_dir(&dir).args(["run", "settings"]);
        java.stdout(File::create(dir.path().join("records"))?).stderr(File::create(dir.path().join("log"))?);
        let mut debezium = Self { process: Process::spawn(&mut java)?, class_path, dir };
        wait_until("Debezium to stream", || {
            debezium.check_alive()?;
            // Its log says that it streams before it does.
            replica_set.collection(PROBE_DATABASE, "probes").insert_one(doc! {}).wait()?;
            Ok(!whole_lines(&debezium.file("records"))?.is_empty())
        })?;
        Ok(debezium)
    }

    /// All its records, once one has this text in it.
    pub fn records_through(&mut self, text: &str) -> Result<Vec<ConnectorRecord>> {
        let output = wait_for("Debezium's last record", || {
            self.check_alive()?;
            Ok(Some(whole_lines(&self.file("records"))?).filter(|output| output.contains(text)))
        })?;
        parse_records(&output)
    }

    /// Kills it, and returns its records and the offset that it had stored, as JSON.
    pub fn kill(mut self) -> Result<(Vec<ConnectorRecord>, String)> {
        // Frozen first, and thawed again if that caught it in the middle of rewriting the file.
        let offset = wait_for("a stored offset", || {
            self.process.signal(crate::Signal::SIGSTOP)?;
            let mut java = Jvm::QuickStart.command(&self.class_path, "RunDebezium")?;
            let offset =
                run_tool(java.arg("offset").arg(self.file("offsets"))).ok().filter(|it| !it.is_empty());
            if offset.is_none() {
                self.process.signal(crate::Signal::SIGCONT)?;
            }
            Ok(offset)
        })?;
        Ok((parse_records(&whole_lines(&self.file("records"))?)?, offset))
    }

    fn check_alive(&mut self) -> Result<()> {
        match self.process.exit_status()? {
            Some(status) => bail!("Debezium ended with {status}:\n{}", last_lines(&self.file("log"))),
            None => Ok(()),
        }
    }

    fn file(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }
}

/// The embedded engine brings Kafka Connect's runtime with it.
pub(super) fn libs() -> Result<PathBuf> {
    install::from_maven(&format!("debezium-{VERSION}-avro"), &ARTIFACTS)
}

/// Compiles a class into `directory`, and returns the class path that runs it.
pub(super) fn compile(directory: &Path, class: &str, source: &str) -> Result<String> {
    let class_path = format!("{}/*:{}", libs()?.display(), directory.display());
    let file = directory.join(class).with_extension("java");
    fs::write(&file, source)?;
    let mut javac = Command::new(install::jdk_tool("javac")?);
    run_tool(
        javac.args(["-Xlint:all,-path,-classfile", "-Werror", "-proc:none", "-cp", &class_path]).arg(file),
    )?;
    Ok(class_path)
}

fn parse_records(output: &str) -> Result<Vec<ConnectorRecord>> {
    let record = |line: &str| {
        let [topic, key, value] =
            line.split('\t').collect::<Vec<_>>().try_into().ok().context("not a record")?;
        Ok(ConnectorRecord { topic: topic.to_owned(), key: key.to_owned(), value: value.to_owned() })
    };
    output.lines().filter(|line| !line.contains(PROBE_DATABASE)).map(record).collect()
}
