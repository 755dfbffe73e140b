//! Extended JSON v2, compact, with fields in stored order.

use time::UtcDateTime;

use super::text::{
    is_plain, name_of_non_finite, sorted_flags, write_base64, write_iso_seconds, write_quoted,
};
use crate::event::{Timestamp, hex_pair};
use crate::raw::{Decoded, Document, MAX_DEPTH, Malformed, Value};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum JsonMode {
    /// Plain numbers and readable dates
    Relaxed,
    /// Keeps the BSON type of every number
    Canonical,
}

pub struct Json<'a> {
    pub(super) out: &'a mut Vec<u8>,
    mode: JsonMode,
    depth: usize,
    pub(super) repaired_text: bool,
}

impl<'a> Json<'a> {
    pub fn new(out: &'a mut Vec<u8>, mode: JsonMode) -> Self {
        Self { out, mode, depth: 0, repaired_text: false }
    }

    /// Whether any text so far was not UTF-8.
    pub fn repaired_text(&self) -> bool {
        self.repaired_text
    }

    /// Bytes that are JSON already.
    #[inline(always)]
    pub fn raw(&mut self, json: impl AsRef<[u8]>) {
        self.out.extend_from_slice(json.as_ref());
    }

    #[inline(always)]
    pub fn text(&mut self, text: &[u8]) {
        self.repaired_text |= !write_quoted(self.out, text);
    }

    /// A string whose text `write` appends, unescaped.
    #[inline]
    pub fn text_with<T>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let start = self.out.len();
        self.out.push(b'"');
        let outcome = write(self.out);
        if self.out[start + 1..].iter().all(|&byte| is_plain(byte)) {
            self.out.push(b'"');
        } else {
            let quote_and_text = self.out.split_off(start);
            self.text(&quote_and_text[1..]);
        }
        outcome
    }

    #[inline(always)]
    pub fn number(&mut self, number: impl itoa::Integer) {
        self.raw(itoa::Buffer::new().format(number));
    }

    /// Writes `items` between `brackets`, with commas.
    #[inline(always)]
    pub fn list<T>(
        &mut self,
        brackets: &[u8; 2],
        items: impl Iterator<Item = T>,
        mut write: impl FnMut(&mut Self, T) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        self.out.push(brackets[0]);
        // Not `enumerate`: it is not inlined, and costs a tenth of the time.
        let mut is_first = true;
        for item in items {
            if !std::mem::take(&mut is_first) {
                self.out.push(b',');
            }
            write(self, item)?;
        }
        self.out.push(brackets[1]);
        Ok(())
    }

    #[inline(always)]
    pub fn field(&mut self, name: &[u8], value: Value<'_>) -> Result<(), Malformed> {
        self.text(name);
        self.out.push(b':');
        self.value(value)
    }

    pub fn document(&mut self, document: Document<'_>) -> Result<(), Malformed> {
        self.nested(|json| {
            json.list(
                b"{}",
                document.fields(),
                #[inline(always)]
                |json, field| {
                    let (name, value) = field?;
                    json.field(name, value)
                },
            )
        })
    }

    fn array(&mut self, array: Document<'_>) -> Result<(), Malformed> {
        self.nested(|json| json.list(b"[]", array.fields(), |json, element| json.value(element?.1)))
    }

    #[inline(always)]
    pub(super) fn nested(
        &mut self,
        write: impl FnOnce(&mut Self) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        if self.depth == MAX_DEPTH {
            return Err(Malformed::Depth);
        }
        self.depth += 1;
        let written = write(self);
        self.depth -= 1;
        written
    }

    #[inline(always)]
    pub fn value(&mut self, value: Value<'_>) -> Result<(), Malformed> {
        match value.decode()? {
            Decoded::String(text) => self.text(text),
            Decoded::Int32(number) => self.int32(number),
            Decoded::Int64(number) => self.int64(number),
            Decoded::Double(number) => self.double(number),
            Decoded::Document(document) => self.document(document)?,
            Decoded::Array(array) => self.array(array)?,
            Decoded::Bool(truth) => self.raw(if truth { "true" } else { "false" }),
            Decoded::Null => self.raw("null"),
            Decoded::ObjectId(id) => self.object_id(id),
            Decoded::Date { millis } => self.date(millis),
            Decoded::Timestamp(bits) => self.timestamp(Timestamp::from_bits(bits)),
            Decoded::Binary { subtype, bytes } => self.binary(subtype, bytes),
            Decoded::Decimal(bytes) => {
                self.tagged("$numberDecimal", bson::Decimal128::from_bytes(bytes).to_string().as_bytes());
            }
            Decoded::Regex { pattern, options } => self.regex(pattern, options),
            Decoded::Code(code) => self.tagged("$code", code),
            Decoded::Symbol(symbol) => self.tagged("$symbol", symbol),
            Decoded::CodeWithScope { code, scope } => {
                self.raw(r#"{"$code":"#);
                self.text(code);
                self.raw(r#","$scope":"#);
                self.document(scope)?;
                self.raw("}");
            }
            Decoded::DbPointer { namespace, id } => {
                self.raw(r#"{"$dbPointer":{"$ref":"#);
                self.text(namespace);
                self.raw(r#","$id":"#);
                self.object_id(id);
                self.raw("}}");
            }
            Decoded::Undefined => self.raw(r#"{"$undefined":true}"#),
            Decoded::MinKey => self.raw(r#"{"$minKey":1}"#),
            Decoded::MaxKey => self.raw(r#"{"$maxKey":1}"#),
        }
        Ok(())
    }

    /// `{"<tag>":"<text>"}`
    fn tagged(&mut self, tag: &str, text: &[u8]) {
        self.raw("{\"");
        self.raw(tag);
        self.raw("\":");
        self.text(text);
        self.raw("}");
    }

    #[inline]
    pub fn int32(&mut self, number: impl itoa::Integer) {
        match self.mode {
            JsonMode::Relaxed => self.number(number),
            JsonMode::Canonical => self.tagged("$numberInt", itoa::Buffer::new().format(number).as_bytes()),
        }
    }

    #[inline]
    pub fn int64(&mut self, number: i64) {
        match self.mode {
            JsonMode::Relaxed => self.number(number),
            JsonMode::Canonical => self.canonical_int64(number),
        }
    }

    fn canonical_int64(&mut self, number: i64) {
        self.tagged("$numberLong", itoa::Buffer::new().format(number).as_bytes());
    }

    fn double(&mut self, number: f64) {
        if !number.is_finite() {
            return self.tagged("$numberDouble", name_of_non_finite(number));
        }
        let mut buffer = zmij::Buffer::new();
        let digits = buffer.format_finite(number);
        match self.mode {
            JsonMode::Relaxed => self.raw(digits),
            JsonMode::Canonical => {
                self.raw(r#"{"$numberDouble":""#);
                self.out.extend(digits.bytes().map(|byte| byte.to_ascii_uppercase()));
                self.raw(r#""}"#);
            }
        }
    }

    fn object_id(&mut self, id: [u8; 12]) {
        self.raw(r#"{"$oid":""#);
        self.raw(id.map(hex_pair).as_flattened());
        self.raw(r#""}"#);
    }

    pub fn timestamp(&mut self, ts: Timestamp) {
        self.raw(r#"{"$timestamp":{"t":"#);
        self.number(ts.seconds);
        self.raw(r#","i":"#);
        self.number(ts.increment);
        self.raw("}}");
    }

    /// Only the years 1970 to 9999 have a readable form.
    pub fn date(&mut self, millis: i64) {
        self.raw(r#"{"$date":"#);
        let readable = self.mode == JsonMode::Relaxed && millis >= 0;
        match UtcDateTime::from_unix_timestamp(millis / 1000) {
            Ok(date) if readable && date.year() <= 9999 => self.iso_date(date, (millis % 1000) as u16),
            _ => self.canonical_int64(millis),
        }
        self.raw("}");
    }

    fn iso_date(&mut self, date: UtcDateTime, millis: u16) {
        self.raw("\"");
        write_iso_seconds(self.out, date);
        if millis != 0 {
            self.raw(".");
            self.raw([millis / 100, millis / 10 % 10, millis % 10].map(|digit| b'0' + digit as u8));
        }
        self.raw("Z\"");
    }

    fn binary(&mut self, subtype: u8, bytes: &[u8]) {
        self.raw(r#"{"$binary":{"base64":""#);
        write_base64(self.out, bytes);
        self.raw(r#"","subType":""#);
        self.raw(hex_pair(subtype));
        self.raw(r#""}}"#);
    }

    fn regex(&mut self, pattern: &[u8], options: &[u8]) {
        self.raw(r#"{"$regularExpression":{"pattern":"#);
        self.text(pattern);
        self.raw(r#","options":"#);
        self.text(&sorted_flags(options));
        self.raw("}}");
    }
}
