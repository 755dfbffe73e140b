//! A socket in the state folder. sled admits one process, so other commands ask the daemon that holds it.
//!
//! A connection carries one request and one reply, each a line of JSON.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;
use tracing::warn;

use super::Progress;
use crate::checkpoint::Checkpoint;

const MAX_LINE_BYTES: u64 = 1 << 20;
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "camelCase")]
enum Request {
    Checkpoint,
}

#[derive(Serialize, Deserialize)]
pub struct CheckpointReply {
    pub name: String,
    pub checkpoint: Option<Checkpoint>,
}

/// The caller holds the folder's lock, so a socket found there is a dead daemon's.
pub fn serve(state_dir: &Path, name: &str, progress: &Arc<Progress>) {
    let path = socket_path(state_dir);
    drop(fs::remove_file(&path));
    let bound = UnixListener::bind(&path);
    let listener = match bound
        .and_then(|listener| fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener))
    {
        Ok(listener) => listener,
        Err(error) => {
            return warn!(
                "cannot listen on {}: {error}; `optail checkpoint show` will not work during this run",
                path.display()
            );
        }
    };
    let (name, progress) = (name.to_owned(), Arc::clone(progress));
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let reply = CheckpointReply { name: name.clone(), checkpoint: progress.checkpoint() };
            tokio::spawn(timeout(PATIENCE, answer(stream, reply)));
        }
    });
}

pub async fn ask_for_checkpoint(state_dir: &Path) -> io::Result<CheckpointReply> {
    let exchange = async {
        let mut stream = UnixStream::connect(socket_path(state_dir)).await?;
        write_line(&mut stream, &Request::Checkpoint).await?;
        read_line(&mut stream).await
    };
    timeout(PATIENCE, exchange).await?
}

async fn answer(mut stream: UnixStream, reply: CheckpointReply) -> io::Result<()> {
    let Request::Checkpoint = read_line(&mut stream).await?;
    write_line(&mut stream, &reply).await
}

async fn read_line<T: serde::de::DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream.take(MAX_LINE_BYTES)).read_line(&mut line).await?;
    Ok(serde_json::from_str(&line)?)
}

async fn write_line(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(format!("{}\n", serde_json::to_string(message)?).as_bytes()).await
}

fn socket_path(state_dir: &Path) -> PathBuf {
    state_dir.join("control.sock")
}
