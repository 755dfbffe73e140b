//! The collections that a daemon watches, and where it sends their events.

use serde::{Deserialize, Serialize};

use crate::event::{Filter, Namespace, Pattern};

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Scope {
    pub output: OutputName,
    pub filter: Filter,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum OutputName {
    Stdout,
    Kafka {
        cluster: String,
        /// The template of `--topic`.
        topic: String,
        /// The templates that rules set. The last that matches wins.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        rules: Vec<(Pattern, String)>,
    },
}

impl Scope {
    /// Whether both watch this collection, and send its events to the same place.
    pub(super) fn shares(&self, other: &Self, namespace: Namespace<'_>) -> bool {
        self.filter.watches(namespace)
            && other.filter.watches(namespace)
            && self.output.cluster() == other.output.cluster()
            && self.output.topic_of(namespace) == other.output.topic_of(namespace)
    }

    /// The patterns besides the includes that decide what becomes of a collection.
    pub(super) fn boundaries(&self) -> [Vec<&Pattern>; 2] {
        let routed = self.output.rules().iter().map(|(pattern, _)| pattern);
        [self.filter.exclude.iter().collect(), routed.collect()]
    }
}

impl OutputName {
    pub fn cluster(&self) -> Option<&str> {
        if let Self::Kafka { cluster, .. } = self { Some(cluster) } else { None }
    }

    fn rules(&self) -> &[(Pattern, String)] {
        if let Self::Kafka { rules, .. } = self { rules } else { &[] }
    }

    /// The template of the collection's topic. `None` for stdout.
    pub fn topic_of(&self, namespace: Namespace<'_>) -> Option<&str> {
        let Self::Kafka { topic, rules, .. } = self else { return None };
        Some(rules.iter().rfind(|(pattern, _)| pattern.matches(namespace)).map_or(topic, |(_, topic)| topic))
    }
}
