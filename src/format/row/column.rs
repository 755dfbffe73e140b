//! Columns: their types, and the names that they can have.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::decimal::{MAX_PRECISION, USUAL_SCALE};

pub const ID: &str = "_id";
pub const REST: &str = "_rest";
pub const VERSION: &str = "_version";
pub const DELETED: &str = "_deleted";
/// Only on stdout, where no topic tells the collections apart.
pub const NAMESPACE: &str = "_ns";

/// A row's own columns, and those that every PostgreSQL table has.
const RESERVED: [&str; 11] =
    [ID, REST, VERSION, DELETED, NAMESPACE, "tableoid", "xmin", "cmin", "xmax", "cmax", "ctid"];

/// PostgreSQL cuts longer names, which could make two the same.
pub const MAX_NAME_BYTES: usize = 63;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum ColumnType {
    /// It also takes ObjectIds and UUIDs, as text.
    String,
    Boolean,
    Int,
    Long,
    Double,
    Decimal {
        precision: u8,
        scale: u8,
    },
    Timestamp,
    Uuid,
    Bytes,
    /// It takes any value.
    Json,
}

/// Each type's own name comes first, and then what MongoDB and SQL call it.
const TYPE_NAMES: [(ColumnType, &[&str]); 10] = [
    (ColumnType::String, &["string", "objectid", "text"]),
    (ColumnType::Boolean, &["boolean", "bool"]),
    (ColumnType::Int, &["int", "int32", "integer"]),
    (ColumnType::Long, &["long", "int64", "bigint"]),
    (ColumnType::Double, &["double", "float64", "number"]),
    (ColumnType::DECIMAL, &["decimal", "numeric"]),
    (ColumnType::Timestamp, &["timestamp", "date"]),
    (ColumnType::Uuid, &["uuid"]),
    (ColumnType::Bytes, &["bytes", "bindata", "binary"]),
    (ColumnType::Json, &["json", "object", "array"]),
];

impl ColumnType {
    /// Where nothing says what precision is needed.
    pub const DECIMAL: Self = Self::Decimal { precision: MAX_PRECISION, scale: USUAL_SCALE };
}

impl FromStr for ColumnType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase().replace(' ', "");
        let named = |name| TYPE_NAMES.iter().find(|(_, names)| names.contains(&name)).map(|&(kind, _)| kind);
        match text.strip_suffix(')').and_then(|it| it.split_once('(')) {
            Some((name, digits)) if named(name) == Some(Self::DECIMAL) => {
                let (precision, scale) = digits.split_once(',').unwrap_or((digits, "0"));
                match (precision.parse(), scale.parse()) {
                    (Ok(precision @ 1..=MAX_PRECISION), Ok(scale)) if scale <= precision => {
                        Ok(Self::Decimal { precision, scale })
                    }
                    _ => {
                        Err(format!("write decimal(P,S), with P from 1 to {MAX_PRECISION} and S from 0 to P"))
                    }
                }
            }
            _ => named(&text).ok_or_else(|| {
                let names = TYPE_NAMES.map(|(_, names)| names[0]).join(", ");
                format!("choose from {names} and decimal(P,S)")
            }),
        }
    }
}

impl fmt::Display for ColumnType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Decimal { precision, scale } => write!(f, "decimal({precision},{scale})"),
            _ => TYPE_NAMES
                .iter()
                .filter(|(kind, _)| kind == self)
                .try_for_each(|(_, names)| f.write_str(names[0])),
        }
    }
}

impl From<ColumnType> for String {
    fn from(kind: ColumnType) -> Self {
        kind.to_string()
    }
}

impl TryFrom<String> for ColumnType {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Column {
    /// The field's dotted path.
    pub path: String,
    #[serde(rename = "type")]
    pub kind: ColumnType,
}

impl Column {
    pub fn name(&self) -> String {
        self.path.replace('.', "_")
    }

    /// Whether the field at `path` would have this column's name. Many databases ignore letter case.
    pub fn has_name_of(&self, path: &str) -> bool {
        let folded = |byte: u8| if byte == b'.' { b'_' } else { byte.to_ascii_lowercase() };
        self.path.len() == path.len() && self.path.bytes().map(folded).eq(path.bytes().map(folded))
    }

    /// Whether the field at `path` has a name that both Avro and SQL databases take.
    pub fn is_legal_path(path: &str) -> bool {
        path.len() <= MAX_NAME_BYTES
            && path.split('.').all(|name| is_legal_part(name.as_bytes()))
            && !path.starts_with(|first: char| first.is_ascii_digit())
            && !RESERVED.iter().any(|reserved| reserved.eq_ignore_ascii_case(path))
    }
}

/// Whether a field's name can be a column's name, or a part of one.
pub fn is_legal_part(name: &[u8]) -> bool {
    !name.is_empty() && name.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// `parent` is empty at the top of a document.
pub fn path_within(parent: &str, name: &str) -> String {
    if parent.is_empty() { name.to_owned() } else { format!("{parent}.{name}") }
}
