use std::collections::BTreeMap;
use std::fmt::{self, Display};

/// The settings of a Java program. They are shown as a properties file, and serialised as JSON.
#[derive(Clone, Default, serde::Serialize)]
pub struct Properties(BTreeMap<&'static str, String>);

impl Properties {
    pub fn with(mut self, key: &'static str, value: impl Display) -> Self {
        self.0.insert(key, value.to_string());
        self
    }
}

impl Display for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(key, value)| writeln!(f, "{key}={value}"))
    }
}
