//! Runs the `optail` binary.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bson::Timestamp;
use nix::sys::signal::Signal;
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use crate::messages::{Messages, Wanted};
use crate::process::{Process, scratch_dir};
use crate::wait_until;

/// A cluster time as `--from` and `--until` take it.
pub fn time_flag(time: Timestamp) -> String {
    format!("{}:{}", time.time, time.increment)
}

/// Settings and a working directory that several runs share, and so a state directory too.
#[derive(Clone)]
pub struct Optail {
    binary: PathBuf,
    flags: Vec<String>,
    variables: Vec<(String, String)>,
    home: Arc<TempDir>,
}

impl Optail {
    pub fn new(binary: impl Into<PathBuf>) -> Result<Self> {
        Ok(Self { binary: binary.into(), flags: vec![], variables: vec![], home: Arc::new(scratch_dir()?) })
    }

    pub fn with(mut self, flags: &[&str]) -> Self {
        self.flags.extend(flags.iter().map(|&flag| flag.to_owned()));
        self
    }

    pub fn with_variable(mut self, name: &str, value: &str) -> Self {
        self.variables.push((name.to_owned(), value.to_owned()));
        self
    }

    /// The same settings without the state directory.
    pub fn on_another_host(&self) -> Result<Self> {
        Ok(Self { home: Arc::new(scratch_dir()?), ..self.clone() })
    }

    /// The working directory.
    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// Starts `optail run`, and keeps its output.
    pub fn spawn(&self, flags: &[&str]) -> Result<Run> {
        self.launch(&["run"], flags, None)
    }

    pub fn spawn_into(&self, stdout: Stdio, flags: &[&str]) -> Result<Run> {
        self.launch(&["run"], flags, Some(stdout))
    }

    /// `optail run`, for a caller that starts it in its own way.
    pub fn run_command(&self) -> Command {
        self.command(&["run"], &[])
    }

    /// Like [`spawn`](Self::spawn), but returns once later writes are sure to be published.
    pub fn start(&self, flags: &[&str]) -> Result<Run> {
        let mut run = self.spawn(flags)?;
        run.wait_until_streaming()?;
        Ok(run)
    }

    /// Runs until it has delivered every write so far.
    pub fn catch_up(&self, flags: &[&str]) -> Result<Run> {
        self.spawn(&[flags, &["--until", "now"]].concat())?.exits_with(0)
    }

    /// Starts `optail check`.
    pub fn check(&self, flags: &[&str]) -> Result<Run> {
        self.launch(&["check"], flags, None)
    }

    /// Starts `optail drain`.
    pub fn drain(&self) -> Result<Run> {
        self.launch(&["drain"], &[], None)
    }

    /// Starts `optail replay`.
    pub fn replay(&self, flags: &[&str]) -> Result<Run> {
        self.launch(&["replay"], flags, None)
    }

    /// Starts `optail snapshot`.
    pub fn snapshot(&self, patterns: &[&str]) -> Result<Run> {
        self.launch(&[&["snapshot"], patterns].concat(), &[], None)
    }

    /// Starts `optail status`.
    pub fn status(&self, flags: &[&str]) -> Result<Run> {
        self.launch(&["status"], flags, None)
    }

    /// Starts `optail verify`.
    pub fn verify(&self, arguments: &[&str]) -> Result<Run> {
        self.launch(&[&["verify"], arguments].concat(), &[], None)
    }

    /// Starts `optail schema`.
    pub fn schema(&self, arguments: &[&str]) -> Result<Run> {
        self.launch(&[&["schema"], arguments].concat(), &[], None)
    }

    /// Starts `optail checkpoint`.
    pub fn checkpoint(&self, action: &[&str]) -> Result<Run> {
        self.launch(&[&["checkpoint"], action].concat(), &[], None)
    }

    /// The position in the checkpoint. On a replica set, later ones sort higher.
    pub fn position(&self) -> Result<String> {
        let shown: Value = serde_json::from_str(&self.checkpoint(&["show"])?.exits_with(0)?.output()?)?;
        Ok(shown["position"].as_str().context("there is no checkpoint")?.to_owned())
    }

    /// Whether the checkpoint has reached this cluster time, on every shard.
    pub fn has_passed(&self, time: Timestamp) -> Result<bool> {
        let position = self.position()?;
        Ok(match position.split_once(':') {
            Some((seconds, increment)) => {
                (seconds.parse()?, increment.parse()?) > (time.time, time.increment)
            }
            None => position > format!("{:08x}{:08x}", time.time, time.increment),
        })
    }

    fn command(&self, subcommand: &[&str], flags: &[&str]) -> Command {
        let mut command = Command::new(&self.binary);
        command.current_dir(self.home()).args(subcommand).args(&self.flags).args(flags);
        command.env_clear().envs(self.variables.iter().cloned());
        command
    }

    fn launch(&self, subcommand: &[&str], flags: &[&str], stdout: Option<Stdio>) -> Result<Run> {
        let files = scratch_dir()?;
        let kept_output = File::create(files.path().join("stdout"))?;
        let mut command = self.command(subcommand, flags);
        command
            .stdout(stdout.unwrap_or(kept_output.into()))
            .stderr(File::create(files.path().join("stderr"))?);
        Ok(Run { process: Process::spawn(&mut command)?, files, _home: self.home.clone() })
    }
}

/// One process, running or ended, and what it has written.
pub struct Run {
    pub process: Process,
    files: TempDir,
    _home: Arc<TempDir>,
}

impl Run {
    /// The raw text, for what must appear nowhere in it. Look for a message by its code.
    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.files.path().join("stderr"))?)
    }

    pub fn messages(&self) -> Result<Messages> {
        Ok(Messages::parse(&whole_lines(&self.files.path().join("stderr"))?))
    }

    /// How many messages so far have this code and all these facts.
    pub fn count(&self, code: &str, facts: &[&str]) -> Result<usize> {
        Ok(self.messages()?.matching(code, facts)?.len())
    }

    pub fn has_reported(&self, code: &str) -> Result<bool> {
        Ok(self.count(code, &[])? > 0)
    }

    /// Whether it has logged a warning, whatever its code.
    pub fn has_warned(&self) -> Result<bool> {
        Ok(self.messages()?.at_level("WARN").iter().next().is_some())
    }

    pub fn output(&self) -> Result<String> {
        whole_lines(&self.files.path().join("stdout"))
    }

    pub fn events(&self) -> Result<Vec<Value>> {
        self.output()?.lines().map(parse_event).collect()
    }

    /// Waits for something that only a running daemon can bring about.
    pub fn wait_until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> Result<bool>) -> Result<()> {
        let waited = wait_until(what, || {
            let ended = self.process.exit_status()?;
            match (holds(self)?, ended) {
                (false, Some(status)) => bail!("optail ended with {status} before {what}"),
                (held, _) => Ok(held),
            }
        });
        waited.with_context(|| self.log_tail())
    }

    pub fn wait_until_streaming(&mut self) -> Result<()> {
        self.wait_for("stream-started", &[])
    }

    /// Waits for a message that has this code and all these facts.
    pub fn wait_for(&mut self, code: &str, facts: &[&str]) -> Result<()> {
        self.wait_until(&Wanted(code, facts).to_string(), |run| Ok(run.count(code, facts)? > 0))
    }

    /// Each event renews the deadline, as the writers of a busy machine may be slow.
    pub fn wait_for_events(&mut self, count: usize) -> Result<Vec<Value>> {
        let (mut output, mut seen) = (File::open(self.files.path().join("stdout"))?, 0);
        while seen < count {
            let before = seen;
            self.wait_until(&format!("{count} events, of which {seen} came"), |_| {
                let mut added = Vec::new();
                output.read_to_end(&mut added)?;
                seen += String::from_utf8_lossy(&added).matches('\n').count();
                Ok(seen > before)
            })?;
        }
        self.events()
    }

    pub fn exits_with(mut self, exit_code: i32) -> Result<Self> {
        let status = self.process.wait().with_context(|| self.log_tail())?;
        ensure!(
            status.code() == Some(exit_code),
            "expected exit code {exit_code}, got {status}; {}",
            self.log_tail()
        );
        Ok(self)
    }

    /// Waits for the exit, and fails unless the final error has this code and all these facts.
    pub fn fails_with(self, exit_code: i32, code: &str, facts: &[&str]) -> Result<Self> {
        let run = self.exits_with(exit_code)?;
        run.messages()?.at_level("error:").require(code, facts).with_context(|| run.log_tail())?;
        Ok(run)
    }

    /// Fails unless one message has this code and all these facts.
    pub fn reports(self, code: &str, facts: &[&str]) -> Result<Self> {
        self.messages()?.require(code, facts).with_context(|| self.log_tail())?;
        Ok(self)
    }

    pub fn never_reported(self, code: &str) -> Result<Self> {
        ensure!(!self.has_reported(code)?, "did not expect the code {code}; {}", self.log_tail());
        Ok(self)
    }

    /// SIGTERM, which must end in exit code 0.
    pub fn stop(mut self) -> Result<Self> {
        self.process.signal(Signal::SIGTERM)?;
        self.exits_with(0)
    }

    /// SIGKILL, which must be what ends it.
    pub fn kill(mut self) -> Result<Self> {
        self.process.signal(Signal::SIGKILL)?;
        let status = self.process.wait()?;
        ensure!(status.code().is_none(), "optail had already ended with {status}; {}", self.log_tail());
        Ok(self)
    }

    pub fn freeze(&mut self) -> Result<()> {
        self.process.signal(Signal::SIGSTOP)
    }

    pub fn thaw(&mut self) -> Result<()> {
        self.process.signal(Signal::SIGCONT)
    }

    pub(crate) fn log_tail(&self) -> String {
        format!("optail's log ends:\n{}", last_lines(&self.files.path().join("stderr")))
    }
}

/// Strict JSON, nested to any depth.
pub fn parse_event(line: &str) -> Result<Value> {
    let mut parser = serde_json::Deserializer::from_str(line);
    parser.disable_recursion_limit();
    let event = Value::deserialize(&mut parser).with_context(|| format!("not JSON: {line:.200}"))?;
    parser.end()?;
    Ok(event)
}

/// The last line may be still on its way, or cut short by a kill.
pub(crate) fn whole_lines(file: &Path) -> Result<String> {
    let mut bytes = fs::read(file)?;
    bytes.truncate(bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1));
    Ok(String::from_utf8(bytes)?)
}

pub(crate) fn last_lines(log: &Path) -> String {
    let log = fs::read_to_string(log).unwrap_or_else(|error| error.to_string());
    let lines: Vec<_> = log.lines().collect();
    lines[lines.len().saturating_sub(30)..].join("\n")
}
