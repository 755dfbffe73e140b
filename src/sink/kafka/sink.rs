use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::error::KafkaError;

use tracing::warn;

use super::KafkaOutput;
use super::ledger::checkpoint_record;
use super::publisher::{Outgoing, PublishError, Publisher};
use super::refusal::{Reason, Refused};
use super::topics::TopicAdmin;
use super::wire;
use crate::checkpoint::Checkpoint;
use crate::event::EventId;
use crate::failure::{Failure, Result};
use crate::sink::{Record, Records, Sink};

/// A record is refused only by a limit read this recently, so that raising the limit takes effect.
const LIMIT_FRESHNESS: Duration = Duration::from_secs(2);

const MAX_KNOWN_TOPICS: usize = 10_000;

struct Topic {
    name: String,
    /// `None` if it cannot be read, or if compression makes a record's size unknown until the broker has it.
    limit: Option<usize>,
    checked: Instant,
}

pub struct KafkaSink {
    output: Arc<KafkaOutput>,
    publisher: Publisher,
    admin: TopicAdmin,
    /// By the name that routing asked for.
    topics: HashMap<String, Arc<Topic>>,
    batch_bytes: usize,
    refused: HashMap<EventId, Reason>,
    last_dead_letter: Option<EventId>,
}

impl Sink for KafkaSink {
    fn send(&mut self, records: &Records) -> Result<()> {
        let sent = records.index.iter().try_for_each(|record| self.send_record(record, &records.bytes));
        sent.map_err(|error| self.explain(error))
    }

    fn commit(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        self.commit_with(checkpoint).map_err(|error| self.explain(error))?;
        if let Some(id) = self.last_dead_letter.take() {
            self.output.refusals().forget_through(id);
        }
        Ok(())
    }

    fn hides_until_commit(&self) -> bool {
        self.publisher.is_transactional()
    }
}

impl KafkaSink {
    pub(super) fn new(output: Arc<KafkaOutput>, publisher: Publisher, admin: TopicAdmin) -> Self {
        let (batch_bytes, refused) = {
            let refusals = output.refusals();
            (refusals.batch_bytes(), refusals.known())
        };
        Self {
            output,
            publisher,
            admin,
            topics: HashMap::new(),
            batch_bytes,
            refused,
            last_dead_letter: None,
        }
    }

    fn commit_with(&mut self, checkpoint: &Checkpoint) -> Result<(), PublishError> {
        if !self.publisher.is_transactional() {
            self.publisher.drain()?;
        }
        self.publisher.send(checkpoint_record(&self.output.clients.settings, &checkpoint.encode()))?;
        self.publisher.commit()
    }

    fn send_record(&mut self, record: &Record, bytes: &[u8]) -> Result<(), PublishError> {
        let (key, value) = (&bytes[record.key.clone()], &bytes[record.value.clone()]);
        let size = wire::size(record);
        let topic = self.topic(&record.destination.topic, size)?;
        let refused = |reason| Refused { record, key, topic: &topic.name, reason };
        if let Some(&reason) = self.refused.get(&record.id) {
            return self.refuse(&refused(reason));
        }
        if topic.limit.is_some_and(|limit| size > limit) {
            return self.refuse(&refused(Reason::TooLargeForTopic { limit: topic.limit }));
        }
        let copies = if record.broadcast { self.admin.current_partitions(&topic.name)? } else { 1 };
        for copy in 0..copies {
            let partition = record.broadcast.then_some(copy);
            match self.publisher.send(Outgoing {
                topic: &topic.name,
                partition,
                key,
                value,
                headers: Some(wire::headers(record)),
            }) {
                Err(PublishError::TooLargeForClient) => {
                    return self.refuse(&refused(Reason::TooLargeForClient));
                }
                sent => sent?,
            }
        }
        // The broker may refuse this one, and nothing must overtake it meanwhile.
        if size >= self.batch_bytes && topic.limit.is_none() {
            self.publisher.drain()?;
        }
        Ok(())
    }

    fn refuse(&mut self, refused: &Refused<'_>) -> Result<(), PublishError> {
        let Some(wanted) = self.output.clients.settings.dead_letter_topic.clone() else {
            return Err(refused.stop().into());
        };
        let topic = self.topic(&wanted, 0)?;
        let (id, letter) = (refused.record.id, refused.dead_letter());
        self.publisher.send(Outgoing {
            topic: &topic.name,
            partition: None,
            key: &id.text(),
            value: &letter,
            headers: None,
        })?;
        self.last_dead_letter = Some(id);
        let total = self.output.progress.dead_letters.add(1);
        warn!("{}; noted in {} (dead letters so far: {total})", refused.cause(), topic.name);
        Ok(())
    }

    /// Creates the topic if it is missing.
    fn topic(&mut self, wanted: &str, record_bytes: usize) -> Result<Arc<Topic>> {
        let usable = |topic: &&Arc<Topic>| {
            topic.limit.is_none_or(|limit| record_bytes <= limit) || topic.checked.elapsed() < LIMIT_FRESHNESS
        };
        if let Some(topic) = self.topics.get(wanted).filter(usable) {
            return Ok(Arc::clone(topic));
        }
        let name = self.admin.ensure_event_topic(wanted)?;
        let limit = self.admin.record_limit(&name);
        if limit.is_some_and(|limit| self.output.refusals().fit_batches_to(limit)) {
            return Err(Failure::passing(format!("topic {name} takes only smaller batches"), "try again"));
        }
        let limit = limit.filter(|_| !self.output.clients.compresses());
        let topic = Arc::new(Topic { name, limit, checked: Instant::now() });
        if self.topics.len() >= MAX_KNOWN_TOPICS {
            self.topics.clear();
        }
        self.topics.insert(wanted.to_owned(), Arc::clone(&topic));
        Ok(topic)
    }

    fn explain(&self, error: PublishError) -> Failure {
        match error {
            PublishError::Failed(failure) => failure,
            PublishError::TooLargeForClient => Failure::lasting(
                "a checkpoint or dead letter is larger than the client's message.max.bytes",
                "raise or remove --kafka-option message.max.bytes",
            ),
            PublishError::Undelivered(undelivered) => {
                let action = format!("write to topic {}", undelivered.topic);
                let failure =
                    self.publisher.explain(&action, &KafkaError::MessageProduction(undelivered.code));
                if self.output.refusals().learn(&undelivered) {
                    Failure::passing(failure.cause, failure.fix)
                } else {
                    failure
                }
            }
        }
    }
}
