//! The schemas of a stream's rows, in its state directory: one line of JSON for each change.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::database::is_still_at;
use crate::code::Code;
use crate::failure::{Failure, Result, Severity};
use crate::format::row::RowSchema;

const DIRECTORY: &str = "schemas";

#[derive(Serialize, Deserialize)]
struct Line {
    topic: String,
    /// Whether it has only the columns that follow those of the topic's earlier lines. Otherwise it replaces them.
    adds: bool,
    #[serde(flatten)]
    schema: RowSchema,
}

/// The methods block. A pool's tasks each have one of these for the same file, so each use locks it.
pub struct SchemaFile {
    path: PathBuf,
}

impl SchemaFile {
    pub fn new(state_dir: &Path, stream: &str) -> Self {
        Self { path: state_dir.join(DIRECTORY).join(format!("{stream}.jsonl")) }
    }

    /// By topic.
    pub fn read(&self) -> Result<BTreeMap<String, RowSchema>> {
        let text = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            opened => opened.and_then(|mut file| file.lock_shared().and_then(|()| whole_lines(&mut file))),
        };
        let text = text.map_err(|error| self.unusable(&error))?;
        let mut schemas = BTreeMap::<String, RowSchema>::new();
        for line in serde_json::Deserializer::from_slice(&text).into_iter() {
            let Line { topic, adds, schema } = line.map_err(|error| self.corrupt(&error))?;
            match schemas.get_mut(&topic).filter(|_| adds) {
                Some(earlier) => earlier.extend(&schema.columns),
                None => drop(schemas.insert(topic, schema)),
            }
        }
        Ok(schemas)
    }

    /// Returns once the change from the `earlier` schema outlasts a power cut.
    pub fn append(&self, topic: &str, earlier: Option<&RowSchema>, schema: &RowSchema) -> Result<()> {
        let added = earlier
            .filter(|it| it.ids == schema.ids)
            .and_then(|it| schema.columns.strip_prefix(&it.columns[..]));
        let schema = RowSchema { ids: schema.ids, columns: added.unwrap_or(&schema.columns).to_vec() };
        let line = serde_json::json!(Line { topic: topic.to_owned(), adds: added.is_some(), schema });
        let append = || {
            let mut file = open_to_append(&self.path)?;
            file.write_all(format!("{line}\n").as_bytes())?;
            file.sync_all()
        };
        append().map_err(|error| self.unusable(&error))
    }

    /// From then on, the state directory can [restore](OpenSchemaFiles) it.
    pub fn create(&self) -> Result<()> {
        open_to_append(&self.path).map(drop).map_err(|error| self.unusable(&error))
    }

    pub fn remove(&self) -> Result<()> {
        fs::remove_file(&self.path).map_err(|error| self.unusable(&error))
    }

    fn corrupt(&self, error: &serde_json::Error) -> Failure {
        Failure::new(
            Code::SchemaCorrupt,
            Severity::Corrupt,
            format!("the schemas in {} cannot be read: {error}", self.path.display()),
            "restore the file. Or delete it, and let the columns be chosen anew, which may change their types",
        )
    }

    fn unusable(&self, error: &io::Error) -> Failure {
        Failure::fatal(
            Code::StateDirectoryUnusable,
            format!("cannot use {}: {error}", self.path.display()),
            "run this as the daemon's user, with a --state-dir on a disk with room",
        )
    }
}

/// Keeps the schema files of a state directory open, so that they can still be read after that has been deleted.
#[derive(Default)]
pub struct OpenSchemaFiles(BTreeMap<PathBuf, File>);

impl OpenSchemaFiles {
    /// Opens the files that are there now. A directory that cannot be listed has been deleted, or has none.
    pub fn update(&mut self, state_dir: &Path) {
        let paths =
            fs::read_dir(state_dir.join(DIRECTORY)).into_iter().flatten().flatten().map(|it| it.path());
        self.0.extend(paths.filter_map(|path| File::open(&path).ok().map(|file| (path, file))));
    }

    /// Puts the lines of each deleted file before any that have been written since.
    pub fn restore(&mut self) -> io::Result<()> {
        for (path, deleted) in self.0.iter_mut().filter(|(path, file)| !is_still_at(file, path)) {
            let mut file = open_to_append(path)?;
            let lines = [whole_lines(deleted)?, whole_lines(&mut file)?].concat();
            file.set_len(0)?;
            file.write_all(&lines)?;
            file.sync_all()?;
        }
        Ok(())
    }
}

/// The file is locked, exists durably, and ends with a whole line.
fn open_to_append(path: &Path) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(path.parent().unwrap_or(path))?;
    let mut file = File::options().create(true).read(true).append(true).open(path)?;
    file.lock()?;
    let mut last_byte = *b"\n";
    match file.metadata()?.len().checked_sub(1) {
        Some(last) => file.read_exact_at(&mut last_byte, last)?,
        None => {
            path.ancestors().skip(1).take(2).try_for_each(|directory| File::open(directory)?.sync_all())?
        }
    }
    if last_byte != *b"\n" {
        let length = whole_lines(&mut file)?.len();
        file.set_len(length as u64)?;
    }
    Ok(file)
}

/// A crash can cut the last line. No row was written under that schema, so it is left out.
fn whole_lines(file: &mut File) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut text)?;
    text.truncate(text.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1));
    Ok(text)
}
