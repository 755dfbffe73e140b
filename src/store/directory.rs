//! The state directory: a sled database and a backup of each checkpoint in it, used by one process at a time.
//!
//! Invariant: a stream that has had a checkpoint is never taken for a new stream. sled silently treats a damaged log as
//! one that ends at the damage. So when sled has no checkpoint for a stream, that is believed only if the directory's
//! list of streams is intact and lacks the stream too. Otherwise the backup is used. Any checkpoint that was once saved
//! is safe to resume from, because an older position only repeats events.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File, TryLockError};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fmt, io};

use tracing::warn;

use super::backup::{self, Backups, Entries};
use super::checkpoint_store::CheckpointStore;
use super::database::{self, Database, is_still_at};
use super::schema_file::OpenSchemaFiles;
use crate::code::Code;
use crate::failure::{Failure, Result, Severity};
use crate::runtime::locked;
use crate::state::Checkpoint;

const LOCK_FILE: &str = "lock";

pub struct StateDirectory {
    directory: PathBuf,
    state: Mutex<State>,
    /// The backups have a lock of their own, so that no save waits for a sync to disk.
    backups: Mutex<Backups>,
    /// The streams that had a checkpoint here before. `None` if damage has left no sign of which did.
    known: Option<BTreeSet<String>>,
}

struct State {
    entries: Entries,
    database: Database,
    schemas: OpenSchemaFiles,
    /// The lock is taken before sled is opened, because opening may repair files. The system releases it however the
    /// process ends.
    lock: File,
}

#[derive(Debug)]
pub enum OpenError {
    InUse(PathBuf),
    Unusable(Failure),
}

impl From<OpenError> for Failure {
    fn from(error: OpenError) -> Self {
        match error {
            OpenError::InUse(directory) => Self::fatal(
                Code::StateDirectoryLocked,
                format!("another optail is using the state directory {}", directory.display()),
                "stop that one first; to run a second stream, give it its own --state-dir and --name",
            ),
            OpenError::Unusable(failure) => failure,
        }
    }
}

impl StateDirectory {
    pub fn open(directory: &Path) -> Result<Self, OpenError> {
        Self::open_at(directory, directory)
    }

    /// Opens the files in `place`, while messages name `directory`. The two differ for a temporary copy.
    fn open_at(place: &Path, directory: &Path) -> Result<Self, OpenError> {
        let unusable = |error: io::Error| OpenError::Unusable(unusable(directory, &error));
        create_directory(place).map_err(unusable)?;
        let mut backups = Backups::in_directory(place);
        if present_parts(place).map_err(unusable)?.is_empty() {
            backups.begin_list().map_err(unusable)?;
        }
        let lock = lock(place)?;

        let listed = backups.read().map_err(unusable)?;
        let (database, mut entries) = Database::open(place).map_err(unusable)?.unzip();
        let entries = entries.get_or_insert_default();
        let mut restored = backups.entries().clone();
        restored.retain(|name, backup| entries.get(name).is_none_or(|stored| is_behind(stored, backup)));
        for name in restored.keys() {
            warn!(
                code = %Code::CheckpointRestored,
                stream = name,
                "the database in {} is damaged; the checkpoint of {name:?} is taken from its backup",
                directory.display()
            );
        }
        let is_unused = listed.as_ref().is_some_and(BTreeSet::is_empty);
        let database = database.filter(|_| restored.is_empty() && (is_unused || !entries.is_empty()));
        entries.extend(restored);
        let database = database.map_or_else(|| Database::replace(place, entries), Ok).map_err(unusable)?;
        backups.write(entries).map_err(unusable)?;
        Ok(Self {
            directory: directory.to_owned(),
            // An older release kept no list of streams. Its directory is trusted if sled has any checkpoint.
            known: listed.or_else(|| (!entries.is_empty()).then(BTreeSet::new)),
            state: Mutex::new(State {
                entries: std::mem::take(entries),
                database,
                schemas: Default::default(),
                lock,
            }),
            backups: Mutex::new(backups),
        })
    }

    /// Reads a temporary copy: sled writes to what it opens, and the lock would turn away a daemon that is starting.
    /// Returns the stream's checkpoint, and the names of all that have one.
    pub fn peek(directory: &Path, name: &str) -> Result<(Option<Checkpoint>, Vec<String>)> {
        let unreadable = |error: io::Error| {
            Failure::fatal(
                Code::TemporaryFileFailed,
                format!(
                    "cannot read a temporary copy of the state directory {}: {error}",
                    directory.display()
                ),
                "run this as the daemon's user, with TMPDIR naming a directory that it may write to",
            )
        };
        let parts = present_parts(directory).map_err(unreadable)?;
        if parts.is_empty() {
            return Ok((None, Vec::new()));
        }
        let place = tempfile::tempdir().map_err(unreadable)?;
        for part in parts {
            copy_tree(&directory.join(part), &place.path().join(part)).map_err(unreadable)?;
        }
        let store = Self::open_at(place.path(), directory)?;
        Ok((store.load(name)?, store.names()))
    }

    /// Recreates the directory if it was deleted or replaced, and returns whether it was. Writes to a deleted file
    /// succeed, so only a check of the paths shows the loss.
    fn restore(&self, state: &mut State) -> Result<bool> {
        let (directory, unusable) = (&self.directory, |error: io::Error| unusable(&self.directory, &error));
        let has_lock = is_still_at(&state.lock, &directory.join(LOCK_FILE));
        if has_lock && state.database.is_in_place() {
            return Ok(false);
        }
        warn!(
            code = %Code::StateDirectoryReplaced,
            "the state directory {} has been deleted or replaced; saving the checkpoint there again",
            directory.display()
        );
        if !has_lock {
            create_directory(directory).map_err(unusable)?;
            state.lock = lock(directory)?;
        }
        state.database = Database::replace(directory, &state.entries).map_err(unusable)?;
        state.schemas.restore().map_err(unusable)?;
        Ok(true)
    }
}

impl CheckpointStore for StateDirectory {
    fn load(&self, name: &str) -> Result<Option<Checkpoint>> {
        let directory = self.directory.display().to_string();
        match (locked(&self.state).entries.get(name), &self.known) {
            (Some(bytes), _) => Checkpoint::decode(bytes, &directory).map(Some),
            (None, Some(names)) if !names.contains(name) => Ok(None),
            (None, _) => Err(Failure::new(
                Code::CheckpointCorrupt,
                Severity::Corrupt,
                format!(
                    "the state directory {directory} has been used, but is damaged: it has no checkpoint of {name:?} \
                     that can be read"
                ),
                "restore the directory; or run `optail checkpoint set POSITION` with the _id of the last event that was \
                 handled, or with `snapshot` to take a new snapshot; or, if the stream has never published \
                 anything, `optail checkpoint reset`",
            )),
        }
    }

    fn save(&self, name: &str, checkpoint: &Checkpoint) -> Result<()> {
        let (mut state, bytes) = (locked(&self.state), checkpoint.encode());
        let saved = state.database.save(name, &bytes);
        state.entries.insert(name.to_owned(), bytes);
        match saved {
            Err(_) if self.restore(&mut state)? => Ok(()),
            saved => saved.map_err(|error| unusable(&self.directory, &error)),
        }
    }

    fn sync(&self) -> Result<()> {
        let mut backups = locked(&self.backups);
        let entries = {
            let mut state = locked(&self.state);
            self.restore(&mut state)?;
            state.schemas.update(&self.directory);
            state.entries.clone()
        };
        backups.write(&entries).map_err(|error| unusable(&self.directory, &error))
    }

    fn names(&self) -> Vec<String> {
        locked(&self.state).entries.keys().cloned().collect()
    }
}

/// Whether the backup should replace the stored checkpoint. A checkpoint from a newer release is never replaced, so
/// that it is refused and kept.
fn is_behind(stored: &[u8], backup: &[u8]) -> bool {
    let rank = |checkpoint: Checkpoint| (checkpoint.moved_at, checkpoint.reached());
    match [stored, backup].map(|bytes| Checkpoint::decode(bytes, "")) {
        [Ok(stored), Ok(backup)] => rank(stored) < rank(backup),
        [Err(failure), _] => failure.severity == Severity::Corrupt && stored != backup,
        [Ok(_), Err(_)] => false,
    }
}

fn present_parts(directory: &Path) -> io::Result<Vec<&'static str>> {
    let mut parts = Vec::new();
    for part in [LOCK_FILE, database::DIRECTORY, backup::DIRECTORY, backup::LIST_FILE] {
        parts.extend(directory.join(part).try_exists()?.then_some(part));
    }
    Ok(parts)
}

fn create_directory(directory: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)
}

fn lock(directory: &Path) -> Result<File, OpenError> {
    let unusable = |error: io::Error| OpenError::Unusable(unusable(directory, &error));
    let file = File::create(directory.join(LOCK_FILE)).map_err(unusable)?;
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(OpenError::InUse(directory.to_owned())),
        Err(TryLockError::Error(error)) => Err(unusable(error)),
    }
}

pub(super) fn copy_tree(from: &Path, to: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return fs::copy(from, to).map(drop);
    }
    fs::create_dir(to)?;
    fs::read_dir(from)?.try_for_each(|entry| {
        let name = entry?.file_name();
        copy_tree(&from.join(&name), &to.join(name))
    })
}

fn unusable(directory: &Path, error: &dyn fmt::Display) -> Failure {
    Failure::fatal(
        Code::StateDirectoryUnusable,
        format!("cannot use the state directory {}: {error}", directory.display()),
        "give --state-dir a directory that optail may write to, on a disk with room",
    )
}
