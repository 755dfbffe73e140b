//! The reply to a `find` or an `aggregate`, read in place.

use bson::RawDocument;

use crate::raw::{Document, Malformed, Value};

pub fn first_batch(reply: &RawDocument) -> impl Iterator<Item = Result<Document<'_>, Malformed>> {
    let batch = cursor_field(reply, "firstBatch").and_then(Value::as_array);
    let missing = batch.is_none().then_some(Err(Malformed::Length));
    let documents = batch.unwrap_or(Document::EMPTY).fields();
    documents.map(|element| element?.1.as_document().ok_or(Malformed::Length)).chain(missing)
}

pub fn cursor_field<'a>(reply: &'a RawDocument, name: &str) -> Option<Value<'a>> {
    Document::new(reply.as_bytes()).ok()?.get("cursor").ok()??.as_document()?.get(name).ok()?
}
