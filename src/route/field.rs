use std::fmt;
use std::str::FromStr;

use super::spelling::fold_case;
use crate::raw::{Document, Value};

const MAX_NAMES: usize = 200;

/// A dotted path in a rule. It has names only: what it does at an array is up to the rule.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FieldPath(String);

impl FromStr for FieldPath {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let path = Self(text.to_owned());
        // Each of these would match nothing, and leave in what the rule was meant to take out.
        if path.names().any(|name| name.trim() != name || name.is_empty()) || path.names().count() > MAX_NAMES
        {
            Err("write up to 200 field names joined by dots, such as address.city")
        } else if path.names().any(is_array_step) {
            Err("a path takes no array index or wildcard: items.price means the price in every item")
        } else {
            Ok(path)
        }
    }
}

fn is_array_step(name: &str) -> bool {
    name.bytes().all(|byte| byte.is_ascii_digit()) || name == "$" || name.contains(['*', '['])
}

impl FieldPath {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.split('.')
    }

    /// The dotted path of the document that holds the field. `None` at the top level.
    pub fn parent(&self) -> Option<&str> {
        self.0.rsplit_once('.').map(|(parent, _)| parent)
    }

    pub fn last_name(&self) -> &str {
        self.0.rsplit_once('.').map_or(&self.0, |(_, name)| name)
    }

    pub fn is_in_id(&self) -> bool {
        self.names().next() == Some("_id")
    }

    /// Whether `drop` or `hash` would reach into `_id` by it, as they ignore letter case.
    pub fn hides_id(&self) -> bool {
        self.names().next().is_some_and(|first| *fold_case(first.as_bytes()) == *b"_id")
    }

    /// `None` if it is absent, or behind an array.
    pub fn find<'a>(&self, document: Document<'a>) -> Option<Value<'a>> {
        document.at(self.0.as_bytes())
    }
}

impl fmt::Display for FieldPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}

/// What a rule does with a field. It is shown as a verb.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FieldUse {
    Keep,
    Drop,
    Hash,
    Partition,
    Filter,
    Rename,
    Outbox,
}

impl fmt::Display for FieldUse {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Keep => "keeps",
            Self::Drop => "drops",
            Self::Hash => "hashes",
            Self::Partition => "partitions by",
            Self::Filter => "filters by",
            Self::Rename => "renames",
            Self::Outbox => "builds outbox records from",
        })
    }
}
