use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tracing::{debug, warn};

use super::KafkaOutput;
use super::contents::{checkpoint_headers, checkpoint_key};
use super::ledger;
use super::publisher::{Outgoing, PublishError, Publisher};
use super::refusal::{Reason, Refused};
use super::topics::TopicAdmin;
use super::wire;
use crate::checkpoint::Checkpoint;
use crate::event::EventId;
use crate::failure::{Failure, Result, Severity};
use crate::route::Placement;
use crate::sink::{Record, Records, Sink, Unsent};

/// What is known of a topic is read again at this age if a record depends on it, so that a raised limit or added
/// partitions take effect.
const FRESHNESS: Duration = Duration::from_secs(2);

const MAX_KNOWN_TOPICS: usize = 10_000;

struct Topic {
    name: String,
    /// `None` if it cannot be read, or if compression makes a record's size unknown until the broker has it.
    limit: Option<usize>,
    partitions: i32,
    is_compacted: bool,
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
    fn send(&mut self, records: &Records) -> Result<(), Unsent> {
        let mut previous = None;
        for record in &records.index {
            let begins_event = previous.replace(record.id) != Some(record.id);
            self.send_record(record, &records.bytes).map_err(|error| {
                let failure = self.explain(error);
                let is_a_place_to_stop = begins_event && !record.id.is_of_snapshot();
                Unsent { from: (is_a_place_to_stop && !failure.may_pass()).then_some(record.id), failure }
            })?;
        }
        Ok(())
    }

    fn commit(&mut self, checkpoints: &[Checkpoint]) -> Result<()> {
        self.commit_with(checkpoints).map_err(|error| self.explain(error))?;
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

    fn commit_with(&mut self, checkpoints: &[Checkpoint]) -> Result<(), PublishError> {
        let (settings, transactional) = (&self.output.clients.settings, self.publisher.is_transactional());
        // An open transaction in the checkpoint topic hides all later checkpoints from the rest of a pool.
        if !transactional || settings.pool.is_some() {
            self.publisher.drain()?;
        }
        for checkpoint in checkpoints {
            self.publisher.send(Outgoing {
                topic: &settings.checkpoint_topic,
                partition: Some(ledger::PARTITION),
                key: checkpoint_key(settings, checkpoint).as_bytes(),
                value: &checkpoint.encode(),
                headers: checkpoint_headers(settings, transactional),
            })?;
        }
        self.publisher.commit()
    }

    fn send_record(&mut self, record: &Record, bytes: &[u8]) -> Result<(), PublishError> {
        let (key, value) = (&bytes[record.key.clone()], &bytes[record.value.clone()]);
        let size = wire::size(record);
        let needs_fresh = |topic: &Topic| {
            record.placement != Placement::ByKey || topic.limit.is_some_and(|limit| size > limit)
        };
        let topic = self.topic(&record.destination.topic, needs_fresh)?;
        if topic.is_compacted && record.destination.gets_bare_diffs {
            return Err(compacted(&topic.name).into());
        }
        let Some(partitions) = self.partitions(record.placement, &topic)? else { return Ok(()) };
        let shown_key = &key[record.destination.key_schema_bytes..];
        let refused = |reason| Refused { record, key: shown_key, topic: &topic.name, reason };
        if let Some(&reason) = self.refused.get(&record.id.on_any_attempt()).filter(|_| !value.is_empty()) {
            return self.refuse(&refused(reason));
        }
        if topic.limit.is_some_and(|limit| size > limit) {
            return self.refuse(&refused(Reason::TooLargeForTopic { limit: topic.limit }));
        }
        for partition in partitions {
            let partition = (record.placement != Placement::ByKey).then_some(partition);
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

    /// `None` if the record is not needed. For one that the producer places, a range of one.
    fn partitions(
        &mut self,
        placement: Placement,
        topic: &Arc<Topic>,
    ) -> Result<Option<RangeInclusive<i32>>> {
        let hash = match placement {
            Placement::ByKey => return Ok(Some(0..=0)),
            Placement::Everywhere => return Ok(Some(0..=topic.partitions - 1)),
            Placement::LeftBehind { from, to }
                if from.partition(topic.partitions) == to.partition(topic.partitions) =>
            {
                return Ok(None);
            }
            Placement::ByHash(hash) | Placement::LeftBehind { from: hash, .. } => hash,
        };
        let output = Arc::clone(&self.output);
        let first = self.topic(output.first_by_field.get_or_init(|| topic.name.clone()), |_| true)?;
        if first.partitions != topic.partitions {
            // One of the two counts may be stale.
            self.topics.clear();
            self.admin.check_partitioned_alike([first.name.clone(), topic.name.clone()])?;
            return Err(Failure::new(Severity::Routine, "partitions were added", "try again"));
        }
        let partition = hash.partition(topic.partitions);
        Ok(Some(partition..=partition))
    }

    fn refuse(&mut self, refused: &Refused<'_>) -> Result<(), PublishError> {
        let Some(wanted) = self.output.clients.settings.dead_letter_topic.clone() else {
            return Err(refused.stop().into());
        };
        // An event can have several records.
        if self.last_dead_letter == Some(refused.record.id) {
            return Ok(());
        }
        let topic = self.topic(&wanted, |_| false)?;
        let (id, letter) = (refused.record.id, refused.dead_letter());
        self.publisher.send(Outgoing {
            topic: &topic.name,
            partition: None,
            key: &id.text(),
            value: &letter,
            headers: None,
        })?;
        self.last_dead_letter = Some(id);
        let total = self.output.progress.totals.dead_letters.add(1);
        warn!("{}; noted in {} (dead letters so far: {total})", refused.cause(), topic.name);
        Ok(())
    }

    /// Creates the topic if it is missing.
    fn topic(&mut self, wanted: &str, needs_fresh: impl Fn(&Topic) -> bool) -> Result<Arc<Topic>> {
        let usable = |topic: &&Arc<Topic>| !needs_fresh(topic) || topic.checked.elapsed() < FRESHNESS;
        if let Some(topic) = self.topics.get(wanted).filter(usable) {
            return Ok(Arc::clone(topic));
        }
        let name = self.admin.ensure_event_topic(wanted)?;
        let limit = self.admin.record_limit(&name);
        if limit.is_some_and(|limit| self.output.refusals().fit_batches_to(limit)) {
            debug!("topic {name} takes only smaller batches");
            return Err(Failure::new(Severity::Routine, "the producer needs other settings", "try again"));
        }
        let limit = limit.filter(|_| !self.output.clients.compresses());
        let (partitions, is_compacted) =
            (self.admin.current_partitions(&name)?, self.admin.is_compacted(&name));
        let topic = Arc::new(Topic { name, limit, partitions, is_compacted, checked: Instant::now() });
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
            PublishError::Undelivered(undelivered)
                if self.admin.partitions(&undelivered.topic) == Ok(None) =>
            {
                Failure::passing(
                    format!("topic {} has been deleted, with the records that it had", undelivered.topic),
                    "find what deletes it",
                )
            }
            PublishError::Undelivered(undelivered) => {
                // A purged record is the victim of another's failure, so its topic says nothing.
                let action = match undelivered.code {
                    Code::PurgeQueue | Code::PurgeInflight => "write to Kafka".to_owned(),
                    _ => format!("write to topic {}", undelivered.topic),
                };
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

pub(super) fn compacted(topic: &str) -> Failure {
    Failure::lasting(
        format!("topic {topic} is compacted, which would discard the document that a bare diff applies to"),
        "add --full-document lookup, or exact without --on-missing-image omit; or set cleanup.policy=delete on it",
    )
}
