use serde_json::Value;

use super::read::MAGIC_BYTE;
use crate::format::text::repaired;

/// Appends a datum. Avro writes no names or types, so the caller must follow the schema's order.
pub struct Avro<'a> {
    out: &'a mut Vec<u8>,
    /// Whether any text so far was not UTF-8.
    pub repaired_text: bool,
}

impl<'a> Avro<'a> {
    #[inline]
    pub fn with_header(out: &'a mut Vec<u8>, schema_id: u32) -> Self {
        out.push(MAGIC_BYTE);
        out.extend(schema_id.to_be_bytes());
        Self { out, repaired_text: false }
    }

    /// Also for an `int`, the count of an array's items, and the branch of a union.
    #[inline(always)]
    pub fn long(&mut self, number: i64) {
        let mut rest = ((number << 1) ^ (number >> 63)).cast_unsigned();
        while rest >= 0x80 {
            self.out.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        self.out.push(rest as u8);
    }

    /// The branch of `["null", T]`. A value must follow if it `is_present`.
    #[inline(always)]
    pub fn presence(&mut self, is_present: bool) {
        self.long(is_present.into());
    }

    #[inline]
    pub fn optional_long(&mut self, number: Option<i64>) {
        self.presence(number.is_some());
        number.into_iter().for_each(|number| self.long(number));
    }

    #[inline(always)]
    pub fn boolean(&mut self, truth: bool) {
        self.out.push(truth.into());
    }

    #[inline(always)]
    pub fn double(&mut self, number: f64) {
        self.out.extend(number.to_le_bytes());
    }

    #[inline(always)]
    pub fn bytes(&mut self, bytes: &[u8]) {
        self.long(bytes.len() as i64);
        self.out.extend_from_slice(bytes);
    }

    #[inline(always)]
    pub fn text(&mut self, text: &[u8]) {
        if text.is_ascii() {
            return self.bytes(text);
        }
        let valid = repaired(text);
        self.repaired_text |= matches!(valid, std::borrow::Cow::Owned(_));
        self.bytes(valid.as_bytes());
    }

    /// A value in JSON, by its schema of Kafka Connect's. That may have only structs, arrays, strings and integers.
    pub fn connect_value(&mut self, schema: &Value, value: &Value) {
        if schema["optional"] == true {
            self.presence(!value.is_null());
        }
        match value {
            Value::String(text) => self.text(text.as_bytes()),
            Value::Number(number) => self.long(number.as_i64().unwrap_or_default()),
            Value::Array(items) => {
                for item in items {
                    self.long(1);
                    self.connect_value(&schema["items"], item);
                }
                self.long(0);
            }
            Value::Object(_) => {
                for field in schema["fields"].as_array().into_iter().flatten() {
                    self.connect_value(field, &value[field["field"].as_str().unwrap_or_default()]);
                }
            }
            Value::Null | Value::Bool(_) => {}
        }
    }

    /// A string whose length is known only once `write` has appended it.
    #[inline]
    pub fn text_with<T>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let start = self.out.len();
        let outcome = write(self.out);
        let end = self.out.len();
        self.long((end - start) as i64);
        let length_bytes = self.out.len() - end;
        self.out[start..].rotate_right(length_bytes);
        outcome
    }
}
