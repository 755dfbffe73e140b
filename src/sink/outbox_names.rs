//! Keeps the documents of an outbox from naming a topic that has another use.

use wildmatch::WildMatch;

use crate::config::Settings;
use crate::event::Pattern;
use crate::outbox::Outbox;
use crate::route::is_legal_topic;

pub struct ReservedNames(Vec<WildMatch>);

impl ReservedNames {
    pub fn new(settings: &Settings, outbox: &Outbox) -> Self {
        let (topics, include) = (&settings.topics, &settings.decoder.filter.include);
        let everything = Vec::from_iter("*".parse::<Pattern>().ok().filter(|_| include.is_empty()));
        let by_flag = include.iter().chain(&everything).map(|it| topics.topic_pattern(it, None));
        let rules = settings.rules.list.iter().filter(|rule| rule.topic.is_some());
        let by_rules = rules.map(|rule| topics.topic_pattern(&rule.collections, rule.topic.as_ref()));
        // Kafka and the tools around it keep their own topics under the first two.
        let families = ["_*".to_owned(), "connect-*".to_owned(), format!("{}.*", topics.stream_name)];

        // If the fixed start of the outbox's names lies within a family, it is the settings that put them there.
        let prefix = outbox.topics.prefix();
        let is_chosen_by_document = |pattern: &String| match pattern.split_once('*') {
            Some((start, _)) => prefix.is_empty() || prefix.len() < start.len(),
            None => true,
        };
        let reachable = by_flag.chain(by_rules).chain(families).filter(is_chosen_by_document);
        let all = reachable.chain(topics.reserved.iter().cloned()).chain(["*-checkpoints".to_owned()]);
        Self(all.map(|pattern| WildMatch::new(&pattern)).collect())
    }

    pub fn allows(&self, topic: &str) -> bool {
        is_legal_topic(topic) && !self.0.iter().any(|reserved| reserved.matches(topic))
    }
}
