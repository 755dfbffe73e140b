//! Keeps the documents of an outbox from naming a topic that has another use.

use wildmatch::WildMatch;

use crate::config::Settings;
use crate::outbox::Outbox;
use crate::route::is_legal_topic;

pub struct ReservedNames(Vec<WildMatch>);

impl ReservedNames {
    pub fn new(settings: &Settings, outbox: &Outbox) -> Self {
        let topics = &settings.topics;
        // Kafka and the tools around it keep their own topics under the first two.
        let families = ["_*".to_owned(), "connect-*".to_owned(), format!("{}.*", topics.stream_name)];

        // If the fixed start of the outbox's names lies within a family, it is the settings that put them there.
        let prefix = outbox.topics.prefix();
        let is_chosen_by_document = |pattern: &String| match pattern.split_once('*') {
            Some((start, _)) => prefix.is_empty() || prefix.len() < start.len(),
            None => true,
        };
        let reachable = settings.topic_patterns().into_iter().chain(families).filter(is_chosen_by_document);
        let all = reachable.chain(topics.reserved.iter().cloned()).chain(["*-checkpoints".to_owned()]);
        Self(all.map(|pattern| WildMatch::new(&pattern)).collect())
    }

    pub fn allows(&self, topic: &str) -> bool {
        is_legal_topic(topic) && !self.0.iter().any(|reserved| reserved.matches(topic))
    }
}
