//! What a daemon needs of its host: the state directory, the checkpoint in it, and the address of `--http`.

use std::path::Path;
use std::{fs, io};

use nix::unistd::{AccessFlags, access};

use super::Report;
use crate::code::Code;
use crate::config::Settings;
use crate::control;
use crate::failure::{Failure, Result, Severity};
use crate::state::Checkpoint;
use crate::status::http;
use crate::store::{OpenError, StateDirectory};

/// Returns the directory's checkpoint, or `None` after a failure has been reported. A corrupt checkpoint is left to the
/// caller, if Kafka may have one that is intact.
pub async fn examine_state_directory(
    settings: &Settings,
    report: &mut Report,
) -> Option<Result<Option<Checkpoint>>> {
    let directory = &settings.state_dir;
    report.require(check_writable(directory).map_err(|error| unusable(directory, &error)))?;
    let (checkpoint, has_daemon) = match local_checkpoint(settings).await {
        Err(corrupt) if corrupt.severity == Severity::Corrupt && settings.kafka.is_some() => {
            return Some(Err(corrupt));
        }
        found => report.require(found)?,
    };
    let state = match (&checkpoint, has_daemon) {
        (_, true) => "is in use by this stream's running daemon",
        (Some(_), _) => "holds a checkpoint of this stream",
        (None, _) if directory.exists() => "holds no checkpoint of this stream",
        (None, _) => "can be created",
    };
    report.ok(&format!("the state directory {} {state}", directory.display()));
    // A running daemon is itself listening on the address.
    if let Some(address) = settings.http.as_ref().filter(|_| !has_daemon)
        && report.require(http::listen(address).await).is_some()
    {
        report.ok(&format!("--http can listen on {address:?}"));
    }
    Some(Ok(checkpoint))
}

/// Returns the checkpoint, and whether it came from a running daemon.
async fn local_checkpoint(Settings { name, state_dir, .. }: &Settings) -> Result<(Option<Checkpoint>, bool)> {
    match control::ask_for_checkpoint(state_dir).await {
        Ok(reply) if reply.name == *name => Ok((reply.checkpoint, true)),
        Ok(_) => Err(OpenError::InUse(state_dir.clone()).into()),
        // A daemon that is frozen still holds the directory's lock.
        Err(error) if error.kind() == io::ErrorKind::TimedOut => {
            Err(OpenError::InUse(state_dir.clone()).into())
        }
        Err(_) => Ok((StateDirectory::peek(state_dir, name)?.0, false)),
    }
}

/// Checks the directory, or else the nearest ancestor that exists.
fn check_writable(directory: &Path) -> io::Result<()> {
    for ancestor in std::path::absolute(directory)?.ancestors() {
        match fs::metadata(ancestor) {
            Ok(found) if found.is_dir() => {
                return Ok(access(ancestor, AccessFlags::W_OK | AccessFlags::X_OK)?);
            }
            Ok(_) => return Err(io::ErrorKind::NotADirectory.into()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::ErrorKind::NotFound.into())
}

fn unusable(directory: &Path, error: &io::Error) -> Failure {
    Failure::fatal(
        Code::StateDirectoryUnusable,
        format!("cannot use the state directory {}: {error}", directory.display()),
        "give --state-dir a directory that optail may write to",
    )
}
