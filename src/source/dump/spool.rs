//! Keeps the parts of transactions in a temporary file until their commit, since a pipe cannot be read twice.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use bytes::Bytes;

use crate::code::Code;
use crate::event::{ShardIndex, Timestamp};
use crate::failure::{Failure, Result};
use crate::oplog::{Entry, EntryRole};
use crate::raw::Document;
use crate::source::lost::{LostHistory, OplogError};
use crate::source::reader::EntryLookup;

struct Part {
    offset: u64,
    length: usize,
    previous: Option<Timestamp>,
}

#[derive(Default)]
pub struct Spool {
    file: Option<File>,
    end: u64,
    parts: HashMap<Timestamp, Part>,
    /// The time of the dump's first entry.
    oldest: Option<Timestamp>,
}

impl Spool {
    /// An entry that cannot be read is left for the reader to report.
    pub fn keep_if_part(&mut self, raw: Document<'_>) -> Result<()> {
        self.oldest = self.oldest.or_else(|| Entry::ts_of(raw).ok());
        let Some(entry) = Entry::parse(raw).ok().filter(|entry| entry.role == EntryRole::Part) else {
            return Ok(());
        };
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(tempfile::tempfile().map_err(explain)?),
        };
        file.write_all_at(raw.bytes(), self.end).map_err(explain)?;
        let part = Part {
            offset: self.end,
            length: raw.bytes().len(),
            previous: Entry::previous_of(raw).ok().flatten(),
        };
        self.end += part.length as u64;
        self.parts.insert(entry.commit.ts, part);
        Ok(())
    }

    fn part(&self, ts: Timestamp) -> Result<(&File, &Part), OplogError> {
        let lost = OplogError::Lost(LostHistory { needed: ts, oldest: self.oldest.unwrap_or_default() });
        self.file.as_ref().zip(self.parts.get(&ts)).ok_or(lost)
    }
}

impl EntryLookup for Spool {
    async fn previous(&self, _: ShardIndex, ts: Timestamp) -> Result<Option<Timestamp>, OplogError> {
        Ok(self.part(ts)?.1.previous)
    }

    async fn entry(&self, _: ShardIndex, ts: Timestamp) -> Result<Bytes, OplogError> {
        let (file, part) = self.part(ts)?;
        let mut bytes = vec![0; part.length];
        file.read_exact_at(&mut bytes, part.offset).map_err(explain)?;
        Ok(bytes.into())
    }
}

fn explain(error: io::Error) -> Failure {
    Failure::fatal(
        Code::TemporaryFileFailed,
        format!("cannot keep a transaction in a temporary file: {error}"),
        "set TMPDIR to a directory with room for the dump's large transactions",
    )
}
