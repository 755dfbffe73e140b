//! Documents and values. They share a file because each can hold the other.

use super::framing::{Malformed, declared_length, split_at_nul};

/// A document or an array. Only its outer frame has been checked.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Document<'a>(pub(super) &'a [u8]);

impl<'a> Document<'a> {
    pub const EMPTY: Self = Self(&[5, 0, 0, 0, 0]);

    pub fn new(bytes: &'a [u8]) -> Result<Self, Malformed> {
        if bytes.len() >= 5 && declared_length(bytes)? == bytes.len() && bytes.ends_with(&[0]) {
            Ok(Self(bytes))
        } else {
            Err(Malformed::Length)
        }
    }

    pub fn bytes(self) -> &'a [u8] {
        self.0
    }

    #[inline]
    pub fn fields(self) -> Fields<'a> {
        Fields { rest: &self.0[4..self.0.len() - 1] }
    }

    /// The first field of this name.
    #[inline(always)]
    pub fn get(self, name: &str) -> Result<Option<Value<'a>>, Malformed> {
        for field in self.fields() {
            let (found, value) = field?;
            if found == name.as_bytes() {
                return Ok(Some(value));
            }
        }
        Ok(None)
    }

    /// The value at a dotted path. `None` if it is absent, or behind an array.
    pub fn at(self, path: &[u8]) -> Option<Value<'a>> {
        path.split(|&byte| byte == b'.').try_fold(self.into(), |parent: Value<'a>, name| {
            parent.as_document()?.fields().flatten().find(|(found, _)| *found == name).map(|(_, value)| value)
        })
    }
}

/// The names and values of a document, in stored order. Ends after the first error.
#[derive(Debug, Clone)]
pub struct Fields<'a> {
    rest: &'a [u8],
}

impl<'a> Fields<'a> {
    #[inline(always)]
    fn read(&mut self, tag: u8, rest: &'a [u8]) -> Result<(&'a [u8], Value<'a>), Malformed> {
        let (name, rest) = split_at_nul(rest)?;
        let (value, rest) = Value::split_off(tag, rest)?;
        self.rest = rest;
        Ok((name, value))
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Result<(&'a [u8], Value<'a>), Malformed>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let (&tag, rest) = std::mem::take(&mut self.rest).split_first()?;
        Some(self.read(tag, rest))
    }
}

/// A BSON type, numbered as on the wire.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[repr(u8)]
pub enum Kind {
    Double = 0x01,
    String = 0x02,
    Document = 0x03,
    Array = 0x04,
    Binary = 0x05,
    Undefined = 0x06,
    ObjectId = 0x07,
    Bool = 0x08,
    Date = 0x09,
    Null = 0x0a,
    Regex = 0x0b,
    DbPointer = 0x0c,
    Code = 0x0d,
    Symbol = 0x0e,
    CodeWithScope = 0x0f,
    Int32 = 0x10,
    Timestamp = 0x11,
    Int64 = 0x12,
    Decimal = 0x13,
    MaxKey = 0x7f,
    MinKey = 0xff,
}

/// A value as it is stored: its type and exactly its bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Value<'a> {
    pub(super) kind: Kind,
    pub(super) bytes: &'a [u8],
}

/// A value taken apart. Text is not known to be UTF-8.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Decoded<'a> {
    Double(f64),
    String(&'a [u8]),
    Document(Document<'a>),
    Array(Document<'a>),
    Binary { subtype: u8, bytes: &'a [u8] },
    Undefined,
    ObjectId([u8; 12]),
    Bool(bool),
    Date { millis: i64 },
    Null,
    Regex { pattern: &'a [u8], options: &'a [u8] },
    DbPointer { namespace: &'a [u8], id: [u8; 12] },
    Code(&'a [u8]),
    Symbol(&'a [u8]),
    CodeWithScope { code: &'a [u8], scope: Document<'a> },
    Int32(i32),
    Timestamp(u64),
    Int64(i64),
    Decimal([u8; 16]),
    MaxKey,
    MinKey,
}

const OLD_BINARY_SUBTYPE: u8 = 2;

impl<'a> Value<'a> {
    pub const MIN_KEY: Self = Self { kind: Kind::MinKey, bytes: &[] };
    pub const MAX_KEY: Self = Self { kind: Kind::MaxKey, bytes: &[] };
    pub const NULL: Self = Self { kind: Kind::Null, bytes: &[] };

    /// Takes one value of type `tag` off the front of `bytes`.
    #[inline(always)]
    pub(super) fn split_off(tag: u8, bytes: &'a [u8]) -> Result<(Self, &'a [u8]), Malformed> {
        let (kind, length) = match tag {
            0x01 => (Kind::Double, 8),
            0x02 => (Kind::String, 4 + declared_length(bytes)?),
            0x03 => (Kind::Document, declared_length(bytes)?),
            0x04 => (Kind::Array, declared_length(bytes)?),
            0x05 => (Kind::Binary, 5 + declared_length(bytes)?),
            0x06 => (Kind::Undefined, 0),
            0x07 => (Kind::ObjectId, 12),
            0x08 => (Kind::Bool, 1),
            0x09 => (Kind::Date, 8),
            0x0a => (Kind::Null, 0),
            0x0b => (Kind::Regex, bytes.len() - split_at_nul(split_at_nul(bytes)?.1)?.1.len()),
            0x0c => (Kind::DbPointer, 16 + declared_length(bytes)?),
            0x0d => (Kind::Code, 4 + declared_length(bytes)?),
            0x0e => (Kind::Symbol, 4 + declared_length(bytes)?),
            0x0f => (Kind::CodeWithScope, declared_length(bytes)?),
            0x10 => (Kind::Int32, 4),
            0x11 => (Kind::Timestamp, 8),
            0x12 => (Kind::Int64, 8),
            0x13 => (Kind::Decimal, 16),
            0x7f => (Kind::MaxKey, 0),
            0xff => (Kind::MinKey, 0),
            unknown => return Err(Malformed::Type(unknown)),
        };
        let (bytes, rest) = bytes.split_at_checked(length).ok_or(Malformed::Length)?;
        Ok((Self { kind, bytes }, rest))
    }

    pub fn array(elements: Document<'a>) -> Self {
        Self { kind: Kind::Array, bytes: elements.bytes() }
    }

    #[inline(always)]
    pub fn decode(self) -> Result<Decoded<'a>, Malformed> {
        let bytes = self.bytes;
        Ok(match self.kind {
            Kind::Double => Decoded::Double(f64::from_le_bytes(fixed(bytes)?)),
            Kind::String => Decoded::String(split_text(bytes)?.0),
            Kind::Document => Decoded::Document(Document::new(bytes)?),
            Kind::Array => Decoded::Array(Document::new(bytes)?),
            Kind::Binary => binary(bytes[4], &bytes[5..]),
            Kind::Undefined => Decoded::Undefined,
            Kind::ObjectId => Decoded::ObjectId(fixed(bytes)?),
            Kind::Bool => Decoded::Bool(bytes != [0]),
            Kind::Date => Decoded::Date { millis: i64::from_le_bytes(fixed(bytes)?) },
            Kind::Null => Decoded::Null,
            Kind::Regex => {
                let (pattern, rest) = split_at_nul(bytes)?;
                Decoded::Regex { pattern, options: split_at_nul(rest)?.0 }
            }
            Kind::DbPointer => {
                let (namespace, id) = split_text(bytes)?;
                Decoded::DbPointer { namespace, id: fixed(id)? }
            }
            Kind::Code => Decoded::Code(split_text(bytes)?.0),
            Kind::Symbol => Decoded::Symbol(split_text(bytes)?.0),
            Kind::CodeWithScope => {
                let (code, scope) = split_text(bytes.get(4..).ok_or(Malformed::Length)?)?;
                Decoded::CodeWithScope { code, scope: Document::new(scope)? }
            }
            Kind::Int32 => Decoded::Int32(i32::from_le_bytes(fixed(bytes)?)),
            Kind::Timestamp => Decoded::Timestamp(u64::from_le_bytes(fixed(bytes)?)),
            Kind::Int64 => Decoded::Int64(i64::from_le_bytes(fixed(bytes)?)),
            Kind::Decimal => Decoded::Decimal(fixed(bytes)?),
            Kind::MaxKey => Decoded::MaxKey,
            Kind::MinKey => Decoded::MinKey,
        })
    }

    #[inline]
    pub fn as_document(self) -> Option<Document<'a>> {
        Document::new(self.bytes_of(Kind::Document)?).ok()
    }

    #[inline]
    pub fn as_array(self) -> Option<Document<'a>> {
        Document::new(self.bytes_of(Kind::Array)?).ok()
    }

    #[inline]
    pub fn as_text(self) -> Option<&'a [u8]> {
        split_text(self.bytes_of(Kind::String)?).ok().map(|(text, _)| text)
    }

    #[inline]
    pub fn as_timestamp(self) -> Option<u64> {
        fixed(self.bytes_of(Kind::Timestamp)?).ok().map(u64::from_le_bytes)
    }

    #[inline]
    pub fn as_date(self) -> Option<i64> {
        fixed(self.bytes_of(Kind::Date)?).ok().map(i64::from_le_bytes)
    }

    /// A whole number of any numeric type but decimal: a shell writes `2` as a double.
    pub fn as_integer(self) -> Option<i64> {
        match self.decode().ok()? {
            Decoded::Int32(number) => Some(number.into()),
            Decoded::Int64(number) => Some(number),
            Decoded::Double(number) if number.fract() == 0.0 => Some(number as i64),
            _ => None,
        }
    }

    pub fn kind(self) -> Kind {
        self.kind
    }

    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    pub fn size(self) -> usize {
        self.bytes.len()
    }

    pub fn is_true(self) -> bool {
        self.kind == Kind::Bool && self.bytes != [0]
    }

    #[inline]
    fn bytes_of(self, kind: Kind) -> Option<&'a [u8]> {
        (self.kind == kind).then_some(self.bytes)
    }
}

impl<'a> From<Document<'a>> for Value<'a> {
    fn from(document: Document<'a>) -> Self {
        Self { kind: Kind::Document, bytes: document.bytes() }
    }
}

#[inline(always)]
fn fixed<const N: usize>(bytes: &[u8]) -> Result<[u8; N], Malformed> {
    bytes.try_into().map_err(|_| Malformed::Length)
}

#[inline(always)]
fn split_text(bytes: &[u8]) -> Result<(&[u8], &[u8]), Malformed> {
    let length = declared_length(bytes)?;
    match bytes[4..].split_at_checked(length) {
        Some(([text @ .., 0], rest)) => Ok((text, rest)),
        _ => Err(Malformed::Length),
    }
}

/// The old subtype repeats its length. A value that gets this wrong is kept whole, so that no byte is lost.
fn binary(subtype: u8, bytes: &[u8]) -> Decoded<'_> {
    let repeats_length =
        subtype == OLD_BINARY_SUBTYPE && declared_length(bytes).is_ok_and(|inner| inner + 4 == bytes.len());
    Decoded::Binary { subtype, bytes: if repeats_length { &bytes[4..] } else { bytes } }
}
