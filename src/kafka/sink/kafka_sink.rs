//! Sends records and checkpoints through one producer.
//!
//! Invariant: a checkpoint becomes visible only when every record before it is durable. An at-least-once sink flushes the
//! records before it sends the checkpoint, and an exactly-once sink commits both in one transaction. So a crash can leave
//! records without their checkpoint, which are then sent again, but never a checkpoint without its records.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use rdkafka::error::{KafkaError, RDKafkaErrorCode as KafkaCode};
use tokio::task::block_in_place;
use tokio::time::Instant;
use tracing::{debug, warn};

use super::batching::{Batching, batch_bytes_for_unknown_limit, leaves_size_to_broker};
use super::producer::{Outgoing, Partition, ProduceError, RecordProducer};
use super::rejection::{KnownRejections, Reason, RejectedRecord, Rejections, SendConditions};
use super::topic_cache::{Topic, TopicCache};
use crate::code::Code;
use crate::event::EventId;
use crate::failure::{Failure, Result};
use crate::kafka::checkpoint::{
    CHECKPOINT_PARTITION, NOTE_VALUE, NewPlacements, age_key, checkpoint_headers, checkpoint_key,
    placement_key,
};
use crate::kafka::client::{Clients, Undelivered};
use crate::kafka::cluster::{CheckpointTopicSink, Claim};
use crate::kafka::topics::TopicAdmin;
use crate::kafka::wire;
use crate::route::{KeyHash, Placement};
use crate::runtime::RoundTrip;
use crate::sink::{Record, Records, SendError, Sink, TopicUse};
use crate::state::Checkpoint;
use crate::telemetry::Totals;

/// The state that all sinks of a daemon share, across sessions and tasks.
pub struct SharedSinkState {
    totals: Arc<Totals>,
    rejections: Mutex<Rejections>,
    /// The first topic known to be partitioned by a field. The others must have as many partitions.
    pub first_by_field: OnceLock<String>,
}

impl SharedSinkState {
    pub fn new(clients: &Clients, totals: Arc<Totals>) -> Self {
        Self {
            totals,
            rejections: Mutex::new(Rejections::new(Batching::new(clients))),
            first_by_field: OnceLock::new(),
        }
    }

    pub fn rejections(&self) -> MutexGuard<'_, Rejections> {
        self.rejections.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct KafkaSink {
    clients: Clients,
    shared: Arc<SharedSinkState>,
    producer: RecordProducer,
    topics: TopicCache,
    placements: NewPlacements,
    leaves_size_to_broker: bool,
    batch_bytes_for_unknown_limit: usize,
    known: KnownRejections,
    /// While this is set, a suspect is the only record in flight.
    is_trying_suspect: bool,
    /// The events that have had a dead letter since the last commit.
    dead_letters: Vec<EventId>,
    /// `None` if the producer is transactional, and in a replay.
    claim: Option<Claim>,
}

impl Sink for KafkaSink {
    async fn prepare(&mut self, upcoming: &[&Records]) -> Result<()> {
        let records = upcoming.iter().flat_map(|part| &part.index);
        if block_in_place(|| self.topics.look_up_together(records.clone().map(|it| &it.destination))) {
            // The notes then go out together too, before the first of these records.
            for record in records {
                if let Some(topic) = self.topics.known(&record.destination) {
                    self.placements.note(record, &topic.name, topic.partitions);
                }
            }
        }
        Ok(())
    }

    async fn send(&mut self, records: &Records) -> Result<(), SendError> {
        block_in_place(|| {
            let (mut previous, now) = (None, Instant::now());
            self.producer.note_time(now);
            for record in &records.index {
                let can_stop_before =
                    previous.replace(record.id) != Some(record.id) && !record.id.is_of_snapshot();
                match self.send_record(record, &records.bytes, now).map_err(|error| self.explain(error)) {
                    Ok(Sent::Taken) => {}
                    Ok(Sent::SinkOutdated) => return Err(SendError::Outdated),
                    Err(failure) if can_stop_before && !failure.is_transient() => {
                        return Err(SendError::Rejected { event: record.id, failure });
                    }
                    Err(failure) => return Err(failure.into()),
                }
            }
            Ok(())
        })
    }

    async fn commit(&mut self, checkpoints: &[Checkpoint]) -> Result<()> {
        block_in_place(|| self.commit_with(checkpoints).map_err(|error| self.explain(error)))?;
        for id in self.dead_letters.drain(..) {
            self.shared.rejections().forget(id);
        }
        Ok(())
    }

    fn is_transactional(&self) -> bool {
        self.producer.is_transactional()
    }

    fn round_trip(&self) -> RoundTrip {
        self.clients.round_trip
    }
}

impl CheckpointTopicSink for KafkaSink {
    fn set_claim(&mut self, claim: Claim) {
        self.claim = Some(claim);
    }
}

enum Sent {
    /// The record is in flight, or has a dead letter, or is not needed.
    Taken,
    SinkOutdated,
}

impl KafkaSink {
    pub fn new(
        clients: Clients,
        shared: Arc<SharedSinkState>,
        producer: RecordProducer,
        admin: TopicAdmin,
    ) -> Self {
        let (known, topics) = (shared.rejections().known(), TopicCache::new(admin));
        let leaves_size_to_broker = leaves_size_to_broker(&clients);
        Self {
            batch_bytes_for_unknown_limit: batch_bytes_for_unknown_limit(&clients),
            clients,
            shared,
            producer,
            topics,
            placements: NewPlacements::default(),
            leaves_size_to_broker,
            known,
            is_trying_suspect: false,
            dead_letters: Vec::new(),
            claim: None,
        }
    }

    fn commit_with(&mut self, checkpoints: &[Checkpoint]) -> Result<(), ProduceError> {
        // A replay has no checkpoints, and no checkpoint topic either.
        if checkpoints.is_empty() {
            return self.producer.commit();
        }
        let transactional = self.producer.is_transactional();
        // An open transaction in the checkpoint topic hides all later checkpoints from the rest of a pool.
        let flushes_first = !transactional || self.clients.settings.pool.is_some();
        if flushes_first {
            self.flush_and_note_ages()?;
        }
        self.send_placement_notes()?;
        let settings = &self.clients.settings;
        for checkpoint in checkpoints {
            let (key, value) = (checkpoint_key(settings, checkpoint), checkpoint.encode());
            self.producer.send(Outgoing {
                headers: Some(checkpoint_headers(settings, transactional, self.claim.as_ref())),
                ..Outgoing::new(
                    &settings.checkpoint_topic,
                    Partition::Given(CHECKPOINT_PARTITION),
                    key.as_bytes(),
                    &value,
                )
            })?;
        }
        if !flushes_first {
            self.flush_and_note_ages()?;
        }
        self.producer.commit()
    }

    fn flush_and_note_ages(&mut self) -> Result<(), ProduceError> {
        self.producer.flush()?;
        self.producer.take_ages().iter().try_for_each(|note| self.send_note(&age_key(note)))
    }

    fn send_placement_notes(&mut self) -> Result<(), ProduceError> {
        let notes = std::mem::take(&mut self.placements.unwritten);
        notes.iter().try_for_each(|note| self.send_note(&placement_key(note)))
    }

    fn send_note(&mut self, key: &str) -> Result<(), ProduceError> {
        let (topic, partition) =
            (&self.clients.settings.checkpoint_topic, Partition::Given(CHECKPOINT_PARTITION));
        self.producer.send(Outgoing::new(topic, partition, key.as_bytes(), NOTE_VALUE))
    }

    fn send_record(&mut self, record: &Record, bytes: &[u8], now: Instant) -> Result<Sent, ProduceError> {
        let (key, value) = (&bytes[record.key.clone()], &bytes[record.value.clone()]);
        let size = (!self.leaves_size_to_broker).then(|| wire::size(record));
        let topic = self.topics.for_record(record, size, now)?;
        if let (TopicUse::Outbox { .. }, Placement::Partition(partition)) =
            (record.destination.topic_use, record.placement)
            && self.topics.lacks_partition(&topic, partition)?
        {
            let reason = Reason::NoSuchPartition(partition);
            return self.reject(&RejectedRecord { record, key, value, topic: &topic.name, reason });
        }
        if !self.fit_batches_to(topic.record_limit)?
            || !self.has_current_partition_counts(record.placement, &topic)?
        {
            return Ok(Sent::SinkOutdated);
        }
        let Some(partitions) = partitions(record.placement, &topic) else { return Ok(Sent::Taken) };
        self.placements.note(record, &topic.name, topic.partitions);
        // Outside a transaction a record can outlive a crash without its checkpoint, so its note must be there first.
        if self.claim.is_some() && !self.placements.unwritten.is_empty() {
            self.send_placement_notes()?;
            self.producer.flush()?;
        }
        // The key that a sweep deletes may have been written without a schema.
        let shown_key = key.get(record.destination.key_schema_bytes..).unwrap_or(key);
        let rejected = |reason| RejectedRecord { record, key: shown_key, value, topic: &topic.name, reason };
        if let Some(reason) = self.reason_to_reject(record, size, &topic) {
            return self.reject(&rejected(reason));
        }

        // The broker may reject a suspect, or a large record whose size could not be checked. Such a record is sent
        // alone, so that no other record overtakes it or is taken for the cause.
        let is_suspect = self.known.suspects(record);
        let is_unchecked = size.is_none() || topic.record_limit.is_none();
        let goes_alone = is_suspect || (is_unchecked && record.size() >= self.producer.batching.batch_bytes);
        if goes_alone {
            self.producer.flush()?;
        }
        self.is_trying_suspect = is_suspect;
        for partition in partitions {
            let partition = match record.placement {
                Placement::ByKey => Partition::ByKey { count: topic.partitions },
                _ => Partition::Given(partition),
            };
            let extras = record.extras.as_deref();
            match self.producer.send(Outgoing {
                topic: &topic.name,
                partition,
                key: Some(key).filter(|_| !extras.is_some_and(|it| it.has_no_key)),
                value: Some(value)
                    .filter(|_| !value.is_empty() || extras.is_some_and(|it| it.has_empty_value)),
                timestamp: extras.and_then(|it| it.timestamp),
                headers: Some(wire::headers(record)),
            }) {
                Err(ProduceError::TooLargeForClient) => {
                    self.is_trying_suspect = false;
                    return self.reject(&rejected(Reason::TooLargeForClient));
                }
                sent => sent?,
            }
        }
        if goes_alone {
            self.producer.flush()?;
        }
        if std::mem::take(&mut self.is_trying_suspect) {
            self.shared.rejections().clear_suspect(record.id);
        }
        Ok(Sent::Taken)
    }

    /// `size` is `None` if only the broker can tell it.
    fn reason_to_reject(&mut self, record: &Record, size: Option<usize>, topic: &Topic) -> Option<Reason> {
        if let Some(reason) = self.known.reason_to_reject(record, &topic.name) {
            return Some(reason);
        }
        if topic.refuses_timestamp_of(record) {
            return Some(Reason::TimestampOutOfRange);
        }
        let size = size?;
        if topic.record_limit.is_some_and(|limit| size > limit) {
            return Some(Reason::TooLargeForTopic { limit: topic.record_limit });
        }
        let limit =
            (size >= self.producer.batching.batch_bytes).then(|| self.topics.request_limit(size)).flatten();
        limit.is_some_and(|limit| size > limit).then_some(Reason::TooLargeForRequest { limit })
    }

    /// A producer's batch size is fixed, so a lower limit needs a new producer. Returns false if it needs a new sink
    /// too, because the producer is transactional.
    fn fit_batches_to(&mut self, limit: Option<usize>) -> Result<bool, ProduceError> {
        let limit = limit.unwrap_or(self.batch_bytes_for_unknown_limit);
        if limit.max(1) >= self.producer.batching.batch_bytes {
            return Ok(true);
        }
        debug!("a topic takes only batches of up to {limit} bytes");
        self.shared.rejections().fit_batches_to(limit);
        if self.producer.is_transactional() {
            return Ok(false);
        }
        // No record of the new producer can overtake one of the old, as all of those are confirmed first.
        self.producer.commit()?;
        let batching = self.shared.rejections().batching();
        self.producer = RecordProducer::new(&self.clients, None, batching)?;
        Ok(true)
    }

    /// Fails unless all topics that are partitioned by a field have the same number of partitions. Returns false if
    /// this sink has cached a count from before partitions were added.
    fn has_current_partition_counts(&mut self, placement: Placement, topic: &Topic) -> Result<bool> {
        match placement {
            Placement::ByKey | Placement::Everywhere => return Ok(true),
            Placement::Partition(partition) => return Ok(partition < topic.partitions),
            Placement::ByHash(_) | Placement::OldPartition { .. } => {}
        }
        let first = self.topics.named(self.shared.first_by_field.get_or_init(|| topic.name.clone()))?;
        if first.partitions != topic.partitions {
            self.topics.admin.check_partitioned_alike([first.name.clone(), topic.name.clone()])?;
        }
        Ok(first.partitions == topic.partitions)
    }

    fn reject(&mut self, rejected: &RejectedRecord<'_>) -> Result<Sent, ProduceError> {
        let Some(wanted) = &self.clients.settings.dead_letter_topic.clone() else {
            return Err(rejected.stop().into());
        };
        // An event can have several records.
        if self.dead_letters.last() == Some(&rejected.record.id) {
            return Ok(Sent::Taken);
        }
        let topic = self.topics.named(wanted)?;
        let (id, letter) = (rejected.record.id, rejected.dead_letter(&topic)?);
        if !self.fit_batches_to(topic.record_limit)? {
            return Ok(Sent::SinkOutdated);
        }
        self.producer.send(Outgoing {
            headers: wire::extra_headers(rejected.record),
            ..Outgoing::new(&topic.name, Partition::ByKey { count: topic.partitions }, &id.text(), &letter)
        })?;
        self.dead_letters.push(id);
        let total = self.shared.totals.dead_letters.add(1);
        warn!(
            code = %Code::RecordDeadLettered,
            ns = &*rejected.record.destination.namespace,
            topic = rejected.topic,
            event = %id,
            total,
            "{}; noted in {} (dead letters so far: {total})",
            rejected.cause(),
            topic.name
        );
        Ok(Sent::Taken)
    }

    fn explain(&self, error: ProduceError) -> Failure {
        match error {
            ProduceError::Failed(failure) => failure,
            ProduceError::TooLargeForClient => Failure::fatal(
                Code::RecordTooLarge,
                "a checkpoint or dead letter is larger than the client's message.max.bytes",
                "raise or remove --kafka-option message.max.bytes",
            ),
            ProduceError::Undelivered(undelivered)
                if self.topics.admin.partitions(&undelivered.topic) == Ok(None) =>
            {
                Failure::transient(
                    Code::TopicDeleted,
                    format!("topic {} has been deleted, with the records that it had", undelivered.topic),
                    "find what deletes it; optail creates it again, and takes the snapshots that are then needed",
                )
                .with_topic(&undelivered.topic)
            }
            ProduceError::Undelivered(undelivered)
                if undelivered.code == KafkaCode::BrokerTransportFailure =>
            {
                self.explain_lost_connections(&undelivered)
            }
            ProduceError::Undelivered(undelivered) if undelivered.has_refused_codec() => {
                let topic = &undelivered.topic;
                let cause = format!("Kafka refuses compressed records for topic {topic}: {}", undelivered.code);
                let fix = "set --kafka-option compression.type=none, or a codec that it takes";
                match self.learn(&undelivered) {
                    true => Failure::transient(Code::KafkaCompressionRefused, format!("{cause}; sending them uncompressed"), fix),
                    false => Failure::fatal(Code::KafkaRequestRejected, cause, fix),
                }
                .with_topic(topic)
            }
            ProduceError::Undelivered(undelivered) => {
                // A purged record failed because of another record, so its topic says nothing about the cause.
                let action = match undelivered.is_purged() {
                    true => "write to Kafka".to_owned(),
                    false => format!("write to topic {}", undelivered.topic),
                };
                let failure =
                    self.producer.explain(&action, &KafkaError::MessageProduction(undelivered.code));
                if self.learn(&undelivered) {
                    Failure::transient(failure.code, failure.cause, failure.fix)
                } else {
                    failure
                }
            }
        }
    }

    /// `largest` is the largest record that was in flight while the broker kept closing the connection.
    fn explain_lost_connections(&self, largest: &Undelivered) -> Failure {
        let most_bytes = largest.bytes.max(self.producer.batching.batch_bytes);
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
                self.clients.settings.brokers, largest.topic
            ),
            "raise socket.request.max.bytes on the brokers, and look for a proxy with a limit of its own",
        ).with_topic(&largest.topic)
    }

    /// Returns whether anything was learnt that makes the next session behave differently.
    fn learn(&self, undelivered: &Undelivered) -> bool {
        let sent = SendConditions {
            batching: self.producer.batching,
            was_suspect: self.is_trying_suspect,
            invalid: self.producer.invalid_events(),
        };
        self.shared.rejections().learn(undelivered, sent)
    }
}

/// The partitions to send a record to, or `None` if the record is not needed. If the producer chooses the partition by
/// key, the range only says to send once.
fn partitions(placement: Placement, topic: &Topic) -> Option<RangeInclusive<i32>> {
    let only = |hash: KeyHash| hash.partition(topic.partitions)..=hash.partition(topic.partitions);
    match placement {
        Placement::ByKey => Some(0..=0),
        Placement::Everywhere => Some(0..=topic.partitions - 1),
        Placement::ByHash(hash) => Some(only(hash)),
        Placement::Partition(partition) => Some(partition..=partition),
        Placement::OldPartition { from, to } => Some(only(from)).filter(|old| *old != only(to)),
    }
}
