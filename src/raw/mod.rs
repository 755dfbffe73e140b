//! A borrowed view of BSON, for the hot path.
//!
//! The `bson` crate's raw types stop at the first field name or regular expression that is not UTF-8, yet
//! MongoDB stores both. Here names and strings stay bytes, and a value is looked at only when asked for.

mod builder;
mod value;

pub use builder::DocumentBuf;
pub use value::{Decoded, Kind, Value};

/// The deepest nesting that is followed. It is the most that MongoDB's `maxBSONDepth` can be raised to.
pub const MAX_DEPTH: usize = 1000;
/// For a thread that follows it. A main thread usually has as much.
pub const STACK_BYTES: usize = 8 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    #[error("its BSON has a length that does not match its bytes")]
    Length,
    #[error("its BSON has a value of unknown type {0:#04x}")]
    Type(u8),
    #[error("its BSON is nested more than {MAX_DEPTH} levels deep")]
    Depth,
}

/// A document or an array. Only its outer frame has been checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Document<'a>(&'a [u8]);

impl<'a> Document<'a> {
    pub const EMPTY: Self = Self(&[5, 0, 0, 0, 0]);

    pub fn new(bytes: &'a [u8]) -> Result<Self, Malformed> {
        if bytes.len() >= 5 && declared_length(bytes)? == bytes.len() && bytes.ends_with(&[0]) {
            Ok(Self(bytes))
        } else {
            Err(Malformed::Length)
        }
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn fields(self) -> Fields<'a> {
        Fields { rest: &self.0[4..self.0.len() - 1] }
    }

    /// The first field of this name.
    #[inline(always)]
    pub fn get(self, name: &str) -> Result<Option<Value<'a>>, Malformed> {
        for field in self.fields() {
            let (found, value) = field?;
            if found == name.as_bytes() {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }

    /// The value at a dotted path. `None` if it is absent, or behind an array.
    pub fn at(self, path: &[u8]) -> Option<Value<'a>> {
        path.split(|&byte| byte == b'.').try_fold(self.into(), |parent: Value<'a>, name| {
            parent.as_document()?.fields().flatten().find(|(found, _)| *found == name).map(|(_, value)| value)
        })
    }
}

/// The names and values of a document, in stored order. Ends after the first error.
#[derive(Debug, Clone)]
pub struct Fields<'a> {
    rest: &'a [u8],
}

impl<'a> Fields<'a> {
    #[inline(always)]
    fn read(&mut self, tag: u8, rest: &'a [u8]) -> Result<(&'a [u8], Value<'a>), Malformed> {
        let (name, rest) = split_at_nul(rest)?;
        let (value, rest) = Value::split_off(tag, rest)?;
        self.rest = rest;
        Ok((name, value))
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Result<(&'a [u8], Value<'a>), Malformed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let (&tag, rest) = std::mem::take(&mut self.rest).split_first()?;
        Some(self.read(tag, rest))
    }
}

#[inline(always)]
fn declared_length(bytes: &[u8]) -> Result<usize, Malformed> {
    let prefix = bytes.first_chunk().ok_or(Malformed::Length)?;
    usize::try_from(i32::from_le_bytes(*prefix)).map_err(|_| Malformed::Length)
}

#[inline(always)]
fn split_at_nul(bytes: &[u8]) -> Result<(&[u8], &[u8]), Malformed> {
    let end = find_nul(bytes).ok_or(Malformed::Length)?;
    Ok((&bytes[..end], &bytes[end + 1..]))
}

/// A word at a time, and inline: most names are too short to pay for a call to `memchr`.
#[cfg_attr(not(debug_assertions), inline(always))]
fn find_nul(bytes: &[u8]) -> Option<usize> {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let mut rest = bytes;
    while let Some((word, after)) = rest.split_first_chunk() {
        let word = u64::from_le_bytes(*word);
        // The lowest bit that is set is the top one of the first zero byte.
        let zeros = word.wrapping_sub(ONES) & !word & ONES << 7;
        if zeros != 0 {
            return Some(bytes.len() - rest.len() + zeros.trailing_zeros() as usize / 8);
        }
        rest = after;
    }
    rest.iter().position(|&byte| byte == 0).map(|at| bytes.len() - rest.len() + at)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_nul_is_found_at_any_place_beside_any_byte() {
        for (length, filler) in (0..26).flat_map(|length| (1..=u8::MAX).map(move |filler| (length, filler))) {
            let mut bytes = vec![filler; length];
            assert_eq!(super::find_nul(&bytes), None);
            for place in (0..length).rev() {
                bytes[place] = 0;
                assert_eq!(super::find_nul(&bytes), Some(place));
            }
        }
    }
}
