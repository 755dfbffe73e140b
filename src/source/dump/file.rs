//! Reads a dumped oplog: BSON as `mongodump` writes it, or Extended JSON as `mongoexport` does, plain or gzipped.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;

use super::entry::{MAX_ENTRY_BYTES, unreadable};
use super::json::JsonEntries;
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::{Failure, Result};
use crate::oplog::Entry;
use crate::raw::Document;

const BUFFER_BYTES: usize = 1 << 20;

const GZIP_MAGIC: [u8; 3] = [0x1f, 0x8b, 8];
const ARCHIVE_MAGIC: [u8; 4] = 0x8199_e26d_u32.to_le_bytes();
const FIX: &str = "give the oplog.bson or oplog.rs.bson that mongodump wrote, or the Extended JSON that mongoexport \
     wrote, in UTF-8, whole and in oplog order; the events before this place are delivered";

type Input = Box<dyn Read>;

pub struct Dump {
    name: String,
    input: BufReader<Input>,
    /// `None` for BSON.
    json: Option<JsonEntries>,
    /// The offset of the next entry in the decompressed input.
    offset: u64,
    latest: Option<Timestamp>,
    /// A failure that is reported once the entries before it have been returned.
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
            Failure::fatal(
                Code::DumpUnreadable,
                format!("cannot read {name}: {error}"),
                "give a readable oplog dump, or - for standard input",
            )
        })?;
        if head.starts_with(&ARCHIVE_MAGIC) {
            return Err(Failure::fatal(
                Code::DumpInvalid,
                format!("{name} is a mongodump archive"),
                "dump to a directory instead, and give its oplog.bson",
            ));
        }
        // Text has no control byte where BSON has the top of its length.
        let is_bson = head.get(3).is_some_and(|byte| !byte.is_ascii_whitespace() && byte.is_ascii_control());
        let input = BufReader::with_capacity(BUFFER_BYTES, input);
        let json = (!is_bson).then(JsonEntries::default);
        Ok(Self { name, input, json, offset: 0, latest: None, failure: None })
    }

    /// The entries that are available without waiting, and at least one, each with its time. Empty at the end of the
    /// dump.
    pub fn next_batch(&mut self) -> Result<Vec<(Timestamp, Vec<u8>)>> {
        let (mut batch, start) = (Vec::new(), self.offset);
        while self.failure.is_none() {
            match self.next_entry() {
                Ok(Some(entry)) => batch.push(entry),
                Ok(None) => break,
                Err(failure) => self.failure = Some(failure),
            }
            if !self.has_begun_another() || self.offset - start >= BUFFER_BYTES as u64 {
                break;
            }
        }
        self.failure.take_if(|_| batch.is_empty()).map_or(Ok(batch), Err)
    }

    /// A pipe may stay silent for long, and the entries that have arrived should not wait for the next.
    fn has_begun_another(&self) -> bool {
        let arrived = self.input.buffer();
        if self.json.is_some() { arrived.contains(&b'{') } else { !arrived.is_empty() }
    }

    fn next_entry(&mut self) -> Result<Option<(Timestamp, Vec<u8>)>> {
        let read = match &mut self.json {
            Some(json) => json.read(&mut self.input, &mut self.offset),
            None => self.read_bson(),
        };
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
            let line = self.json.as_ref().map(|json| format!(" (line {})", json.line())).unwrap_or_default();
            Failure::fatal(
                Code::DumpInvalid,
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
}

/// The first bytes, and the input with those put back.
fn peek(mut input: Input) -> io::Result<(Vec<u8>, Input)> {
    let mut head = Vec::new();
    (&mut input).take(4).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(Cursor::new(head).chain(input))))
}
