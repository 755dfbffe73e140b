//! Writes Extended JSON as BSON while it is parsed.
//!
//! A tree of JSON values takes a hundred times the room of its text, so none is built. Memory is bounded by the BSON
//! that has been written, and by the longest string.

use std::cell::Cell;
use std::fmt;
use std::io::{self, Read};

use bson::spec::ElementType;
use bson::{Bson, RawDocument};
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};

use super::entry::{MAX_ENTRY_BYTES, unreadable};
use crate::raw::{Document, MAX_DEPTH};

/// A binary value is held as base64, a third larger, until its wrapper ends.
const MAX_OUTPUT_BYTES: usize = MAX_ENTRY_BYTES / 3 * 4;

/// The text of one value. A string of control characters takes six bytes for each.
const MAX_TOKEN_BYTES: usize = 6 * MAX_ENTRY_BYTES;

/// An object with one of these keys is a wrapper: it stands for a value of a type that JSON lacks.
const WRAPPER_KEYS: [&str; 16] = [
    "$binary",
    "$code",
    "$date",
    "$dbPointer",
    "$maxKey",
    "$minKey",
    "$numberDecimal",
    "$numberDouble",
    "$numberInt",
    "$numberLong",
    "$oid",
    "$regularExpression",
    "$symbol",
    "$timestamp",
    "$undefined",
    "$uuid",
];

/// As many as a `$dbPointer` has, the largest wrapper apart from code with a scope.
const MAX_VALUES_IN_WRAPPER: usize = 4;

/// No message quotes the input, which holds users' documents.
#[derive(Debug, Clone, Copy, thiserror::Error)]
enum Refusal {
    #[error("is larger than {MAX_ENTRY_BYTES} bytes as BSON")]
    TooLarge,
    #[error("is not JSON: recursion limit exceeded, at {MAX_DEPTH} levels of nesting")]
    TooDeep,
    #[error("is not valid Extended JSON v2, which mongoexport writes since 4.2: the fault is in {0}")]
    Invalid(&'static str),
}

/// Reads one object, and no byte beyond it.
pub fn read_document(input: impl Read) -> Result<Vec<u8>, String> {
    let token_bytes = Cell::new(0);
    let mut parser = serde_json::Deserializer::from_reader(TokenLimit { input, token_bytes: &token_bytes });
    parser.disable_recursion_limit();
    let mut writer =
        Writer { out: Vec::new(), depth: 0, values: 0, token_bytes: &token_bytes, refusal: None };
    let refusal = match writer.deserialize(&mut parser) {
        Ok(ElementType::EmbeddedDocument) if writer.out.len() <= MAX_ENTRY_BYTES => return Ok(writer.out),
        Ok(ElementType::EmbeddedDocument) => Refusal::TooLarge,
        Ok(_) => Refusal::Invalid("its top level"),
        Err(error) => match writer.refusal {
            Some(refusal) => refusal,
            None if token_bytes.get() > MAX_TOKEN_BYTES => Refusal::TooLarge,
            None if error.is_eof() || error.is_io() => return Err(unreadable(error.into())),
            None => return Err(format!("is not JSON: {error} of the entry")),
        },
    };
    Err(refusal.to_string())
}

/// The parser gathers a whole string before the writer sees it, so only the input can put a limit on that.
struct TokenLimit<'a, R> {
    input: R,
    token_bytes: &'a Cell<usize>,
}

impl<R: Read> Read for TokenLimit<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.token_bytes.get() > MAX_TOKEN_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        let read = self.input.read(buffer)?;
        self.token_bytes.set(self.token_bytes.get() + read);
        Ok(read)
    }
}

/// Appends the bytes of each value that it visits, and returns the value's type.
struct Writer<'a> {
    out: Vec<u8>,
    depth: usize,
    /// How many it has written, those within wrappers included.
    values: usize,
    token_bytes: &'a Cell<usize>,
    /// The parser's own error can carry only text.
    refusal: Option<Refusal>,
}

impl Writer<'_> {
    fn refuse<E: de::Error>(&mut self, refusal: Refusal) -> E {
        E::custom(self.refusal.insert(refusal))
    }

    fn append<E: de::Error>(&mut self, bytes: &[u8]) -> Result<(), E> {
        if self.out.len() + bytes.len() > MAX_OUTPUT_BYTES {
            return Err(self.refuse(Refusal::TooLarge));
        }
        self.token_bytes.set(0);
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    /// Writes an element's name, and returns the place of its type, which is known only after its value.
    fn begin_element<E: de::Error>(&mut self, name: &str) -> Result<usize, E> {
        let type_at = self.out.len();
        self.append(&[0])?;
        self.append(name.as_bytes())?;
        self.append(&[0]).map(|()| type_at)
    }

    /// Returns where the document or array starts.
    fn open<E: de::Error>(&mut self) -> Result<usize, E> {
        if self.depth == MAX_DEPTH {
            return Err(self.refuse(Refusal::TooDeep));
        }
        self.depth += 1;
        let start = self.out.len();
        self.append(&[0; 4]).map(|()| start)
    }

    fn close<E: de::Error>(&mut self, start: usize) -> Result<(), E> {
        self.depth -= 1;
        self.append(&[0])?;
        let length = (self.out.len() - start) as u32;
        self.out[start..start + 4].copy_from_slice(&length.to_le_bytes());
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &mut Writer<'_> {
    type Value = ElementType;

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<ElementType, D::Error> {
        self.values += 1;
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for &mut Writer<'_> {
    type Value = ElementType;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<ElementType, E> {
        Ok(ElementType::Null)
    }

    fn visit_bool<E: de::Error>(self, truth: bool) -> Result<ElementType, E> {
        self.append(&[truth.into()]).map(|()| ElementType::Boolean)
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<ElementType, E> {
        match i32::try_from(number) {
            Ok(small) => self.append(&small.to_le_bytes()).map(|()| ElementType::Int32),
            Err(_) => self.append(&number.to_le_bytes()).map(|()| ElementType::Int64),
        }
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<ElementType, E> {
        match i64::try_from(number) {
            Ok(signed) => self.visit_i64(signed),
            Err(_) => self.visit_f64(number as f64),
        }
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<ElementType, E> {
        self.append(&number.to_le_bytes()).map(|()| ElementType::Double)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<ElementType, E> {
        self.append(&(text.len() as u32 + 1).to_le_bytes())?;
        self.append(text.as_bytes())?;
        self.append(&[0]).map(|()| ElementType::String)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<ElementType, A::Error> {
        let start = self.open()?;
        for index in 0_usize.. {
            let type_at = self.begin_element(itoa::Buffer::new().format(index))?;
            let Some(kind) = elements.next_element_seed(&mut *self)? else {
                self.out.truncate(type_at);
                break;
            };
            self.out[type_at] = kind as u8;
        }
        self.close(start).map(|()| ElementType::Array)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<ElementType, A::Error> {
        let (start, values_before, mut wrapper_key) = (self.open()?, self.values, None);
        while let Some(name) = fields.next_key::<String>()? {
            if name.contains('\0') {
                return Err(self.refuse(Refusal::Invalid("a name with a NUL")));
            }
            if name.starts_with('$') {
                wrapper_key = wrapper_key.or_else(|| WRAPPER_KEYS.into_iter().find(|&key| key == name));
            }
            let type_at = self.begin_element(&name)?;
            drop(name);
            self.out[type_at] = fields.next_value_seed(&mut *self)? as u8;
        }
        self.close(start)?;
        let Some(wrapper_key) = wrapper_key else { return Ok(ElementType::EmbeddedDocument) };
        let wrapper = self.out.split_off(start);
        let is_small = self.values - values_before <= MAX_VALUES_IN_WRAPPER;
        let value = code_with_scope(&wrapper).or_else(|| is_small.then(|| wrapped_value(&wrapper))?);
        let (kind, bytes) = value.ok_or_else(|| self.refuse(Refusal::Invalid(wrapper_key)))?;
        self.append(&bytes).map(|()| kind)
    }
}

/// The `bson` crate knows what each wrapper means, but takes it only as a tree.
fn wrapped_value(wrapper: &[u8]) -> Option<(ElementType, Vec<u8>)> {
    let fields = bson::Document::try_from(RawDocument::from_bytes(wrapper).ok()?).ok()?;
    let value = Bson::try_from(Bson::from(fields).into_relaxed_extjson()).ok()?;
    let kind = value.element_type();
    let holder = bson::doc! { "": value }.to_vec().ok()?;
    Some((kind, Document::new(&holder).ok()?.get("").ok()??.bytes().to_vec()))
}

/// A scope can be as large as any document, so it is not made into a tree.
fn code_with_scope(wrapper: &[u8]) -> Option<(ElementType, Vec<u8>)> {
    let wrapper = Document::new(wrapper).ok().filter(|it| it.fields().count() == 2)?;
    let code = wrapper.get("$code").ok()?.filter(|code| code.as_text().is_some())?.bytes();
    let scope = wrapper.get("$scope").ok()??.as_document()?.bytes();
    let length = (4 + code.len() + scope.len()) as u32;
    Some((ElementType::JavaScriptCodeWithScope, [&length.to_le_bytes()[..], code, scope].concat()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{on_main_stack, seeded};

    const EVERY_TYPE: &str = r#"{"a":[1,-2147483649,18446744073709551615,-0.0,1e3,"é\u0000",true,null,{},[]],
        "b":{"$binary":{"base64":"AQI=","subType":"02"}},"c":{"$code":"f"},
        "d":{"$scope":{"x":{"$numberLong":"1"},"y":[1,2,3,4]},"$code":"f"},"e":{"$date":{"$numberLong":"-5"}},
        "f":{"$date":"2026-01-31T12:00:00.5Z"},"g":{"$dbPointer":{"$ref":"a.b","$id":{"$oid":"56e1fc72e0c917e9c4714161"}}},
        "h":{"$maxKey":1},"i":{"$minKey":1},"j":{"$numberDecimal":"1.10"},"k":{"$numberDouble":"NaN"},
        "l":{"$numberInt":"7"},"m":{"$regularExpression":{"pattern":"a","options":"i"}},"n":{"$symbol":"s"},
        "o":{"$timestamp":{"t":4294967295,"i":1}},"p":{"$undefined":true},
        "q":{"$uuid":"73ffd264-44b3-4c69-90e8-e7d1dfc035d4"},"r":{"$ref":"c","$id":1},"s":{"$scope":{},"$v":2}}"#;

    #[test]
    fn every_type_is_written_as_the_bson_crate_writes_it() {
        let tree: serde_json::Map<_, _> = serde_json::from_str(EVERY_TYPE).unwrap();
        let expected = bson::Document::try_from(tree).unwrap().to_vec().unwrap();
        let text = format!("{EVERY_TYPE},next");
        let mut input = text.as_bytes();
        assert_eq!(read_document(&mut input), Ok(expected));
        assert_eq!(input, b",next");
    }

    #[test]
    fn a_wrapper_that_is_not_quite_one_is_refused() {
        for (value, fault) in [
            (r#"{"$type":"00","$binary":"AA=="}"#, "$binary"),
            (r#"{"$date":[1,2,3,4,5]}"#, "$date"),
            (r#"{"a\u0000":1}"#, "a name with a NUL"),
        ] {
            let refusal = read_document(format!(r#"{{"a":{value}}}"#).as_bytes());
            assert_eq!(refusal, Err(Refusal::Invalid(fault).to_string()), "{value}");
        }
    }

    #[test]
    fn nesting_is_followed_as_deep_as_a_server_can_store_it() {
        let read = |depth| {
            let text = format!("{}1{}", r#"{"a":"#.repeat(depth), "}".repeat(depth));
            on_main_stack(|| read_document(text.as_bytes()).map(drop))
        };
        assert_eq!((read(MAX_DEPTH), read(MAX_DEPTH + 1)), (Ok(()), Err(Refusal::TooDeep.to_string())));
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn damaged_text_is_refused_or_gives_sound_bson(at in 0..EVERY_TYPE.len(), byte in 0x20..0x7f_u8) {
            let mut text = EVERY_TYPE.as_bytes().to_vec();
            text[at] = byte;
            if let Ok(bytes) = read_document(&text[..]) {
                prop_assert!(bson::Document::try_from(RawDocument::from_bytes(&bytes).unwrap()).is_ok());
            }
        }
    }
}
