//! The schemas of a stream's rows, in its state directory: one line of JSON for each change, of which a topic's last counts.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::code::Code;
use crate::failure::{Failure, Result, Severity};
use crate::format::row::RowSchema;

#[derive(Serialize, Deserialize)]
struct Line {
    topic: String,
    #[serde(flatten)]
    schema: RowSchema,
}

/// The methods block. A pool's tasks each have one of these for the same file, so each use locks it.
pub struct SchemaFile {
    directory: PathBuf,
    path: PathBuf,
}

impl SchemaFile {
    pub fn new(state_dir: &Path, stream: &str) -> Self {
        let directory = state_dir.join("schemas");
        Self { path: directory.join(format!("{stream}.jsonl")), directory }
    }

    /// By topic.
    pub fn read(&self) -> Result<BTreeMap<String, RowSchema>> {
        let text = match File::open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            opened => opened.and_then(|mut file| file.lock_shared().and_then(|()| whole_lines(&mut file))),
        };
        let text = text.map_err(|error| self.unusable(&error))?;
        let lines = serde_json::Deserializer::from_slice(&text).into_iter();
        lines.map(|line| line.map(|Line { topic, schema }| (topic, schema))).collect::<Result<_, _>>().map_err(|error| {
            Failure::new(
                Code::SchemaCorrupt,
                Severity::Corrupt,
                format!("the schemas in {} cannot be read: {error}", self.path.display()),
                "restore the file. Or delete it, and let the columns be chosen anew, which may change their types",
            )
        })
    }

    /// Returns once the line outlasts a power cut.
    pub fn append(&self, topic: &str, schema: &RowSchema) -> Result<()> {
        let line = serde_json::json!(Line { topic: topic.to_owned(), schema: schema.clone() });
        let append = || {
            fs::create_dir_all(&self.directory)?;
            let mut file = File::options().create(true).read(true).append(true).open(&self.path)?;
            file.lock()?;
            let length = whole_lines(&mut file)?.len();
            file.set_len(length as u64)?;
            file.write_all(format!("{line}\n").as_bytes())?;
            file.sync_all()?;
            let mut new_names = self.directory.ancestors().take(if length == 0 { 2 } else { 0 });
            new_names.try_for_each(|directory| File::open(directory)?.sync_all())
        };
        append().map_err(|error| self.unusable(&error))
    }

    pub fn remove(&self) -> Result<()> {
        fs::remove_file(&self.path).map_err(|error| self.unusable(&error))
    }

    fn unusable(&self, error: &io::Error) -> Failure {
        Failure::fatal(
            Code::StateDirectoryUnusable,
            format!("cannot use {}: {error}", self.path.display()),
            "run this as the daemon's user, with a --state-dir on a disk with room",
        )
    }
}

/// A crash can cut the last line. No row was written under that schema, so it is left out.
fn whole_lines(file: &mut File) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    file.read_to_end(&mut text)?;
    text.truncate(text.iter().rposition(|&byte| byte == b'\n').map_or(0, |last| last + 1));
    Ok(text)
}
