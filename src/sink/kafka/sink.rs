use std::ops::RangeInclusive;
use std::sync::Arc;

use rdkafka::error::{KafkaError, RDKafkaErrorCode as KafkaCode};
use tracing::{debug, warn};

use super::KafkaOutput;
use super::contents::{checkpoint_headers, checkpoint_key};
use super::ledger;
use super::publisher::{Outgoing, PublishError, Publisher};
use super::refusal::{Circumstances, Findings, Reason, Refused, Undelivered};
use super::topic_cache::{Topic, TopicCache};
use super::topics::TopicAdmin;
use super::wire;
use crate::checkpoint::Checkpoint;
use crate::code::Code;
use crate::event::EventId;
use crate::failure::{Failure, Result, Severity};
use crate::route::Placement;
use crate::sink::{Record, Records, Sink, Unsent};

pub struct KafkaSink {
    output: Arc<KafkaOutput>,
    publisher: Publisher,
    topics: TopicCache,
    compresses: bool,
    findings: Findings,
    /// While it is set, that suspect is the only record on its way.
    is_trying_suspect: bool,
    /// The events that have had a dead letter since the last commit.
    dead_letters: Vec<EventId>,
}

impl Sink for KafkaSink {
    fn send(&mut self, records: &Records) -> Result<(), Unsent> {
        let mut previous = None;
        for record in &records.index {
            let begins_event = previous.replace(record.id) != Some(record.id);
            self.send_record(record, &records.bytes).map_err(|error| {
                let failure = self.explain(error);
                let is_a_place_to_stop = begins_event && !record.id.is_of_snapshot();
                Unsent { from: (is_a_place_to_stop && !failure.is_transient()).then_some(record.id), failure }
            })?;
        }
        Ok(())
    }

    fn commit(&mut self, checkpoints: &[Checkpoint]) -> Result<()> {
        self.commit_with(checkpoints).map_err(|error| self.explain(error))?;
        for id in self.dead_letters.drain(..) {
            self.output.refusals().forget(id);
        }
        Ok(())
    }

    fn hides_until_commit(&self) -> bool {
        self.publisher.is_transactional()
    }
}

impl KafkaSink {
    pub(super) fn new(output: Arc<KafkaOutput>, publisher: Publisher, admin: TopicAdmin) -> Self {
        let (findings, topics) = (output.refusals().findings(), TopicCache::new(admin));
        let compresses = output.clients.compresses();
        Self {
            output,
            publisher,
            topics,
            compresses,
            findings,
            is_trying_suspect: false,
            dead_letters: Vec::new(),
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
        // Compression leaves a record's size unknown until the broker has it.
        let size = (!self.compresses).then(|| wire::size(record));
        let topic = self.topics.for_record(record, size)?;
        self.fit_batches_to(topic.record_limit)?;
        let Some(partitions) = self.partitions(record.placement, &topic)? else { return Ok(()) };
        let shown_key = &key[record.destination.key_schema_bytes..];
        let refused = |reason| Refused { record, key: shown_key, topic: &topic.name, reason };
        if let Some(reason) = self.reason_to_refuse(record, size, &topic) {
            return self.refuse(&refused(reason));
        }

        // The broker may refuse such a record. Nothing must overtake it meanwhile, or be taken for the cause.
        let is_suspect = self.findings.suspects(record);
        let is_unchecked = size.is_none() || topic.record_limit.is_none();
        let goes_alone = is_suspect || (is_unchecked && record.size() >= self.publisher.batch_bytes());
        if goes_alone {
            self.publisher.drain()?;
        }
        self.is_trying_suspect = is_suspect;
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
                    self.is_trying_suspect = false;
                    return self.refuse(&refused(Reason::TooLargeForClient));
                }
                sent => sent?,
            }
        }
        if goes_alone {
            self.publisher.drain()?;
        }
        if std::mem::take(&mut self.is_trying_suspect) {
            self.output.refusals().clear_suspect(record.id);
        }
        Ok(())
    }

    /// `size` is `None` if only the broker can tell it.
    fn reason_to_refuse(&mut self, record: &Record, size: Option<usize>, topic: &Topic) -> Option<Reason> {
        if let Some(reason) = self.findings.reason_to_refuse(record, &topic.name) {
            return Some(reason);
        }
        let size = size?;
        if topic.record_limit.is_some_and(|limit| size > limit) {
            return Some(Reason::TooLargeForTopic { limit: topic.record_limit });
        }
        let limit = (size >= self.publisher.batch_bytes()).then(|| self.topics.request_limit(size)).flatten();
        limit.is_some_and(|limit| size > limit).then_some(Reason::TooLargeForRequest { limit })
    }

    /// A producer's batch size is fixed, so a lower one takes another attempt.
    fn fit_batches_to(&self, limit: Option<usize>) -> Result<()> {
        let Some(limit) = limit.filter(|&limit| limit.max(1) < self.publisher.batch_bytes()) else {
            return Ok(());
        };
        debug!("a topic takes only batches of up to {limit} bytes");
        self.output.refusals().fit_batches_to(limit);
        Err(Failure::new(Code::Restart, Severity::Routine, "the producer needs other settings", "try again"))
    }

    /// `None` if the record is not needed. For one that the producer places, a range of one.
    fn partitions(&mut self, placement: Placement, topic: &Topic) -> Result<Option<RangeInclusive<i32>>> {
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
        let first = self.topics.named(self.output.first_by_field.get_or_init(|| topic.name.clone()))?;
        if first.partitions != topic.partitions {
            // One of the two counts may be stale.
            self.topics.admin.check_partitioned_alike([first.name.clone(), topic.name.clone()])?;
            return Err(Failure::new(Code::Restart, Severity::Routine, "partitions were added", "try again"));
        }
        let partition = hash.partition(topic.partitions);
        Ok(Some(partition..=partition))
    }

    fn refuse(&mut self, refused: &Refused<'_>) -> Result<(), PublishError> {
        let Some(wanted) = &self.output.clients.settings.dead_letter_topic else {
            return Err(refused.stop().into());
        };
        // An event can have several records.
        if self.dead_letters.last() == Some(&refused.record.id) {
            return Ok(());
        }
        let topic = self.topics.named(wanted)?;
        self.fit_batches_to(topic.record_limit)?;
        let (id, letter) = (refused.record.id, refused.dead_letter());
        self.publisher.send(Outgoing {
            topic: &topic.name,
            partition: None,
            key: &id.text(),
            value: &letter,
            headers: None,
        })?;
        self.dead_letters.push(id);
        let total = self.output.progress.totals.dead_letters.add(1);
        warn!(
            code = %Code::RecordDeadLettered,
            ns = &*refused.record.destination.namespace,
            topic = refused.topic,
            event = %id,
            total,
            "{}; noted in {} (dead letters so far: {total})",
            refused.cause(),
            topic.name
        );
        Ok(())
    }

    fn explain(&self, error: PublishError) -> Failure {
        match error {
            PublishError::Failed(failure) => failure,
            PublishError::TooLargeForClient => Failure::fatal(
                Code::RecordTooLarge,
                "a checkpoint or dead letter is larger than the client's message.max.bytes",
                "raise or remove --kafka-option message.max.bytes",
            ),
            PublishError::Undelivered(undelivered)
                if self.topics.admin.partitions(&undelivered.topic) == Ok(None) =>
            {
                Failure::transient(
                    Code::TopicDeleted,
                    format!("topic {} has been deleted, with the records that it had", undelivered.topic),
                    "find what deletes it",
                )
                .with_topic(&undelivered.topic)
            }
            PublishError::Undelivered(undelivered)
                if undelivered.code == KafkaCode::BrokerTransportFailure =>
            {
                self.explain_lost_connections(&undelivered)
            }
            PublishError::Undelivered(undelivered) => {
                // A purged record is the victim of another's failure, so its topic says nothing.
                let action = match undelivered.is_purged() {
                    true => "write to Kafka".to_owned(),
                    false => format!("write to topic {}", undelivered.topic),
                };
                let failure =
                    self.publisher.explain(&action, &KafkaError::MessageProduction(undelivered.code));
                if self.learn(&undelivered) {
                    Failure::transient(failure.code, failure.cause, failure.fix)
                } else {
                    failure
                }
            }
        }
    }

    /// `largest` is the largest of the records that were on their way each time.
    fn explain_lost_connections(&self, largest: &Undelivered) -> Failure {
        let most_bytes = largest.bytes.max(self.publisher.batch_bytes());
        // Smaller batches do no harm. But no record is blamed where the broker says that its limit is higher.
        let limit = self.topics.admin.request_limit().ok().flatten();
        if largest.bytes < most_bytes
            || limit.is_none_or(|limit| largest.bytes + wire::REQUEST_OVERHEAD > limit)
        {
            self.learn(largest);
        }
        Failure::transient(
            Code::KafkaConnectionClosed,
            format!(
                "Kafka at {} closes the connection each time it is sent a request of up to {most_bytes} bytes for topic {}",
                self.output.clients.settings.brokers, largest.topic
            ),
            "raise socket.request.max.bytes on the brokers, and look for a proxy with a limit of its own",
        ).with_topic(&largest.topic)
    }

    /// Returns whether another attempt will fare differently.
    fn learn(&self, undelivered: &Undelivered) -> bool {
        let sent = Circumstances {
            batch_bytes: self.publisher.batch_bytes(),
            was_suspect: self.is_trying_suspect,
            invalid: self.publisher.invalid_events(),
        };
        self.output.refusals().learn(undelivered, sent)
    }
}
