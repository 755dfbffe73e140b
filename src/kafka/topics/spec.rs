//! A topic as it is asked for at its creation.

use std::collections::BTreeMap;

#[derive(Clone)]
pub struct TopicSpec {
    pub name: String,
    pub partitions: i32,
    pub replicas: i32,
    pub config: BTreeMap<String, String>,
}

impl TopicSpec {
    pub fn with(&self, key: &str, value: u32) -> Self {
        let mut spec = self.clone();
        spec.config.insert(key.to_owned(), value.to_string());
        spec
    }
}
