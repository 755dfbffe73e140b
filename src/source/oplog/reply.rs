//! The entries in one reply to a `find` or a `getMore` on the oplog.

use std::ops::Range;

use bytes::Bytes;

use crate::event::Timestamp;
use crate::oplog::{DecodeError, Entry};
use crate::raw::{Document, Value};

pub struct OplogReply {
    bytes: Bytes,
    pub times: Vec<Timestamp>,
    /// Where each entry lies in `bytes`.
    pub entries: Vec<Range<usize>>,
    /// The last entry that the server has scanned, if it was asked to tell.
    pub scanned: Option<Timestamp>,
    /// Whether the server's cursor is still open, or the reply has been truncated.
    pub has_more: bool,
}

impl OplogReply {
    pub fn parse(bytes: Bytes) -> Result<Self, DecodeError> {
        let cursor = Document::new(&bytes)?.get("cursor")?.and_then(Value::as_document);
        let cursor = cursor.ok_or(DecodeError::Field("cursor"))?;
        let batch = cursor.at(b"nextBatch").or_else(|| cursor.at(b"firstBatch")).and_then(Value::as_array);
        let (mut times, mut entries) = (Vec::new(), Vec::new());
        for field in batch.ok_or(DecodeError::Field("cursor"))?.fields() {
            let entry = field?.1.as_document().ok_or(DecodeError::Field("cursor"))?;
            let start = entry.bytes().as_ptr().addr() - bytes.as_ptr().addr();
            times.push(Entry::ts_of(entry)?);
            entries.push(start..start + entry.bytes().len());
        }
        let scanned =
            cursor.at(b"postBatchResumeToken").and_then(|token| Entry::ts_of(token.as_document()?).ok());
        let has_more = cursor.at(b"id").and_then(Value::as_integer) != Some(0);
        Ok(Self { bytes, times, entries, scanned, has_more })
    }

    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    #[inline]
    pub fn entry(&self, place: usize) -> Bytes {
        self.bytes.slice(self.entries[place].clone())
    }

    /// The offset at which each entry ends.
    pub fn ends(&self) -> Vec<usize> {
        self.entries.iter().map(|entry| entry.end).collect()
    }

    pub fn times_and_sizes(&self) -> impl Iterator<Item = (Timestamp, usize)> {
        self.times.iter().copied().zip(self.entries.iter().map(Range::len))
    }

    /// The election term of its last entry.
    pub fn last_term(&self) -> Result<Option<i64>, DecodeError> {
        let Some(last) = self.entries.last() else { return Ok(None) };
        Ok(Document::new(&self.bytes[last.clone()])?.get("t")?.and_then(Value::as_integer))
    }

    /// Keeps so many entries, and frees the memory of the rest.
    pub fn truncate(&mut self, count: usize) {
        self.has_more = true;
        self.times.truncate(count);
        self.entries.truncate(count);
        self.bytes = Bytes::copy_from_slice(&self.bytes[..self.entries.last().map_or(0, |last| last.end)]);
    }
}
