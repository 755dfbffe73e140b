use std::collections::BTreeMap;
use std::fmt::{self, Display};

use crate::servers::Registry;

/// The settings of a Java program. They are shown as a properties file, and serialised as JSON.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Properties(BTreeMap<String, String>);

impl Properties {
    pub fn with(mut self, key: &str, value: impl Display) -> Self {
        self.0.insert(key.to_owned(), value.to_string());
        self
    }

    /// Has a source connector write keys and values in Avro, in Confluent's wire format.
    pub fn with_avro(self, registry: &Registry) -> Self {
        let url = registry.own_url();
        let options = [
            ("url", &*url),
            ("as-confluent", "true"),
            ("use-id", "contentId"),
            ("headers.enabled", "false"),
            ("auto-register", "true"),
        ];
        ["key.converter", "value.converter"].into_iter().fold(self, |settings, converter| {
            let settings = settings.with(converter, "io.apicurio.registry.utils.converter.AvroConverter");
            let add =
                |all: Self, (name, value)| all.with(&format!("{converter}.apicurio.registry.{name}"), value);
            options.into_iter().fold(settings, add)
        })
    }
}

impl Display for Properties {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|(key, value)| writeln!(f, "{key}={value}"))
    }
}
