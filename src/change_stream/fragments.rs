//! Joins the fragments into which `$changeStreamSplitLargeEvent` cuts an event of more than 16 MB.

use crate::oplog::DecodeError;
use crate::raw::{Document, DocumentBuf, Value};

const SPLIT_EVENT: &[u8] = b"splitEvent";

/// Each fragment has a token and some of the event's top-level fields.
#[derive(Default)]
pub struct Fragments {
    joined: DocumentBuf,
    count: i64,
}

impl Fragments {
    /// The server puts the fragment's number next to the token, so the other fields need not be read.
    #[inline]
    pub fn is_fragment(event: Document<'_>) -> bool {
        event.fields().take(2).flatten().any(|(name, _)| name == SPLIT_EVENT)
    }

    /// Returns the whole event, with its first fragment's token, once this is the last fragment.
    pub fn push(&mut self, fragment: Document<'_>) -> Result<Option<DocumentBuf>, DecodeError> {
        let number = |path: &[u8]| fragment.at(path).and_then(Value::as_integer);
        self.count += 1;
        if number(b"splitEvent.fragment") != Some(self.count) {
            return Err(DecodeError::Field("splitEvent"));
        }
        for field in fragment.fields() {
            match field? {
                (SPLIT_EVENT, _) => {}
                (b"_id", _) if self.count > 1 => {}
                (name, value) => self.joined.push(name, value),
            }
        }
        Ok((number(b"splitEvent.of") == Some(self.count)).then(|| std::mem::take(self).joined))
    }
}
