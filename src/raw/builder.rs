use super::{Document, Kind, Malformed, Value};

/// An owned document, made by copying raw values. It is well formed after every step.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct DocumentBuf(Vec<u8>);

impl Default for DocumentBuf {
    fn default() -> Self {
        Document::EMPTY.into()
    }
}

impl From<Document<'_>> for DocumentBuf {
    fn from(document: Document<'_>) -> Self {
        Self(document.bytes().to_vec())
    }
}

impl DocumentBuf {
    pub fn of<'a>(name: &str, value: impl Into<Value<'a>>) -> Self {
        let mut document = Self::default();
        document.push(name.as_bytes(), value.into());
        document
    }

    /// The elements of an array.
    pub fn list<'a>(values: impl IntoIterator<Item = Value<'a>>) -> Self {
        let mut list = Self::default();
        for (index, value) in values.into_iter().enumerate() {
            list.push(itoa::Buffer::new().format(index).as_bytes(), value);
        }
        list
    }

    /// A copy of `source` without the fields of these names.
    pub fn without(source: Document<'_>, names: &[&str]) -> Result<Self, Malformed> {
        let mut copy = Self::default();
        for field in source.fields() {
            let (name, value) = field?;
            if !names.iter().any(|unwanted| unwanted.as_bytes() == name) {
                copy.push(name, value);
            }
        }
        Ok(copy)
    }

    pub fn push(&mut self, name: &[u8], value: Value<'_>) {
        self.push_parts(name, value.kind, &[value.bytes]);
    }

    pub fn push_unless_empty(&mut self, name: &[u8], document: &Self) {
        if document.view() != Document::EMPTY {
            self.push(name, document.view().into());
        }
    }

    pub fn push_text(&mut self, name: &[u8], text: &[u8]) {
        let length = (text.len() as u32 + 1).to_le_bytes();
        self.push_parts(name, Kind::String, &[&length, text, &[0]]);
    }

    pub fn push_uuid(&mut self, name: &[u8], uuid: [u8; 16]) {
        const LENGTH_AND_SUBTYPE: [u8; 5] = [16, 0, 0, 0, 4];
        self.push_parts(name, Kind::Binary, &[&LENGTH_AND_SUBTYPE, &uuid]);
    }

    pub fn push_timestamp(&mut self, name: &[u8], bits: u64) {
        self.push_parts(name, Kind::Timestamp, &[&bits.to_le_bytes()]);
    }

    pub fn push_int64(&mut self, name: &[u8], number: i64) {
        self.push_parts(name, Kind::Int64, &[&number.to_le_bytes()]);
    }

    pub fn push_double(&mut self, name: &[u8], number: f64) {
        self.push_parts(name, Kind::Double, &[&number.to_le_bytes()]);
    }

    pub fn push_decimal(&mut self, name: &[u8], bytes: [u8; 16]) {
        self.push_parts(name, Kind::Decimal, &[&bytes]);
    }

    fn push_parts(&mut self, name: &[u8], kind: Kind, parts: &[&[u8]]) {
        self.0.pop();
        self.0.push(kind as u8);
        self.0.extend_from_slice(name);
        self.0.push(0);
        parts.iter().for_each(|part| self.0.extend_from_slice(part));
        self.0.push(0);
        let length = self.0.len() as u32;
        self.0[..4].copy_from_slice(&length.to_le_bytes());
    }

    pub fn view(&self) -> Document<'_> {
        Document(&self.0)
    }
}

impl From<DocumentBuf> for bytes::Bytes {
    fn from(document: DocumentBuf) -> Self {
        document.0.into()
    }
}
