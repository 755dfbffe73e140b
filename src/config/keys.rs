//! The keys of the settings file: their spelling, and corrections for unknown ones.

use crate::route::{NameKind, nearest_name};

/// Why the value of a rule's key cannot be used.
pub(super) struct InvalidValue {
    /// It follows the key's name in a sentence, as "has the wrong shape" does.
    pub problem: String,
    pub fix: String,
}

impl InvalidValue {
    pub fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { problem: problem.into(), fix: fix.into() }
    }

    pub fn wrong_shape(fix: &str) -> Self {
        Self::new("has the wrong shape", fix)
    }
}

/// The spelling of a file key in which it is compared with the names of flags.
pub(super) fn normalised(key: &str) -> String {
    key.to_lowercase().replace('_', "-")
}

pub(super) fn suggestion<'a>(misspelt: &str, names: impl Iterator<Item = &'a str>) -> Option<String> {
    nearest_name(NameKind::Setting, misspelt, names).map(|name| format!("did you mean {name:?}?"))
}

/// The values by their whole dotted keys. TOML reads `ship.city` without quotes as a table within a table.
pub fn dotted_entries(table: &toml::Table) -> Vec<(String, &toml::Value)> {
    let mut entries = Vec::new();
    for (name, value) in table {
        match value.as_table() {
            Some(inner) => entries
                .extend(dotted_entries(inner).into_iter().map(|(rest, it)| (format!("{name}.{rest}"), it))),
            None => entries.push((name.clone(), value)),
        }
    }
    entries
}
