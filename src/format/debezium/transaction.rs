//! Debezium's transaction metadata, which every format uses.

use super::java_json::{JavaJson, Style};
use crate::event::{TransactionId, TransactionPlace};
use crate::format::Json;

/// The session as `source.lsid` has it, and the transaction's number.
pub fn transaction_id(TransactionId { session, number }: TransactionId<'_>) -> String {
    let mut text = Vec::new();
    // A session that is malformed fails when its event is written.
    JavaJson::<false>::new(&mut text, Style::Document).fields(session.fields()).ok();
    format!("{}:{number}", String::from_utf8_lossy(&text))
}

pub fn write_place(json: &mut Json<'_>, place: &TransactionPlace) {
    json.raw(r#"{"id":"#);
    json.text(place.id.as_bytes());
    json.raw(r#","total_order":"#);
    json.number(place.total_order);
    json.raw(r#","data_collection_order":"#);
    json.number(place.collection_order);
    json.raw("}");
}
