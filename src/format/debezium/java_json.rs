//! JSON as MongoDB's Java driver writes it. `IN_STRING` escapes it once more, to stand inside a JSON string.
//!
//! Debezium's keys are made of this text, so every space and escape in it decides a partition.

use std::io::Write;

use time::UtcDateTime;
use unicode_properties::{GeneralCategory, GeneralCategoryGroup, UnicodeGeneralCategory};

use crate::event::{Timestamp, hex_pair};
use crate::format::text::{
    find, is_plain, name_of_non_finite, repaired, sorted_flags, write_base64, write_if_plain,
    write_iso_seconds,
};
use crate::raw::{Decoded, Document, MAX_DEPTH, Malformed, Value};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    /// Version 1 "strict" JSON, with no space after a comma.
    Document,
    /// Relaxed JSON, with no space after a comma.
    Key,
    /// Relaxed JSON.
    UpdatedFields,
    /// Canonical JSON, with no space after a comma.
    Canonical,
}

pub struct JavaJson<'a, const IN_STRING: bool> {
    out: &'a mut Vec<u8>,
    style: Style,
    depth: usize,
    pub repaired_text: bool,
}

impl<'a, const IN_STRING: bool> JavaJson<'a, IN_STRING> {
    const QUOTE: &'static str = if IN_STRING { r#"\""# } else { "\"" };
    const BACKSLASH: &'static str = if IN_STRING { r"\\" } else { r"\" };

    pub fn new(out: &'a mut Vec<u8>, style: Style) -> Self {
        Self { out, style, depth: 0, repaired_text: false }
    }

    #[inline(always)]
    fn raw(&mut self, text: impl AsRef<[u8]>) {
        self.out.extend_from_slice(text.as_ref());
    }

    #[inline(always)]
    fn number(&mut self, number: impl itoa::Integer) {
        self.raw(itoa::Buffer::new().format(number));
    }

    #[inline(always)]
    fn comma(&mut self) {
        self.out.push(b',');
        if self.style == Style::UpdatedFields {
            self.out.push(b' ');
        }
    }

    /// Writes `items` between `brackets`, with commas.
    #[inline(always)]
    fn list<T>(
        &mut self,
        brackets: &[u8; 2],
        items: impl Iterator<Item = T>,
        mut write: impl FnMut(&mut Self, T) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        if self.depth == MAX_DEPTH {
            return Err(Malformed::Depth);
        }
        self.depth += 1;
        self.out.push(brackets[0]);
        let mut is_first = true;
        for item in items {
            if !std::mem::take(&mut is_first) {
                self.comma();
            }
            write(self, item)?;
        }
        self.out.push(brackets[1]);
        self.depth -= 1;
        Ok(())
    }

    pub fn fields<'f>(
        &mut self,
        fields: impl Iterator<Item = Result<(&'f [u8], Value<'f>), Malformed>>,
    ) -> Result<(), Malformed> {
        self.list(
            b"{}",
            fields,
            #[inline(always)]
            |json, field| {
                let (name, value) = field?;
                json.text(name);
                json.raw(": ");
                json.value(value)
            },
        )
    }

    fn array(&mut self, array: Document<'_>) -> Result<(), Malformed> {
        self.list(b"[]", array.fields(), |json, element| json.value(element?.1))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn value(&mut self, value: Value<'_>) -> Result<(), Malformed> {
        let strict = self.style == Style::Document;
        match value.decode()? {
            Decoded::String(text) => self.text(text),
            number if self.style == Style::Canonical && self.write_if_canonical_number(number) => {}
            Decoded::Int32(number) => self.number(number),
            Decoded::Int64(number) if strict => self.wrapped_int64(number),
            Decoded::Int64(number) => self.number(number),
            Decoded::Double(number) => self.double(number),
            Decoded::Document(document) => self.fields(document.fields())?,
            Decoded::Array(array) => self.array(array)?,
            Decoded::Bool(truth) => self.raw(if truth { "true" } else { "false" }),
            Decoded::Null => self.raw("null"),
            Decoded::ObjectId(id) => self.object_id(id),
            Decoded::Date { millis } => {
                self.wrapped("$date", |json| if strict { json.number(millis) } else { json.date(millis) })
            }
            other => self.rare(other, strict)?,
        }
        Ok(())
    }

    #[cold]
    fn write_if_canonical_number(&mut self, value: Decoded<'_>) -> bool {
        match value {
            Decoded::Int32(number) => {
                self.tagged("$numberInt", itoa::Buffer::new().format(number).as_bytes())
            }
            Decoded::Int64(number) => self.wrapped_int64(number),
            Decoded::Date { millis } => self.wrapped("$date", |json| json.wrapped_int64(millis)),
            Decoded::Double(number) if number.is_finite() => self.wrapped("$numberDouble", |json| {
                json.raw(Self::QUOTE);
                json.double(number);
                json.raw(Self::QUOTE);
            }),
            _ => return false,
        }
        true
    }

    fn rare(&mut self, value: Decoded<'_>, strict: bool) -> Result<(), Malformed> {
        match value {
            Decoded::Timestamp(bits) => {
                let Timestamp { seconds, increment } = Timestamp::from_bits(bits);
                self.wrapped("$timestamp", |json| {
                    json.pair(("t", |json| json.number(seconds)), ("i", |json| json.number(increment)))
                });
            }
            Decoded::Binary { subtype, bytes } => {
                let subtype = hex_pair(subtype).map(|digit| digit.to_ascii_uppercase());
                let (data, kind) =
                    (|json: &mut Self| json.base64(bytes), |json: &mut Self| json.text(&subtype));
                if strict {
                    self.pair(("$binary", data), ("$type", kind));
                } else {
                    self.wrapped("$binary", |json| json.pair(("base64", data), ("subType", kind)));
                }
            }
            Decoded::Regex { pattern, options } => {
                let options = sorted_flags(options);
                let (pattern, options) =
                    (|json: &mut Self| json.text(pattern), |json: &mut Self| json.text(&options));
                if strict {
                    self.pair(("$regex", pattern), ("$options", options));
                } else {
                    self.wrapped("$regularExpression", |json| {
                        json.pair(("pattern", pattern), ("options", options))
                    });
                }
            }
            Decoded::Decimal(bytes) => {
                self.tagged("$numberDecimal", bson::Decimal128::from_bytes(bytes).to_string().as_bytes())
            }
            Decoded::Code(code) => self.tagged("$code", code),
            Decoded::Symbol(symbol) => self.tagged("$symbol", symbol),
            Decoded::CodeWithScope { code, scope } => {
                let mut written = Ok(());
                self.pair(
                    ("$code", |json| json.text(code)),
                    ("$scope", |json| written = json.fields(scope.fields())),
                );
                written?;
            }
            Decoded::DbPointer { namespace, id } => {
                self.pair(("$ref", |json| json.text(namespace)), ("$id", |json| json.object_id(id)))
            }
            Decoded::Undefined => self.wrapped("$undefined", |json| json.raw("true")),
            Decoded::MinKey => self.wrapped("$minKey", |json| json.raw("1")),
            _ => self.wrapped("$maxKey", |json| json.raw("1")),
        }
        Ok(())
    }

    #[inline(always)]
    fn named(&mut self, name: &str, write: impl FnOnce(&mut Self)) {
        self.raw(Self::QUOTE);
        self.raw(name);
        self.raw(Self::QUOTE);
        self.raw(": ");
        write(self);
    }

    #[inline(always)]
    fn wrapped(&mut self, tag: &str, write: impl FnOnce(&mut Self)) {
        self.raw("{");
        self.named(tag, write);
        self.raw("}");
    }

    fn pair(&mut self, first: (&str, impl FnOnce(&mut Self)), second: (&str, impl FnOnce(&mut Self))) {
        self.raw("{");
        self.named(first.0, first.1);
        self.comma();
        self.named(second.0, second.1);
        self.raw("}");
    }

    fn tagged(&mut self, tag: &str, text: &[u8]) {
        self.wrapped(tag, |json| json.text(text));
    }

    fn wrapped_int64(&mut self, number: i64) {
        self.tagged("$numberLong", itoa::Buffer::new().format(number).as_bytes());
    }

    fn object_id(&mut self, id: [u8; 12]) {
        self.tagged("$oid", id.map(hex_pair).as_flattened());
    }

    fn base64(&mut self, bytes: &[u8]) {
        self.raw(Self::QUOTE);
        write_base64(self.out, bytes);
        self.raw(Self::QUOTE);
    }

    /// Java leaves out the zeros at the end of a fraction.
    fn date(&mut self, millis: i64) {
        match UtcDateTime::from_unix_timestamp(millis / 1000) {
            Ok(date) if millis >= 0 && date.year() <= 9999 => {
                self.raw(Self::QUOTE);
                write_iso_seconds(self.out, date);
                if millis % 1000 != 0 {
                    self.raw(".");
                    self.raw(itoa::Buffer::new().format(1000 + millis % 1000)[1..].trim_end_matches('0'));
                }
                self.raw("Z");
                self.raw(Self::QUOTE);
            }
            _ => self.wrapped_int64(millis),
        }
    }

    /// Like `Double.toString`. Where Debezium writes a bare `NaN` or `Infinity`, this stays valid JSON.
    fn double(&mut self, number: f64) {
        if !number.is_finite() {
            return self.tagged("$numberDouble", name_of_non_finite(number));
        }
        if number == 0.0 || (1e-3..1e7).contains(&number.abs()) {
            return self.raw(zmij::Buffer::new().format_finite(number));
        }
        let shortest = format!("{number:E}");
        let written = if shortest.contains('.') {
            write!(self.out, "{shortest}")
        } else {
            write!(self.out, "{number:.1E}")
        };
        written.expect("a vector takes any bytes");
    }

    #[inline(always)]
    fn text(&mut self, text: &[u8]) {
        self.raw(Self::QUOTE);
        if !write_if_plain(self.out, text) {
            self.escaped(text)
        }
        self.raw(Self::QUOTE);
    }

    fn escape(&mut self, letter: &str) {
        self.raw(Self::BACKSLASH);
        self.raw(letter);
    }

    fn escaped(&mut self, text: &[u8]) {
        let repaired = repaired(text);
        self.repaired_text |= matches!(repaired, std::borrow::Cow::Owned(_));
        let mut rest = repaired.chars();
        loop {
            let text = rest.as_str();
            let (plain, others) =
                text.split_at(find(text.as_bytes(), |byte| !is_plain(byte)).unwrap_or(text.len()));
            self.raw(plain);
            rest = others.chars();
            let Some(character) = rest.next() else { break };
            match character {
                '"' => self.escape(Self::QUOTE),
                '\\' => self.escape(Self::BACKSLASH),
                '\u{8}' => self.escape("b"),
                '\u{c}' => self.escape("f"),
                '\n' => self.escape("n"),
                '\r' => self.escape("r"),
                '\t' => self.escape("t"),
                _ if is_literal(character) => self.raw(character.encode_utf8(&mut [0; 4])),
                _ => {
                    for unit in character.encode_utf16(&mut [0; 2]) {
                        self.escape("u");
                        self.raw(unit.to_be_bytes().map(hex_pair).as_flattened());
                    }
                }
            }
        }
    }
}

/// The driver judges each UTF-16 unit by its category, so all beyond the basic plane is escaped.
fn is_literal(character: char) -> bool {
    use GeneralCategoryGroup::{Letter, Number, Punctuation, Symbol};
    if character.is_ascii() {
        return !character.is_ascii_control();
    }
    character.len_utf16() == 1
        && match character.general_category() {
            GeneralCategory::ModifierLetter => false,
            GeneralCategory::SpaceSeparator => true,
            _ => matches!(character.general_category_group(), Letter | Number | Punctuation | Symbol),
        }
}
