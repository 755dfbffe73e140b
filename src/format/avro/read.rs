//! Reads records back, for sweeps and `verify`. A topic may hold anything, so what does not decode is `None`.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde_json::{Map, Value};

pub(super) const MAGIC_BYTE: u8 = 0;

/// The schema's id, and the datum.
pub fn split_header(record: &[u8]) -> Option<(u32, &[u8])> {
    let (&[MAGIC_BYTE, id @ ..], datum) = record.split_first_chunk::<5>()? else { return None };
    Some((u32::from_be_bytes(id), datum))
}

/// The text of a key that has a single string, as those of rows and of Debezium do.
pub fn read_key_text(key: &[u8]) -> Option<&str> {
    let mut datum = Datum(split_header(key)?.1);
    str::from_utf8(datum.bytes()?).ok().filter(|_| datum.0.is_empty())
}

/// The payload that Kafka Connect's JSON converter would write for the same record. It knows the types that optail's own
/// schemas have.
pub fn read_datum(datum: &[u8], schema: &Value) -> Option<Value> {
    let mut datum = Datum(datum);
    datum.value(schema).filter(|_| datum.0.is_empty())
}

struct Datum<'a>(&'a [u8]);

impl<'a> Datum<'a> {
    fn value(&mut self, schema: &Value) -> Option<Value> {
        if let Value::Array(branches) = schema {
            let branch = branches.get(usize::try_from(self.long()?).ok()?)?;
            return self.value(branch);
        }
        Some(match schema.get("type").unwrap_or(schema).as_str()? {
            "null" => Value::Null,
            "boolean" => (*self.0.split_off_first()? != 0).into(),
            "int" | "long" => self.long()?.into(),
            "double" => f64::from_le_bytes(self.0.split_off(..8)?.try_into().ok()?).into(),
            "bytes" => BASE64.encode(self.bytes()?).into(),
            "string" => str::from_utf8(self.bytes()?).ok()?.into(),
            "array" => self.array(&schema["items"])?.into(),
            "record" => {
                let field =
                    |field: &Value| Some((field["name"].as_str()?.to_owned(), self.value(&field["type"])?));
                schema["fields"].as_array()?.iter().map(field).collect::<Option<Map<_, _>>>()?.into()
            }
            _ => return None,
        })
    }

    fn array(&mut self, schema: &Value) -> Option<Vec<Value>> {
        let mut items = Vec::new();
        loop {
            let count = match self.long()? {
                0 => return Some(items),
                // The block's size in bytes follows.
                negative @ ..0 => self.long().and(negative.checked_neg())?,
                count => count,
            };
            for _ in 0..count {
                let before = self.0.len();
                // Items that take no bytes would let a short record claim any number of them.
                items.push(self.value(schema).filter(|_| self.0.len() < before)?);
            }
        }
    }

    fn long(&mut self) -> Option<i64> {
        let mut bits = 0;
        for shift in (0..64).step_by(7) {
            let byte = *self.0.split_off_first()?;
            bits |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some((bits >> 1).cast_signed() ^ -(bits & 1).cast_signed());
            }
        }
        None
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = usize::try_from(self.long()?).ok()?;
        self.0.split_off(..length)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_datum_that_claims_more_than_it_has_is_refused_at_once() {
        let huge = [0xfe, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0x7f];
        for schema in [json!("string"), json!(["null"]), json!({ "type": "array", "items": "null" })] {
            assert_eq!(read_datum(&huge, &schema), None, "{schema}");
        }
        assert_eq!(read_datum(&[0xff; 11], &json!("long")), None);
        // One block of two items, with its size in bytes.
        assert_eq!(
            read_datum(&[3, 4, 1, 4, 0], &json!({ "type": "array", "items": "int" })),
            Some(json!([-1, 2]))
        );
    }
}
