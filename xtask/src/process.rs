//! Child processes and scratch directories that cannot outlive this process, however it ends.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, ChildStdin, ChildStdout, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::statvfs::statvfs;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::wait_for;

const TMPFS: &str = "/dev/shm";
/// This is well above what the tests need. A container's tmpfs often has only 64 MB.
const TMPFS_BYTES_NEEDED: u64 = 4 << 30;

static USES_TMPFS: OnceLock<bool> = OnceLock::new();

/// Whether scratch directories are in memory, which spares the servers their waits for the disk. Whoever sets `TMPDIR`
/// has chosen a place for them.
pub(crate) fn uses_tmpfs() -> bool {
    *USES_TMPFS.get_or_init(|| {
        let free_bytes = statvfs(TMPFS).map_or(0, |tmpfs| tmpfs.blocks_available() * tmpfs.fragment_size());
        std::env::var_os("TMPDIR").is_none() && free_bytes >= TMPFS_BYTES_NEEDED
    })
}

/// Must be called before the first process or scratch directory is made.
pub fn keep_scratch_on_disk() {
    USES_TMPFS.set(false).expect("the place of scratch directories is not chosen yet");
}

/// Destructors do not run for statics, on Ctrl-C or on SIGKILL. So children join one process group, and a shell
/// that sees its stdin close kills that group and removes the scratch directories.
struct ProcessReaper {
    group_leader: Child,
    _shell: Child,
    scratch: PathBuf,
}

static REAPER: LazyLock<ProcessReaper> =
    LazyLock::new(|| ProcessReaper::start().expect("sh and a temporary directory"));

impl ProcessReaper {
    fn start() -> Result<Self> {
        let shell = |script: &str| {
            let mut shell = Command::new("sh");
            shell.args(["-c", script, "sh"]).process_group(0);
            shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
            shell
        };
        let parent = if uses_tmpfs() { PathBuf::from(TMPFS) } else { std::env::temp_dir() };
        let scratch = TempDir::with_prefix_in("optail-", parent)?.keep();
        let group_leader = shell("read _").spawn()?;
        // The second `rm` takes what a dying server wrote during the first.
        let _shell = shell(r#"read _; kill -KILL "-$1"; rm -rf "$2" || rm -rf "$2""#)
            .arg(group_leader.id().to_string())
            .arg(&scratch)
            .spawn()?;
        Ok(Self { group_leader, _shell, scratch })
    }
}

pub fn scratch_dir() -> Result<TempDir> {
    Ok(TempDir::with_prefix_in("", &REAPER.scratch)?)
}

/// Runs a tool to its end, and returns what it printed.
pub fn run_tool(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    let stdout = String::from_utf8_lossy(&output.stdout).into_owned();
    ensure!(
        output.status.success(),
        "{command:?} failed:\n{stdout}{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(stdout)
}

/// A child that is killed when dropped.
pub struct Process {
    child: Child,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        Self::adopt(command.stdin(Stdio::null()))
    }

    pub fn spawn_with_input(command: &mut Command) -> Result<(Self, ChildStdin)> {
        let mut process = Self::adopt(command.stdin(Stdio::piped()))?;
        let input = process.child.stdin.take().context("stdin is piped")?;
        Ok((process, input))
    }

    fn adopt(command: &mut Command) -> Result<Self> {
        command.process_group(REAPER.group_leader.id().cast_signed());
        let child = command.spawn().with_context(|| format!("cannot run {:?}", command.get_program()))?;
        Ok(Self { child })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn take_stdout(&mut self) -> Option<ChildStdout> {
        self.child.stdout.take()
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once the child is reaped, its id may name another process.
        if self.exit_status()?.is_none() {
            kill(Pid::from_raw(self.id().cast_signed()), signal)?;
        }
        Ok(())
    }

    pub fn exit_status(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }

    pub fn wait(&mut self) -> Result<ExitStatus> {
        wait_for("a process to exit", || self.exit_status())
    }

    /// Of all its threads, in user and kernel mode.
    pub fn cpu_time(&self) -> Result<Duration> {
        Ok(clock_getcpuclockid(Pid::from_raw(self.id().cast_signed()))?.now()?.into())
    }

    /// The most memory that it has held so far, in bytes. `None` once it has exited, and without Linux's `/proc`.
    pub fn peak_rss(&self) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.id())).ok()?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
        Some(line.trim().strip_suffix(" kB")?.parse::<u64>().ok()? * 1024)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
