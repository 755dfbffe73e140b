//! From a record key back to the document key that it was written from.

use serde_json::{Map, Value as Tree};

use super::debezium::write_bare_key;
use super::{Json, JsonMode};
use crate::raw::{Decoded, Document, DocumentBuf, Value};

/// The document key in a record key of any format, which need not be the stream's present one.
///
/// `None` unless writing it gives the same text again. A key that reads back as another `_id` would make a lookup miss
/// a document that exists. Numbers may come back as another type, but MongoDB compares them by value.
pub fn read_record_key(key: &[u8]) -> Option<DocumentBuf> {
    let mut fields: Map<String, Tree> = serde_json::from_slice(key).ok()?;
    let mut written = Vec::with_capacity(key.len());
    let mut json = Json::new(&mut written, JsonMode::Relaxed);
    let document_key = if fields.contains_key("_id") {
        let document_key = to_bson(fields)?;
        json.document(document_key.view()).ok()?;
        document_key
    } else {
        let payload = fields.remove("payload");
        let id = payload.as_ref().map_or(fields.get("id"), |payload| payload.get("id"))?.as_str()?;
        let document_key = to_bson(Map::from_iter([("_id".to_owned(), serde_json::from_str(id).ok()?)]))?;
        write_bare_key(&mut json, document_key.view().at(b"_id")?).ok()?;
        written.extend(payload.map(|_| b'}'));
        document_key
    };
    (key.ends_with(&written) && can_be_id(document_key.view().at(b"_id")?)).then_some(document_key)
}

/// A `documentKey` in either kind of Extended JSON.
pub fn read_document_key(json: &[u8]) -> Option<DocumentBuf> {
    to_bson(serde_json::from_slice(json).ok()?)
}

fn to_bson(fields: Map<String, Tree>) -> Option<DocumentBuf> {
    Document::new(&bson::Document::try_from(fields).ok()?.to_vec().ok()?).ok().map(DocumentBuf::from)
}

/// MongoDB refuses these as an `_id`, and in a query they would be a pattern, an operator or an error.
fn can_be_id(id: Value<'_>) -> bool {
    match id.decode() {
        Ok(Decoded::Array(_) | Decoded::Regex { .. } | Decoded::Undefined) | Err(_) => false,
        Ok(Decoded::Document(fields)) => {
            let is_reference = fields.at(b"$ref").is_some() && fields.at(b"$id").is_some();
            is_reference || fields.fields().flatten().all(|(name, _)| !name.starts_with(b"$"))
        }
        Ok(_) => true,
    }
}

#[cfg(test)]
mod tests {
    use bson::spec::BinarySubtype;
    use bson::{Binary, Bson, DateTime, Timestamp, bson, doc};

    use super::*;
    use crate::format::key::RecordKey;
    use crate::format::{KeyFormat, KeySchema};
    use crate::testing::{bytes, insert_of};

    #[test]
    fn every_kind_of_id_reads_back_from_the_key_of_every_format() {
        let ids = [
            bson!(7),
            bson!(7.0),
            bson!(-0.0),
            bson!(1e300),
            bson!(f64::NAN),
            bson!(i64::MAX),
            bson!("a \"b\"\n\u{1f600}"),
            bson!(null),
            bson!(true),
            bson!({ "b": 1, "a": { "c": [1, 2.5] } }),
            bson!({ "$ref": "c", "$id": 1 }),
            Bson::ObjectId([7; 12].into()),
            Bson::DateTime(DateTime::from_millis(1_700_000_000_120)),
            Bson::DateTime(DateTime::from_millis(-5)),
            Bson::Timestamp(Timestamp { time: u32::MAX, increment: 1 }),
            Bson::Binary(Binary { subtype: BinarySubtype::Uuid, bytes: vec![0xfb; 16] }),
            Bson::Binary(Binary { subtype: BinarySubtype::UserDefined(0x8a), bytes: vec![1] }),
            Bson::Decimal128("1.10".parse().unwrap()),
            Bson::MinKey,
            Bson::MaxKey,
        ];
        for id in ids {
            let stored = bytes(&doc! { "_id": &id });
            let formats = [
                (KeyFormat::DocumentKey(RecordKey::Id), None),
                (KeyFormat::debezium("t", true), None),
                (KeyFormat::debezium("t", false), None),
                (KeyFormat::debezium("t", false), Some(7)),
            ];
            for (format, id) in formats {
                let (mut key, schema) = (Vec::new(), KeySchema { id, ..KeySchema::default() });
                format.write(&mut key, &insert_of(&stored), schema).unwrap();
                assert_eq!(format.to_full(&format.to_bare(&key), schema), key);
                let read = format.read(&key, schema);
                assert_eq!(
                    read.as_ref().map(|it| it.view().bytes()),
                    Some(&stored[..]),
                    "{}",
                    key.escape_ascii()
                );
            }
        }
    }

    #[test]
    fn a_key_that_no_document_can_have_is_not_read() {
        for key in [
            "",
            "17",
            r#"{"ns":"a.b"}"#,
            r#"{"_id": 1}"#,
            r#"{"_id":{"$gt":1}}"#,
            r#"{"_id":[1]}"#,
            r#"{"_id":{"a":1,"a":2}}"#,
            r#"{"_id":{"$regularExpression":{"pattern":"a","options":""}}}"#,
        ] {
            assert_eq!(read_record_key(key.as_bytes()), None, "{key}");
        }
    }
}
