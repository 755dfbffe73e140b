//! The `_id` values and index keys that mark the progress of a scan.

use std::cmp::Ordering;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use serde::{Deserialize, Serialize};

use crate::raw::{Document, DocumentBuf, Value};

/// The document `{_id: ...}`. It is stored as its bytes, because JSON does not keep every value as it is.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Id(DocumentBuf);

impl Id {
    pub fn new(value: Value<'_>) -> Self {
        Self(DocumentBuf::of("_id", value))
    }

    pub fn of(document: Document<'_>) -> Option<Self> {
        document.get("_id").ok()?.map(Self::new)
    }

    pub fn document(&self) -> Document<'_> {
        self.0.view()
    }

    pub fn bytes(&self) -> &[u8] {
        self.document().bytes()
    }

    pub fn value(&self) -> Value<'_> {
        self.document().get("_id").ok().flatten().unwrap_or(Value::NULL)
    }
}

/// Ids are ordered by their bytes, so that they can be kept in a set. This is not the server's order.
impl Ord for Id {
    fn cmp(&self, other: &Self) -> Ordering {
        self.bytes().cmp(other.bytes())
    }
}

impl PartialOrd for Id {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl TryFrom<String> for Id {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64.decode(text).unwrap_or_default();
        Document::new(&bytes).ok().and_then(Self::of).ok_or("an _id is not BSON in base64")
    }
}

impl From<Id> for String {
    fn from(id: Id) -> Self {
        BASE64.encode(id.bytes())
    }
}

/// A small document, such as a key or its pattern. It is stored as its bytes, like an [`Id`].
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Key(pub DocumentBuf);

impl Key {
    pub fn fields(&self) -> impl Iterator<Item = (&[u8], Value<'_>)> {
        self.0.view().fields().flatten()
    }

    pub fn names(&self) -> impl Iterator<Item = &[u8]> {
        self.fields().map(|(name, _)| name)
    }

    /// The key with its names alone, since a value can be of any size.
    pub(super) fn without_values(&self) -> Self {
        let mut names = DocumentBuf::default();
        self.names().for_each(|name| names.push(name, Value::NULL));
        Self(names)
    }

    /// Whether every field is `MaxKey`. The last chunk includes that key, but a range of an index cannot, because its
    /// end is exclusive.
    pub fn is_top(&self) -> bool {
        self.fields().all(|(_, value)| value == Value::MAX_KEY)
    }

    /// Whether the first field is `"hashed"`, if this is the pattern of a shard key or of its index.
    pub fn begins_with_hash(&self) -> bool {
        self.fields().next().is_some_and(|(_, direction)| direction.as_text().is_some())
    }

    /// The names in a document key, if this is the pattern of its shard key.
    pub fn names_with_id(&self) -> impl Iterator<Item = &[u8]> {
        self.names().chain(Some(b"_id".as_slice()).filter(|id| !self.names().any(|name| name == *id)))
    }

    /// The document key as the oplog gives it: a field that the document lacks is left out.
    pub fn document_key(&self, document: Document<'_>) -> DocumentBuf {
        let mut key = DocumentBuf::default();
        for name in self.names_with_id() {
            document.at(name).into_iter().for_each(|value| key.push(name, value));
        }
        key
    }
}

impl TryFrom<String> for Key {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64.decode(text).unwrap_or_default();
        Document::new(&bytes).map(|key| Self(key.into())).map_err(|_| "a key is not BSON in base64")
    }
}

impl From<Key> for String {
    fn from(key: Key) -> Self {
        BASE64.encode(key.0.view().bytes())
    }
}
