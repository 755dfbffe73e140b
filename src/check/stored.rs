//! The state folder, and the checkpoint in it.

use std::path::Path;
use std::{fs, io};

use nix::unistd::{AccessFlags, access};

use super::Report;
use crate::admin::control;
use crate::checkpoint::{Checkpoint, OpenError, Store};
use crate::config::Settings;
use crate::failure::{Failure, Result};

/// Returns what it holds, if it can be read.
pub async fn examine_folder(settings: &Settings, report: &mut Report) -> Option<Option<Checkpoint>> {
    let folder = &settings.state_dir;
    report.require(check_writable(folder).map_err(|error| unusable(folder, &error)))?;
    let (checkpoint, has_daemon) = report.require(local_checkpoint(settings).await)?;
    let state = match (&checkpoint, has_daemon) {
        (_, true) => "is in use by this stream's running daemon",
        (Some(_), _) => "holds a checkpoint of this stream",
        (None, _) if folder.exists() => "holds no checkpoint of this stream",
        (None, _) => "can be created",
    };
    report.ok(&format!("the state folder {} {state}", folder.display()));
    Some(checkpoint)
}

/// Also returns whether it came from a running daemon.
async fn local_checkpoint(Settings { name, state_dir, .. }: &Settings) -> Result<(Option<Checkpoint>, bool)> {
    match control::ask_for_checkpoint(state_dir).await {
        Ok(reply) if reply.name == *name => return Ok((reply.checkpoint, true)),
        Ok(_) => return Err(OpenError::InUse(state_dir.clone()).into()),
        // A daemon that is frozen still holds the folder.
        Err(error) if error.kind() == io::ErrorKind::TimedOut => {
            return Err(OpenError::InUse(state_dir.clone()).into());
        }
        Err(_) if !state_dir.join("sled").exists() => return Ok((None, false)),
        Err(_) => {}
    }
    // To open the store would write to it, and its lock would keep out a daemon that is starting.
    let copy = tempfile::tempdir()
        .and_then(|copy| copy_folder(&state_dir.join("sled"), &copy.path().join("sled")).map(|()| copy));
    let copy = copy.map_err(|error| {
        Failure::lasting(
            format!("cannot read a temporary copy of the state folder {}: {error}", state_dir.display()),
            "run this check as the daemon's user, with TMPDIR naming a folder that it may write to",
        )
    })?;
    let loaded = Store::open(copy.path()).map_err(Failure::from).and_then(|store| store.load(name));
    let [copy, original] = [copy.path(), state_dir].map(|path| path.display().to_string());
    loaded
        .map(|checkpoint| (checkpoint, false))
        .map_err(|failure| Failure { cause: failure.cause.replace(&copy, &original), ..failure })
}

fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if entry.file_type()?.is_dir() {
            copy_folder(&from, &to)?;
        } else {
            fs::copy(from, to)?;
        }
    }
    Ok(())
}

/// Of the folder, or of the one in which it would be created.
fn check_writable(folder: &Path) -> io::Result<()> {
    for place in std::path::absolute(folder)?.ancestors() {
        match fs::metadata(place) {
            Ok(found) if found.is_dir() => return Ok(access(place, AccessFlags::W_OK | AccessFlags::X_OK)?),
            Ok(_) => return Err(io::ErrorKind::NotADirectory.into()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            Err(error) => return Err(error),
        }
    }
    Err(io::ErrorKind::NotFound.into())
}

fn unusable(folder: &Path, error: &io::Error) -> Failure {
    Failure::lasting(
        format!("cannot use the state folder {}: {error}", folder.display()),
        "give --state-dir a folder that optail may write to",
    )
}
