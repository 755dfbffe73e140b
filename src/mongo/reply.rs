//! The reply to a `find` or an `aggregate`, read in place.

use bytes::Bytes;
use mongodb::raw_batch_cursor::RawBatch;

use crate::raw::{Document, Malformed, Value};

/// The first batch of a read. No other is fetched.
pub struct Reply(Bytes);

impl From<RawBatch> for Reply {
    fn from(batch: RawBatch) -> Self {
        struct Owner(RawBatch);
        impl AsRef<[u8]> for Owner {
            fn as_ref(&self) -> &[u8] {
                self.0.as_raw_document().as_bytes()
            }
        }
        Self(Bytes::from_owner(Owner(batch)))
    }
}

impl Reply {
    pub fn documents(&self) -> impl Iterator<Item = Result<Document<'_>, Malformed>> {
        first_batch(&self.0)
    }

    /// The documents as slices of the reply, without a copy.
    pub fn shared_documents(&self) -> Result<Vec<Bytes>, Malformed> {
        self.documents().map(|document| Ok(self.0.slice_ref(document?.bytes()))).collect()
    }

    pub fn into_bytes(self) -> Bytes {
        self.0
    }

    pub fn is_empty(&self) -> bool {
        self.documents().next().is_none()
    }

    /// Whether the cursor had more documents. It is meaningful only for a command without `singleBatch`.
    pub fn is_cut_short(&self) -> bool {
        cursor_field(&self.0, "id").and_then(Value::as_integer) != Some(0)
    }

    pub fn resume_token(&self) -> Option<Value<'_>> {
        cursor_field(&self.0, "postBatchResumeToken")
    }
}

pub fn first_batch(reply: &[u8]) -> impl Iterator<Item = Result<Document<'_>, Malformed>> {
    let batch = cursor_field(reply, "firstBatch").and_then(Value::as_array);
    let missing = batch.is_none().then_some(Err(Malformed::Length));
    let documents = batch.unwrap_or(Document::EMPTY).fields();
    documents.map(|element| element?.1.as_document().ok_or(Malformed::Length)).chain(missing)
}

fn cursor_field<'a>(reply: &'a [u8], name: &str) -> Option<Value<'a>> {
    Document::new(reply).ok()?.get("cursor").ok()??.as_document()?.get(name).ok()?
}
