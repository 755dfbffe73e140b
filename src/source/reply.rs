//! The reply to a `find` or an `aggregate`, read in place.

use bson::RawDocument;
use mongodb::raw_batch_cursor::RawBatch;

use crate::raw::{Document, Malformed, Value};

/// The first batch of a read. No other is fetched.
pub struct Reply(pub RawBatch);

impl Reply {
    pub fn documents(&self) -> impl Iterator<Item = Result<Document<'_>, Malformed>> {
        first_batch(self.0.as_raw_document())
    }

    pub fn is_empty(&self) -> bool {
        self.documents().next().is_none()
    }

    /// Whether its cursor had more, where it was not told to give a single batch.
    pub fn is_cut_short(&self) -> bool {
        cursor_field(self.0.as_raw_document(), "id").and_then(Value::as_integer) != Some(0)
    }

    pub fn resume_token(&self) -> Option<Value<'_>> {
        resume_token(self.0.as_raw_document())
    }

    pub fn bytes(&self) -> usize {
        self.0.as_raw_document().as_bytes().len()
    }
}

pub fn resume_token(reply: &RawDocument) -> Option<Value<'_>> {
    cursor_field(reply, "postBatchResumeToken")
}

pub fn first_batch(reply: &RawDocument) -> impl Iterator<Item = Result<Document<'_>, Malformed>> {
    let batch = cursor_field(reply, "firstBatch").and_then(Value::as_array);
    let missing = batch.is_none().then_some(Err(Malformed::Length));
    let documents = batch.unwrap_or(Document::EMPTY).fields();
    documents.map(|element| element?.1.as_document().ok_or(Malformed::Length)).chain(missing)
}

fn cursor_field<'a>(reply: &'a RawDocument, name: &str) -> Option<Value<'a>> {
    Document::new(reply.as_bytes()).ok()?.get("cursor").ok()??.as_document()?.get(name).ok()?
}
