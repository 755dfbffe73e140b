//! The keys of the settings file: their spelling, and corrections for unknown ones.

use crate::route::{NameKind, nearest_name};

/// The spelling of a file key in which it is compared with the names of flags.
pub(super) fn normalised(key: &str) -> String {
    key.to_lowercase().replace('_', "-")
}

pub(super) fn suggestion<'a>(misspelt: &str, names: impl Iterator<Item = &'a str>) -> Option<String> {
    nearest_name(NameKind::Setting, misspelt, names).map(|name| format!("did you mean {name:?}?"))
}
