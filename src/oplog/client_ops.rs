//! The operations of a client's own `applyOps` command.
//!
//! Before 7.0 the server logs that command as it was sent, and not what it did. The server picks the collection by an
//! operation's `ui` whatever its `ns` says, an update may create its document or use any operator, and a key may have
//! fields that the server ignores. So the caller looks up the collection and the resulting document, and this module
//! rewrites the operation as a later server would log it.

use super::{DecodeError, Operation, update};
use crate::event::{Filter, UpdateDescription};
use crate::raw::{Document, DocumentBuf, Value};

impl<'a> Operation<'a> {
    /// The collection's UUID, if this operation is a client's `applyOps` write to a user's collection.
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

    /// The operation as it took effect, for [`read`](Self::read). With a `result`, an update becomes a replacement by
    /// that document.
    pub fn as_applied(
        &self,
        namespace: &str,
        result: Option<Document<'_>>,
    ) -> Result<DocumentBuf, DecodeError> {
        let body = result.or(self.o).ok_or(DecodeError::Field("o"))?;
        let key = DocumentBuf::of("_id", body.get("_id")?.ok_or(DecodeError::Field("_id"))?);
        let (o, o2) = if self.op == b"d" { (key.view(), None) } else { (body, Some(key.view())) };
        Ok(Operation { ns: namespace.as_bytes(), o: Some(o), o2, ..*self }.to_document())
    }

    /// Like [`as_applied`](Self::as_applied), for consumers that are given updates but no replacements. The update stays
    /// one if it can be described, and `result` shows that the document was there before. Otherwise it is an insert.
    pub fn as_update_or_insert(
        &self,
        namespace: &str,
        result: Document<'_>,
        keeps_inserts: bool,
    ) -> Result<DocumentBuf, DecodeError> {
        let sent = self.o.ok_or(DecodeError::Field("o"))?;
        if !sent.fields().flatten().any(|(name, _)| name.starts_with(b"$")) {
            // The client did send a replacement, though one without an `_id`.
            return self.as_applied(namespace, Some(result));
        }
        let had_document = update::describe(sent).is_ok_and(|update| has_older_field(result, &update));
        let (op, o) = if had_document || !keeps_inserts { (b"u", sent) } else { (b"i", result) };
        let key = DocumentBuf::of("_id", result.get("_id")?.ok_or(DecodeError::Field("_id"))?);
        Ok(Operation { op, ns: namespace.as_bytes(), o: Some(o), o2: Some(key.view()), ..*self }
            .to_document())
    }
}

/// Whether the document has a field that this update cannot have given it.
fn has_older_field(document: Document<'_>, update: &UpdateDescription<'_>) -> bool {
    let is_set = |name: &[u8]| {
        update.updated().any(|(path, _)| matches!(path.strip_prefix(name), Some([] | [b'.', ..])))
    };
    document.fields().flatten().any(|(name, _)| name != b"_id" && !is_set(name))
}
