//! The operations of a client's own `applyOps` command.
//!
//! Before 7.0 the server logs that command as it was sent, and not what it did. It goes by an operation's `ui` whatever
//! the `ns` says, an update may create its document or use any operator, and a key may have fields that it ignores.
//! The caller finds out the collection and the document, and the operation is then written as a later server logs it.

use super::{DecodeError, Operation};
use crate::event::Filter;
use crate::raw::{Document, DocumentBuf, Value};

impl<'a> Operation<'a> {
    /// The collection's UUID, if this is such a write to a user's collection.
    #[inline]
    pub fn client_target(&self) -> Option<Value<'a>> {
        self.collection.filter(|_| {
            self.is_from_client
                && matches!(self.op, b"i" | b"u" | b"d")
                // A config server moves chunks with this command.
                && Filter::default().watches(self.namespace().database())
        })
    }

    /// The document's `_id`, if this is an update that does not hold its result.
    pub fn id_of_unlogged_result(&self) -> Result<Option<Value<'a>>, DecodeError> {
        if self.op != b"u" || self.o.unwrap_or(Document::EMPTY).get("_id")?.is_some() {
            return Ok(None);
        }
        self.o2.unwrap_or(Document::EMPTY).get("_id")?.ok_or(DecodeError::Field("o2")).map(Some)
    }

    /// For [`read`](Self::read). With a `result`, an update becomes the replacement by that document.
    pub fn as_applied(
        &self,
        namespace: &str,
        result: Option<Document<'_>>,
    ) -> Result<DocumentBuf, DecodeError> {
        let body = result.or(self.o).ok_or(DecodeError::Field("o"))?;
        let key = DocumentBuf::of("_id", body.get("_id")?.ok_or(DecodeError::Field("_id"))?);
        let (o, o2) = if self.op == b"d" { (key.view(), None) } else { (body, Some(key.view())) };
        Ok(Operation { ns: namespace.as_bytes(), o: Some(o), o2, ..*self }.copy())
    }
}
