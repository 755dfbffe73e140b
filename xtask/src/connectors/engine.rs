//! Debezium's embedded engine for the benchmark: one JVM, which stays warm from one job to the next.

use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::process::{ChildStdin, ChildStdout, Stdio};

use anyhow::{Context, Result, ensure};
use tempfile::TempDir;

use super::{Properties, debezium};
use crate::daemon::whole_lines;
use crate::process::{Process, scratch_dir};
use crate::servers::install::Jvm;
use crate::wait_for;

pub struct Engine {
    process: Process,
    jobs: ChildStdin,
    dir: TempDir,
}

pub struct Job {
    outcome: PathBuf,
    records: i64,
}

impl Engine {
    /// It prints the value of each record on a line.
    pub fn start(stdout: Stdio) -> Result<Self> {
        let dir = scratch_dir()?;
        let class_path = debezium::compile(dir.path(), "ServeDebezium", include_str!("ServeDebezium.java"))?;
        let mut java = Jvm::FullSpeed.command(&class_path, "ServeDebezium")?;
        java.stdout(stdout).stderr(File::create(dir.path().join("log"))?);
        let (process, jobs) = Process::spawn_with_input(&mut java)?;
        Ok(Self { process, jobs, dir })
    }

    pub fn take_stdout(&mut self) -> Option<ChildStdout> {
        self.process.take_stdout()
    }

    /// Runs the connector until it has given this many records.
    pub fn begin(&self, connector: &Properties, records: i64) -> Result<Job> {
        let (_, path) = tempfile::NamedTempFile::new_in(&self.dir)?.keep()?;
        let settings = connector
            .clone()
            .with("name", "bench")
            .with("records", records)
            .with("offset.storage", "org.apache.kafka.connect.storage.MemoryOffsetBackingStore")
            .with("record.processing.order", "ORDERED");
        fs::write(&path, settings.to_string())?;
        writeln!(&self.jobs, "{}", path.display())?;
        Ok(Job { outcome: path.with_added_extension("done"), records })
    }

    /// Returns its records a second, from its first batch to its last.
    pub fn finish(&self, job: Job) -> Result<f64> {
        let outcome = || Ok(whole_lines(&job.outcome).ok().filter(|line| !line.is_empty()));
        let outcome = wait_for("Debezium's last record", outcome)
            .with_context(|| crate::daemon::last_lines(&self.dir.path().join("log")))?;
        let (records, rate) = outcome.trim().split_once(' ').context("not a count and a rate")?;
        ensure!(records.parse() == Ok(job.records), "Debezium gave {records} records, not {}", job.records);
        Ok(rate.parse()?)
    }
}
