//! The sled database in the state directory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::backup::Entries;

pub const DIRECTORY: &str = "sled";
const DAMAGED_DIRECTORY: &str = "sled.damaged";
const KEY_PREFIX: &str = "checkpoint/";

pub struct Database {
    db: sled::Db,
    /// sled's log, which is held open to tell it from a later file of the same name.
    log: (File, PathBuf),
}

impl Database {
    /// Opens the database and reads all of its checkpoints. `None` if it is missing or damaged.
    pub fn open(state_directory: &Path) -> io::Result<Option<(Self, Entries)>> {
        let directory = state_directory.join(DIRECTORY);
        if !directory.is_dir() || !directory.join("db").try_exists()? {
            return Ok(None);
        }
        remove_unfinished_snapshots(&directory)?;
        let read = || -> sled::Result<_> {
            let database = Self::create(&directory)?;
            let entry = |(key, value): (sled::IVec, sled::IVec)| {
                (String::from_utf8_lossy(&key[KEY_PREFIX.len()..]).into_owned(), value.to_vec())
            };
            let entries = database.db.scan_prefix(KEY_PREFIX).map(|it| it.map(entry));
            Ok((database, entries.collect::<sled::Result<_>>()?))
        };
        // sled panics at some kinds of damage.
        match std::panic::catch_unwind(read) {
            Ok(Ok(opened)) => Ok(Some(opened)),
            Ok(Err(sled::Error::Io(error))) if is_system_error(&error) => Err(error),
            Ok(Err(_)) | Err(_) => Ok(None),
        }
    }

    /// Creates a database with these checkpoints, in place of the existing one. The first database that is replaced is
    /// kept for manual recovery, since a directory without backups has no other trace of its checkpoint.
    pub fn replace(state_directory: &Path, entries: &Entries) -> io::Result<Self> {
        let (directory, kept) = (state_directory.join(DIRECTORY), state_directory.join(DAMAGED_DIRECTORY));
        match (directory.try_exists()?, kept.try_exists()?) {
            (false, _) => {}
            (true, false) => fs::rename(&directory, kept)?,
            (true, true) => fs::remove_dir_all(&directory)?,
        }
        let database = Self::create(&directory)?;
        entries.iter().try_for_each(|(name, bytes)| database.save(name, bytes))?;
        Ok(database)
    }

    fn create(directory: &Path) -> sled::Result<Self> {
        let db = sled::Config::new().path(directory).cache_capacity(1 << 20).open()?;
        let log = directory.join("db");
        Ok(Self { db, log: (File::open(&log)?, log) })
    }

    pub fn save(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.db.insert(format!("{KEY_PREFIX}{name}"), bytes)?;
        Ok(self.db.flush().map(drop)?)
    }

    pub fn is_in_place(&self) -> bool {
        is_still_at(&self.log.0, &self.log.1)
    }
}

/// Whether the error is one such as a full disk or a missing permission, which says nothing about the files' contents.
fn is_system_error(error: &io::Error) -> bool {
    use io::ErrorKind::{InvalidData, InvalidInput, IsADirectory, NotADirectory, NotFound, UnexpectedEof};
    !matches!(
        error.kind(),
        InvalidData | InvalidInput | IsADirectory | NotADirectory | NotFound | UnexpectedEof
    )
}

/// A kill while sled opens can leave half of one of sled's own snapshot files, which sled would then take for damage.
fn remove_unfinished_snapshots(directory: &Path) -> io::Result<()> {
    for file in fs::read_dir(directory)? {
        let path = file?.path();
        if path.extension().is_some_and(|extension| extension == "generating") {
            fs::remove_file(path)?;
        }
    }
    Ok(())
}

pub fn is_still_at(file: &File, path: &Path) -> bool {
    let identity = |found: io::Result<fs::Metadata>| found.ok().map(|found| (found.dev(), found.ino()));
    identity(fs::metadata(path)).is_some_and(|there| Some(there) == identity(file.metadata()))
}
