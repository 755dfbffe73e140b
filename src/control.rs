//! A socket in the state directory. sled admits one process, so other commands ask the daemon that holds the directory.
//!
//! A connection carries one request and one reply, each a line of JSON.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;
use tracing::{info, warn};

use crate::code::Code;
use crate::event::Pattern;
use crate::failure::{Failure, Result};
use crate::matcher::MatchExpression;
use crate::pipeline::{self, RepairRequest};
use crate::runtime::until_accepted;
use crate::snapshot::SnapshotRequest;
use crate::state::{Checkpoint, Repair, SnapshotPurpose};
use crate::status::{Status, StatusMonitor};
use crate::telemetry::Progress;

/// A checkpoint with many running snapshots can take megabytes.
const MAX_LINE_BYTES: u64 = 64 << 20;
const REBIND_INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(5);
/// The daemon lists the collections, and saves a checkpoint, before it confirms a snapshot. To stop may take as long.
const LONG_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "camelCase")]
enum Request {
    Checkpoint,
    Drain,
    Repair {
        stream: String,
        repair: Repair,
    },
    Snapshot {
        patterns: Vec<Pattern>,
    },
    /// It is a request of its own, so that a daemon that does not know it cannot take it for one without a filter.
    SnapshotWhere {
        patterns: Vec<Pattern>,
        filter: MatchExpression,
    },
    Status,
}

#[derive(Serialize, Deserialize)]
pub struct CheckpointReply {
    pub name: String,
    pub checkpoint: Option<Checkpoint>,
}

#[derive(Clone)]
struct Daemon {
    name: String,
    progress: Arc<Progress>,
    monitor: StatusMonitor,
    requests: mpsc::Sender<pipeline::Request>,
    stop: Arc<dyn Fn() + Send + Sync>,
}

/// The caller holds the directory's lock, so a socket that is found there belongs to a dead daemon.
pub fn serve(
    state_dir: &Path,
    name: &str,
    progress: &Arc<Progress>,
    monitor: StatusMonitor,
    stop: impl Fn() + Send + Sync + 'static,
) -> mpsc::Receiver<pipeline::Request> {
    let (requests, receiver) = mpsc::channel(1);
    let daemon = Daemon {
        name: name.to_owned(),
        progress: Arc::clone(progress),
        monitor,
        requests,
        stop: Arc::new(stop),
    };
    let path = socket_path(state_dir);
    match listen(&path) {
        Ok(listener) => drop(tokio::spawn(daemon.keep_answering(listener, path))),
        Err(error) => warn!(
            code = %Code::ControlSocketFailed,
            "cannot listen on {}: {error}; the commands that ask a running daemon will not work during this run",
            path.display()
        ),
    }
    receiver
}

pub async fn ask_for_checkpoint(state_dir: &Path) -> io::Result<CheckpointReply> {
    timeout(TIMEOUT, ask(state_dir, &Request::Checkpoint)).await?
}

pub async fn ask_for_status(state_dir: &Path) -> io::Result<Status> {
    timeout(StatusMonitor::TIMEOUT + TIMEOUT, ask(state_dir, &Request::Status)).await?
}

pub async fn ask_for_snapshot(
    state_dir: &Path,
    patterns: Vec<Pattern>,
    filter: Option<MatchExpression>,
) -> io::Result<Result<usize>> {
    let request = match filter {
        Some(filter) => Request::SnapshotWhere { patterns, filter },
        None => Request::Snapshot { patterns },
    };
    timeout(LONG_TIMEOUT + TIMEOUT, ask(state_dir, &request)).await?
}

pub async fn ask_for_repair(state_dir: &Path, stream: String, repair: Repair) -> io::Result<Result<usize>> {
    timeout(LONG_TIMEOUT + TIMEOUT, ask(state_dir, &Request::Repair { stream, repair })).await?
}

/// Returns once the daemon has exited, which closes the connection.
pub async fn drain(state_dir: &Path) -> io::Result<()> {
    let mut stream = UnixStream::connect(socket_path(state_dir)).await?;
    write_line(&mut stream, &Request::Drain).await?;
    timeout(TIMEOUT, read_line::<()>(&mut stream)).await??;
    timeout(LONG_TIMEOUT, stream.read(&mut [0])).await?.map(drop)
}

pub fn unanswered(state_dir: &Path, error: &io::Error) -> Failure {
    // A relative path starts at the working directory, which is easily not the daemon's.
    let directory = std::path::absolute(state_dir).unwrap_or_else(|_| state_dir.to_owned());
    Failure::fatal(
        Code::DaemonUnreachable,
        format!("no daemon answers in the state directory {}: {error}", directory.display()),
        "give the --state-dir of a running `optail run`, as the user who runs it",
    )
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    drop(fs::remove_file(path));
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

async fn ask<T: DeserializeOwned>(state_dir: &Path, request: &Request) -> io::Result<T> {
    let mut stream = UnixStream::connect(socket_path(state_dir)).await?;
    write_line(&mut stream, request).await?;
    read_line(&mut stream).await
}

impl Daemon {
    async fn keep_answering(self, mut listener: UnixListener, path: PathBuf) {
        loop {
            match timeout(REBIND_INTERVAL, until_accepted(|| listener.accept())).await {
                Ok((stream, _)) => drop(tokio::spawn(self.clone().answer(stream))),
                // The state directory was deleted. Listening fails until the store has created it again.
                Err(_) if !path.exists() => listener = listen(&path).unwrap_or(listener),
                Err(_) => {}
            }
        }
    }

    async fn answer(self, mut stream: UnixStream) -> io::Result<()> {
        match timeout(TIMEOUT, read_line(&mut stream)).await?? {
            Request::Checkpoint => {
                let reply = CheckpointReply { name: self.name, checkpoint: self.progress.checkpoint() };
                write_line(&mut stream, &reply).await
            }
            Request::Drain => {
                write_line(&mut stream, &()).await?;
                (self.stop)();
                // Only the end of the process closes the connection, so the state directory is unlocked when the client
                // sees that.
                std::mem::forget(stream);
                Ok(())
            }
            Request::Repair { stream: name, repair } => {
                write_line(&mut stream, &self.repair(&name, repair).await).await
            }
            Request::Snapshot { patterns } => {
                write_line(&mut stream, &self.snapshot(patterns, SnapshotPurpose::Whole).await).await
            }
            Request::SnapshotWhere { patterns, filter } => {
                write_line(&mut stream, &self.snapshot(patterns, SnapshotPurpose::Only(filter)).await).await
            }
            Request::Status => write_line(&mut stream, &*self.monitor.fresh().await).await,
        }
    }

    async fn snapshot(&self, patterns: Vec<Pattern>, purpose: SnapshotPurpose) -> Result<usize> {
        self.pass_on(|reply| pipeline::Request::Snapshot(SnapshotRequest { patterns, purpose, reply })).await
    }

    async fn repair(&self, stream: &str, repair: Repair) -> Result<usize> {
        if stream != self.name {
            let cause = format!(
                "the daemon in this state directory runs the stream {:?}, and not {stream:?}",
                self.name
            );
            return Err(Failure::usage(
                Code::StreamNameMismatch,
                cause,
                "give the --state-dir of that stream's daemon",
            ));
        }
        let name = repair.collection.clone();
        let keys = self.pass_on(|reply| pipeline::Request::Repair(RepairRequest { repair, reply })).await?;
        info!(code = %Code::RepairRequested, ns = name, keys, "a repair of {name:?} was requested; keys: {keys}");
        Ok(keys)
    }

    async fn pass_on(
        &self,
        request: impl FnOnce(oneshot::Sender<Result<usize>>) -> pipeline::Request,
    ) -> Result<usize> {
        let (reply, outcome) = oneshot::channel();
        let exchange = async {
            self.requests.send(request(reply)).await.ok()?;
            outcome.await.ok()
        };
        timeout(LONG_TIMEOUT, exchange).await.ok().flatten().unwrap_or_else(|| {
            Err(Failure::transient(
                Code::DaemonBusy,
                "the daemon has not confirmed the request: it is stopping, or is waiting for its output or for MongoDB",
                "see its log; ask again unless the log has the code `snapshot-requested`",
            ))
        })
    }
}

async fn read_line<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut line = String::new();
    if BufReader::new(stream.take(MAX_LINE_BYTES)).read_line(&mut line).await? == 0 {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it is stopping"));
    }
    Ok(serde_json::from_str(&line)?)
}

async fn write_line(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes()).await
}

fn socket_path(state_dir: &Path) -> PathBuf {
    state_dir.join("control.sock")
}
