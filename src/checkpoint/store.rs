//! The state folder: one sled database, used by one process at a time.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use super::Checkpoint;
use crate::failure::{Failure, Result};

const KEY_PREFIX: &str = "checkpoint/";

pub struct Store {
    db: sled::Db,
    folder: PathBuf,
    /// Taken before sled is touched, because opening may repair files. The system frees it however we end.
    _lock: File,
}

#[derive(Debug)]
pub enum OpenError {
    InUse(PathBuf),
    Unusable(Failure),
}

impl From<OpenError> for Failure {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::InUse(folder) => Self::lasting(
                format!("another optail is using the state folder {}", folder.display()),
                "stop that one first; to run a second stream, give it its own --state-dir and --name",
            ),
            OpenError::Unusable(failure) => failure,
        }
    }
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self, OpenError> {
        let unusable = |error: &dyn fmt::Display| OpenError::Unusable(unusable(folder, error));
        DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(|error| unusable(&error))?;
        let lock = File::create(folder.join("lock")).map_err(|error| unusable(&error))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(OpenError::InUse(folder.to_owned())),
            Err(TryLockError::Error(error)) => return Err(unusable(&error)),
        }
        let path = folder.join("sled");
        remove_torn_files(&path).map_err(|error| unusable(&error))?;
        let db = sled::Config::new()
            .path(path)
            .cache_capacity(1 << 20)
            .open()
            .map_err(|error| unusable(&error))?;
        Ok(Self { db, folder: folder.to_owned(), _lock: lock })
    }

    /// Reads a temporary copy: sled writes to what it opens, and the lock would turn away a daemon that is starting.
    /// Returns the stream's checkpoint, and the names of all that have one.
    pub fn peek(folder: &Path, name: &str) -> Result<(Option<Checkpoint>, Vec<String>)> {
        let unreadable = |error: io::Error| {
            Failure::lasting(
                format!("cannot read a temporary copy of the state folder {}: {error}", folder.display()),
                "run this as the daemon's user, with TMPDIR naming a folder that it may write to",
            )
        };
        if !folder.join("sled").try_exists().map_err(unreadable)? {
            return Ok((None, Vec::new()));
        }
        let copy = tempfile::tempdir().map_err(unreadable)?;
        copy_folder(&folder.join("sled"), &copy.path().join("sled")).map_err(unreadable)?;
        let store = Self { folder: folder.to_owned(), ..Self::open(copy.path())? };
        Ok((store.load(name)?, store.names()?))
    }

    pub fn load(&self, name: &str) -> Result<Option<Checkpoint>> {
        let stored =
            self.db.get(format!("{KEY_PREFIX}{name}")).map_err(|error| unusable(&self.folder, &error))?;
        stored.map(|bytes| Checkpoint::decode(&bytes, &self.folder.display().to_string())).transpose()
    }

    /// Outlasts a kill at once, and a power cut after sled's next background sync. To fall behind only repeats.
    pub fn save(&self, name: &str, checkpoint: &Checkpoint) -> Result<()> {
        let saved =
            self.db.insert(format!("{KEY_PREFIX}{name}"), checkpoint.encode()).and_then(|_| self.db.flush());
        saved.map(drop).map_err(|error| unusable(&self.folder, &error))
    }

    /// The names of the streams that have a checkpoint here.
    pub fn names(&self) -> Result<Vec<String>> {
        let name = |key: sled::IVec| String::from_utf8_lossy(&key[KEY_PREFIX.len()..]).into_owned();
        let names: sled::Result<_> =
            self.db.scan_prefix(KEY_PREFIX).keys().map(|key| key.map(name)).collect();
        names.map_err(|error| unusable(&self.folder, &error))
    }
}

fn copy_folder(from: &Path, to: &Path) -> io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let (from, to) = (entry.path(), to.join(entry.file_name()));
        if entry.file_type()?.is_dir() { copy_folder(&from, &to) } else { fs::copy(from, to).map(drop) }?;
    }
    Ok(())
}

/// A kill while sled opens can leave two half-written files, each of which it would then take for damage.
fn remove_torn_files(sled: &Path) -> io::Result<()> {
    if !sled.exists() {
        return Ok(());
    }
    // `conf` is written in place, before `db` is made.
    let never_opened = !sled.join("db").try_exists()?;
    for file in fs::read_dir(sled)? {
        let path = file?.path();
        let unfinished_snapshot = path.extension().is_some_and(|extension| extension == "generating");
        if unfinished_snapshot || (never_opened && path.ends_with("conf")) {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

fn unusable(folder: &Path, error: &dyn fmt::Display) -> Failure {
    Failure::lasting(
        format!("cannot use the state folder {}: {error}", folder.display()),
        "give --state-dir a folder that optail may write to, on a disk with room",
    )
}
