//! Reads a dumped oplog: BSON as `mongodump` writes it, or Extended JSON lines, plain or gzipped.

mod spool;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;
pub use spool::Spool;

use crate::event::Timestamp;
use crate::failure::{Failure, Result};
use crate::oplog::Entry;
use crate::raw::Document;

/// A document of 16 MiB, and what the server adds to it.
const MAX_ENTRY_BYTES: usize = 17 << 20;
const MAX_LINE_BYTES: u64 = 128 << 20;
const BUFFER_BYTES: usize = 1 << 20;

const GZIP_MAGIC: [u8; 3] = [0x1f, 0x8b, 8];
const ARCHIVE_MAGIC: [u8; 4] = 0x8199_e26d_u32.to_le_bytes();
const FIX: &str = "give the oplog.bson or oplog.rs.bson that mongodump wrote, or one entry of Extended JSON a line in \
     UTF-8, whole and in oplog order; the events before this place are delivered";

type Input = Box<dyn Read>;

pub struct Dump {
    name: String,
    input: BufReader<Input>,
    is_bson: bool,
    /// Of the next entry, in the bytes after any gzip.
    offset: u64,
    line: u64,
    latest: Option<Timestamp>,
    /// It is reported once the entries before it have been taken.
    failure: Option<Failure>,
}

impl Dump {
    /// `-` is standard input.
    pub fn open(path: &Path) -> Result<Self> {
        let from_stdin = path == Path::new("-");
        let name = if from_stdin { "standard input".to_owned() } else { path.display().to_string() };
        let opened = (|| {
            let (mut head, mut input) =
                peek(if from_stdin { Box::new(io::stdin()) } else { Box::new(File::open(path)?) })?;
            if head.starts_with(&GZIP_MAGIC) {
                (head, input) = peek(Box::new(MultiGzDecoder::new(input)))?;
            }
            io::Result::Ok((head, input))
        })();
        let (head, input) = opened.map_err(|error| {
            Failure::lasting(
                format!("cannot read {name}: {error}"),
                "give a readable oplog dump, or - for standard input",
            )
        })?;
        if head.starts_with(&ARCHIVE_MAGIC) {
            return Err(Failure::lasting(
                format!("{name} is a mongodump archive"),
                "dump to a folder instead, and give its oplog.bson",
            ));
        }
        // Text has no control byte where BSON has the top of its length.
        let is_bson = head.get(3).is_some_and(|byte| !byte.is_ascii_whitespace() && byte.is_ascii_control());
        let input = BufReader::with_capacity(BUFFER_BYTES, input);
        Ok(Self { name, input, is_bson, offset: 0, line: 0, latest: None, failure: None })
    }

    /// Entries with their times: those that have arrived, and at least one. None at the end.
    pub fn next_batch(&mut self) -> Result<Vec<(Timestamp, Vec<u8>)>> {
        let (mut batch, start) = (Vec::new(), self.offset);
        while self.failure.is_none() {
            match self.next_entry() {
                Ok(Some(entry)) => batch.push(entry),
                Ok(None) => break,
                Err(failure) => self.failure = Some(failure),
            }
            if self.input.buffer().is_empty() || self.offset - start >= BUFFER_BYTES as u64 {
                break;
            }
        }
        self.failure.take_if(|_| batch.is_empty()).map_or(Ok(batch), Err)
    }

    fn next_entry(&mut self) -> Result<Option<(Timestamp, Vec<u8>)>> {
        let read = if self.is_bson { self.read_bson() } else { self.read_json() };
        let checked = read.and_then(|read| {
            let Some((bytes, consumed)) = read else { return Ok(None) };
            let entry = Document::new(&bytes).map_err(|error| format!("is damaged: {error}"))?;
            let ts = Entry::ts_of(entry).map_err(|error| format!("is not an oplog entry: {error}"))?;
            if let Some(latest) = self.latest.replace(ts).filter(|&latest| latest >= ts) {
                return Err(format!("is out of order: its time, {ts}, is not after {latest}"));
            }
            self.offset += consumed;
            Ok(Some((ts, bytes)))
        });
        checked.map_err(|problem| {
            let line = if self.is_bson { String::new() } else { format!(" (line {})", self.line) };
            Failure::lasting(
                format!("{}: the entry at offset {}{line} {problem}", self.name, self.offset),
                FIX,
            )
        })
    }

    /// An entry, and how many bytes of the input it took.
    fn read_bson(&mut self) -> Result<Option<(Vec<u8>, u64)>, String> {
        if self.input.fill_buf().map_err(unreadable)?.is_empty() {
            return Ok(None);
        }
        let mut prefix = [0; 4];
        self.input.read_exact(&mut prefix).map_err(unreadable)?;
        let length = u32::from_le_bytes(prefix) as usize;
        if !(5..=MAX_ENTRY_BYTES).contains(&length) {
            return Err(format!(
                "claims {length} bytes of BSON, and an entry has from 5 to {MAX_ENTRY_BYTES}"
            ));
        }
        let mut bytes = vec![0; length];
        bytes[..4].copy_from_slice(&prefix);
        self.input.read_exact(&mut bytes[4..]).map_err(unreadable)?;
        Ok(Some((bytes, length as u64)))
    }

    fn read_json(&mut self) -> Result<Option<(Vec<u8>, u64)>, String> {
        loop {
            let mut line = String::new();
            self.line += 1;
            let consumed =
                (&mut self.input).take(MAX_LINE_BYTES + 1).read_line(&mut line).map_err(unreadable)? as u64;
            match line.trim_start_matches('\u{feff}').trim() {
                _ if consumed == 0 => return Ok(None),
                _ if consumed > MAX_LINE_BYTES => {
                    return Err(format!("is longer than {} MiB", MAX_LINE_BYTES >> 20));
                }
                "" => self.offset += consumed,
                text => return Ok(Some((to_bson(text)?, consumed))),
            }
        }
    }
}

/// The first bytes, and the input with those put back.
fn peek(mut input: Input) -> io::Result<(Vec<u8>, Input)> {
    let mut head = Vec::new();
    (&mut input).take(4).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(input))))
}

fn unreadable(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => "is cut off, or this is neither BSON nor UTF-8".to_owned(),
        _ => format!("cannot be read: {error}"),
    }
}

/// The libraries' own messages are left out where they would quote a document.
fn to_bson(text: &str) -> Result<Vec<u8>, String> {
    let fields = match serde_json::from_str(text) {
        Ok(serde_json::Value::Object(fields)) => fields,
        Ok(_) => return Err("is JSON, but not an object".to_owned()),
        Err(error) if error.is_eof() => return Err("is cut off, or spread over several lines".to_owned()),
        Err(error) => return Err(format!("is not JSON: {error}")),
    };
    let document = bson::Document::try_from(fields).and_then(|document| document.to_vec());
    match document.map_err(|_| "is not valid Extended JSON v2, which mongoexport writes since 4.2")? {
        bytes if bytes.len() > MAX_ENTRY_BYTES => {
            Err(format!("is larger than {MAX_ENTRY_BYTES} bytes as BSON"))
        }
        bytes => Ok(bytes),
    }
}
