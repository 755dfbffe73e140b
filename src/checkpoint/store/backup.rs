//! A file for each stream with a recent checkpoint of it: a checksum in hex, a space, and the checkpoint.
//!
//! Unlike sled's files, each is synced to disk before it replaces the last, whatever its size.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

use super::Entries;

pub const FOLDER: &str = "backup";
const SUFFIX: &str = ".checkpoint";

pub struct Backups {
    folder: PathBuf,
    /// What the files hold.
    entries: Entries,
}

impl Backups {
    pub fn in_folder(state_folder: &Path) -> Self {
        Self { folder: state_folder.join(FOLDER), entries: Entries::new() }
    }

    pub fn has_folder(&self) -> io::Result<bool> {
        self.folder.try_exists()
    }

    pub fn create_folder(&self) -> io::Result<()> {
        fs::create_dir_all(&self.folder)
    }

    pub fn entries(&self) -> &Entries {
        &self.entries
    }

    /// Returns the names of the streams whose file is damaged.
    pub fn read(&mut self) -> io::Result<BTreeSet<String>> {
        let mut damaged = BTreeSet::new();
        if !self.has_folder()? {
            return Ok(damaged);
        }
        for file in fs::read_dir(&self.folder)? {
            let file = file?.file_name();
            let Some(name) = file.to_str().and_then(|file| file.strip_suffix(SUFFIX)) else { continue };
            match fs::read(self.path(name))?.split_at_checked(checksum(&[]).len()) {
                Some((sum, bytes)) if sum == checksum(bytes).as_bytes() => {
                    self.entries.insert(name.to_owned(), bytes.to_vec());
                }
                _ => drop(damaged.insert(name.to_owned())),
            }
        }
        Ok(damaged)
    }

    /// Writes those that have changed, or whose file is gone.
    pub fn write(&mut self, entries: &Entries) -> io::Result<()> {
        for (name, bytes) in entries {
            let path = self.path(name);
            if self.entries.get(name) == Some(bytes) && path.exists() {
                continue;
            }
            self.create_folder()?;
            let unfinished = self.folder.join("unfinished");
            let mut file = File::create(&unfinished)?;
            file.write_all(&[checksum(bytes).as_bytes(), bytes].concat())?;
            file.sync_all()?;
            fs::rename(unfinished, path)?;
            File::open(&self.folder)?.sync_all()?;
            self.entries.insert(name.clone(), bytes.clone());
        }
        Ok(())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}{SUFFIX}"))
    }
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:016x} ", xxh3_64(bytes))
}
