//! Finds the entries in a text of JSON: one to a line or spread over many, and within an array or not.

use std::io::{self, BufRead, Read};

use super::entry::unreadable;
use super::extended_json;

/// Editors on Windows put it at the start of a file, and files may have been joined.
const BYTE_ORDER_MARK: [u8; 3] = [0xef, 0xbb, 0xbf];

#[derive(Default)]
pub struct JsonEntries {
    /// The line ends that have been read.
    line_ends: u64,
    /// The line ends before the latest entry.
    line_ends_before_entry: u64,
    is_in_array: bool,
}

impl JsonEntries {
    /// The line on which the latest entry starts.
    pub fn line(&self) -> u64 {
        self.line_ends_before_entry + 1
    }

    /// The next entry as BSON, and how many bytes of the input it took. `offset` is moved up to its start.
    pub fn read(
        &mut self,
        input: &mut impl BufRead,
        offset: &mut u64,
    ) -> Result<Option<(Vec<u8>, u64)>, String> {
        loop {
            self.line_ends_before_entry = self.line_ends;
            match input.fill_buf().map_err(unreadable)?.first() {
                Some(b'{') => break,
                Some(b'[') if !self.is_in_array => self.is_in_array = true,
                Some(b']') if self.is_in_array => self.is_in_array = false,
                Some(b'\n') => self.line_ends += 1,
                Some(b' ' | b'\t' | b'\r' | b',') => {}
                Some(byte) if BYTE_ORDER_MARK.contains(byte) => {}
                Some(_) => return Err("is not a JSON object".to_owned()),
                None if self.is_in_array => {
                    return Err("is cut off: the array of entries has no end".to_owned());
                }
                None => return Ok(None),
            }
            input.consume(1);
            *offset += 1;
        }
        let mut counted = Counted { input, bytes: 0, line_ends: &mut self.line_ends };
        Ok(Some((extended_json::read_document(&mut counted)?, counted.bytes)))
    }
}

struct Counted<'a, R> {
    input: R,
    bytes: u64,
    line_ends: &'a mut u64,
}

impl<R: BufRead> Read for Counted<'_, R> {
    /// One byte at a time, which is how the parser asks.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let ([place, ..], &[byte, ..]) = (buffer, self.input.fill_buf()?) else { return Ok(0) };
        *place = byte;
        self.input.consume(1);
        self.bytes += 1;
        *self.line_ends += u64::from(byte == b'\n');
        Ok(1)
    }
}
