//! One `mongod` process, or with `--configdb` a `mongos`.

use std::fs::File;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use bson::{Document, doc};
use mongodb::Client;
use nix::sys::signal::Signal;
use tempfile::TempDir;

use super::{Port, install, wait_until_listening};
use crate::Wait;
use crate::process::{Process, scratch_dir, uses_tmpfs};

const PARAMETERS: [&str; 2] = ["enableTestCommands=1", "diagnosticDataCollectionEnabled=false"];
const MONGOD_PARAMETERS: [&str; 2] = ["shutdownTimeoutMillisForSignaledShutdown=0", "ttlMonitorSleepSecs=1"];
/// By default each server reserves two journal files of 100 MB, which on a tmpfs is memory.
const SMALL_JOURNAL: &str = "--wiredTigerEngineConfigString=log=(file_max=5MB,prealloc=false)";

pub struct Mongod {
    /// Takes effect at the next start.
    pub version: &'static str,
    /// Take effect at the next start.
    pub options: Vec<String>,
    process: Option<Process>,
    client: Client,
    port: Port,
    dir: TempDir,
}

impl Mongod {
    pub fn start(version: &'static str, options: Vec<String>) -> Result<Self> {
        let port = Port::reserve()?;
        let client =
            Client::with_uri_str(format!("{}&serverSelectionTimeoutMS=2000", direct_uri(&port))).wait()?;
        let mut server = Self { version, options, process: None, client, port, dir: scratch_dir()? };
        server.revive()?;
        Ok(server)
    }

    /// Starts it again on its data, after [`kill`](Self::kill) or [`shut_down`](Self::shut_down).
    pub fn revive(&mut self) -> Result<()> {
        let log_path = self.dir.path().join("mongod.log");
        let log = File::options().create(true).append(true).open(&log_path)?;
        let mongod = install::mongod(self.version)?;
        let is_router = self.options.iter().any(|option| option.starts_with("--configdb"));
        let mut command = Command::new(if is_router { mongod.with_file_name("mongos") } else { mongod });
        command.args(["--bind_ip", "127.0.0.1", "--nounixsocket", "--port", &self.port.number().to_string()]);
        command
            .args(&self.options)
            .args(PARAMETERS.iter().flat_map(|parameter| ["--setParameter", parameter]));
        if !is_router {
            command.arg("--dbpath").arg(self.dir.path()).args(uses_tmpfs().then_some(SMALL_JOURNAL));
            command.args(MONGOD_PARAMETERS.iter().flat_map(|parameter| ["--setParameter", parameter]));
        }
        let process = self.process.insert(Process::spawn(command.stdout(log.try_clone()?).stderr(log))?);
        wait_until_listening(process, &self.port, &log_path)
    }

    pub fn restart_with(&mut self, option: &str) -> Result<()> {
        self.shut_down()?;
        self.options.push(option.to_owned());
        self.revive()
    }

    pub fn kill(&mut self) {
        self.process = None;
    }

    pub fn shut_down(&mut self) -> Result<()> {
        self.signal(Signal::SIGTERM)?;
        self.process.take().context("it is not running")?.wait().map(drop)
    }

    /// Kills it and deletes its data.
    pub fn wipe(&mut self) -> Result<()> {
        self.kill();
        self.dir = scratch_dir()?;
        Ok(())
    }

    pub fn freeze(&mut self) -> Result<()> {
        self.signal(Signal::SIGSTOP)
    }

    pub fn thaw(&mut self) -> Result<()> {
        self.signal(Signal::SIGCONT)
    }

    fn signal(&mut self, signal: Signal) -> Result<()> {
        self.process.as_mut().context("it is not running")?.signal(signal)
    }

    pub fn cpu_time(&self) -> Result<Duration> {
        self.process.as_ref().context("it is not running")?.cpu_time()
    }

    /// Where it keeps its data.
    pub fn directory(&self) -> &Path {
        self.dir.path()
    }

    pub fn address(&self) -> String {
        self.port.address()
    }

    /// A URI for this server alone.
    pub fn uri(&self) -> String {
        direct_uri(&self.port)
    }

    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn admin(&self, command: Document) -> Result<Document> {
        Ok(self.client.database("admin").run_command(command).wait()?)
    }

    /// Whether it answers `hello` with this flag set, such as `secondary`.
    pub fn is(&self, role: &str) -> bool {
        self.process.is_some()
            && self.admin(doc! { "hello": 1 }).is_ok_and(|hello| hello.get_bool(role).unwrap_or(false))
    }

    /// A member that is behind another loses.
    pub(super) fn wins_election(&self) -> bool {
        self.is("isWritablePrimary")
            || self.is("secondary") && self.admin(doc! { "replSetStepUp": 1 }).is_ok()
    }

    /// Stops or resumes fetching the primary's oplog.
    pub fn set_replicating(&self, replicating: bool) -> Result<()> {
        let mode = if replicating { "off" } else { "alwaysOn" };
        self.admin(doc! { "configureFailPoint": "stopReplProducer", "mode": mode }).map(drop)
    }
}

fn direct_uri(port: &Port) -> String {
    format!("mongodb://{}/?directConnection=true", port.address())
}
