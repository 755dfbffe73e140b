//! Limits how many topics the documents of outboxes can make the stream create.
//!
//! Each such topic is noted in the checkpoint topic before it is created, so the limit holds across restarts and in a pool.
//! A topic that someone else has created does not count, and neither does one that has been deleted.

use std::collections::BTreeSet;

use super::admin::TopicAdmin;
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::kafka::checkpoint::{CheckpointTopic, Isolation, apply_note};
use crate::route::with_suffix;
use crate::sink::Destination;

const KEY_PREFIX: &str = "/outbox/";

#[derive(Default)]
pub struct OutboxTopics {
    noted: BTreeSet<String>,
    /// The next offset to read in the checkpoint topic.
    next_offset: i64,
}

impl OutboxTopics {
    /// Fails if the topic is missing, and the stream has created `limit` others.
    pub fn admit(
        &mut self,
        admin: &TopicAdmin,
        Destination { topic, namespace, .. }: &Destination,
        limit: usize,
    ) -> Result<()> {
        if !admin.clients.settings.create_topics || admin.find(topic)?.is_some() {
            return Ok(());
        }
        let (checkpoints, existing) = (CheckpointTopic::new(&admin.clients), admin.partition_counts(None)?);
        // `optail replay` can run without a checkpoint topic.
        let has_checkpoint_topic = existing.contains_key(&admin.clients.settings.checkpoint_topic);
        if has_checkpoint_topic {
            let reader = checkpoints.reader(Isolation::Uncommitted)?;
            self.next_offset = checkpoints.read_from(&reader, self.next_offset, |record| {
                apply_note(&mut self.noted, record, KEY_PREFIX, |topic| Some(topic.to_owned()));
            })?;
        }
        let exists =
            |topic: &&String| existing.contains_key(*topic) || existing.contains_key(&with_suffix(topic));
        if self.noted.iter().filter(exists).count() >= limit {
            let failure = Failure::fatal(
                Code::OutboxTopicLimit,
                format!(
                    "a document of the outbox {namespace:?} asks for the new topic {topic}, and the stream has created its {limit} already"
                ),
                "create that topic, or raise the outbox's route.topic.limit, or leave such documents out with the rule's where; \
                 nothing is lost",
            );
            return Err(failure.with_ns(namespace).with_topic(topic));
        }
        if has_checkpoint_topic {
            checkpoints.add_notes(&[format!("{KEY_PREFIX}{topic}")])?;
        }
        self.noted.insert(topic.clone());
        Ok(())
    }
}
