//! A backup file with a recent checkpoint of each stream, and a list of the streams that have such a file.
//!
//! Each file begins with a checksum. A new version is synced to disk before it is renamed over the old one, so a power
//! cut leaves one of the two intact. sled gives no such guarantee for a large value.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::xxh3_64;

pub const DIRECTORY: &str = "backup";
pub const LIST_FILE: &str = "streams";
const SUFFIX: &str = ".checkpoint";

pub struct Backups {
    directory: PathBuf,
    list_file: PathBuf,
    /// What the files hold.
    entries: Entries,
    listed: BTreeSet<String>,
}

impl Backups {
    pub fn in_directory(state_directory: &Path) -> Self {
        let (directory, list_file) = (state_directory.join(DIRECTORY), state_directory.join(LIST_FILE));
        Self { directory, list_file, entries: Entries::new(), listed: BTreeSet::new() }
    }

    /// For a state directory that has never been used.
    pub fn begin_list(&self) -> io::Result<()> {
        write_checked(&self.list_file, &[])
    }

    pub fn entries(&self) -> &Entries {
        &self.entries
    }

    /// Returns the streams that have had a backup, or `None` if neither the list nor a file tells of any.
    pub fn read(&mut self) -> io::Result<Option<BTreeSet<String>>> {
        let list = read_checked(&self.list_file)?;
        self.listed = list
            .iter()
            .flat_map(|list| str::from_utf8(list))
            .flat_map(str::lines)
            .map(str::to_owned)
            .collect();
        let mut names = self.listed.clone();
        for file in
            self.directory.is_dir().then(|| fs::read_dir(&self.directory)).transpose()?.into_iter().flatten()
        {
            let file = file?.file_name();
            let Some(name) = file.to_str().and_then(|file| file.strip_suffix(SUFFIX)) else { continue };
            names.insert(name.to_owned());
            self.entries.extend(read_checked(&self.path(name))?.map(|bytes| (name.to_owned(), bytes)));
        }
        Ok((list.is_some() || !names.is_empty()).then_some(names))
    }

    /// Writes the checkpoints that have changed, or whose file is gone.
    pub fn write(&mut self, entries: &Entries) -> io::Result<()> {
        for (name, bytes) in entries {
            let path = self.path(name);
            if self.entries.get(name) != Some(bytes) || !path.exists() {
                fs::create_dir_all(&self.directory)?;
                write_checked(&path, bytes)?;
                self.entries.insert(name.clone(), bytes.clone());
            }
            if self.listed.insert(name.clone()) || !self.list_file.exists() {
                let lines = String::from_iter(self.listed.iter().flat_map(|name| [name, "\n"]));
                write_checked(&self.list_file, lines.as_bytes())?;
            }
        }
        Ok(())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.directory.join(format!("{name}{SUFFIX}"))
    }
}

/// `None` if the file is missing or damaged.
fn read_checked(path: &Path) -> io::Result<Option<Vec<u8>>> {
    let file = if path.try_exists()? { fs::read(path)? } else { Vec::new() };
    let parts = file.split_at_checked(checksum(&[]).len());
    Ok(parts.filter(|(sum, bytes)| *sum == checksum(bytes).as_bytes()).map(|(_, bytes)| bytes.to_vec()))
}

fn write_checked(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let unfinished = path.with_extension("unfinished");
    let mut file = File::create(&unfinished)?;
    file.write_all(&[checksum(bytes).as_bytes(), bytes].concat())?;
    file.sync_all()?;
    fs::rename(unfinished, path)?;
    path.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())
}

fn checksum(bytes: &[u8]) -> String {
    format!("{:016x}\n", xxh3_64(bytes))
}

/// Encoded checkpoints, by the name of the stream.
pub type Entries = BTreeMap<String, Vec<u8>>;
