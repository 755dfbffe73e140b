//! Creating the topics that are missing.
//!
//! Managed services limit a topic's settings, or forbid some, each in its own way. So a setting that optail merely
//! prefers is brought as near to its best value as the broker allows, or is left to the broker.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::time::Duration;

use rdkafka::admin::{NewPartitions, NewTopic, TopicReplication};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as KafkaCode};
use tokio::time::Instant;
use tracing::{info, warn};

use super::admin::{TopicAdmin, admin_options};
use super::broker_reason::rejection_message;
use super::spec::TopicSpec;
use crate::code::Code;
use crate::failure::{Failure, Result, Severity};
use crate::kafka::client::{AdvertisedBroker, REQUEST_TIMEOUT};
use crate::route::with_suffix;

/// In a request to create a topic, this value stands for the broker's default.
const BROKER_DEFAULT: i32 = -1;

const LISTING_INTERVAL: Duration = Duration::from_millis(100);

/// Small segments let compaction keep the checkpoint topic short.
const SMALL_SEGMENTS: Preference = Preference { key: "segment.bytes", best: 4 << 20, worst: 100 << 20 };

/// An event can hold three documents of 16 MiB, and JSON can make each of them seven times as large.
const LARGE_RECORDS: Preference = Preference { key: "max.message.bytes", best: 512 << 20, worst: 1 << 20 };

struct Preference {
    key: &'static str,
    best: u32,
    /// If the broker rejects even this value, its own default is used.
    worst: u32,
}

enum NotCreated {
    TurnedOff,
    Rejected(Box<TopicSpec>, KafkaError),
}

impl TopicAdmin {
    pub fn ensure_checkpoint_topic(&self) -> Result<()> {
        let topic = &self.clients.settings.checkpoint_topic;
        if self.partitions(topic)?.is_none() {
            let config = BTreeMap::from([("cleanup.policy".to_owned(), "compact".to_owned())]);
            return match self.create(self.spec(topic, 1, config), Some(&SMALL_SEGMENTS)) {
                Ok(_) => Ok(()),
                // The checkpoint topic is created at a first start, when a wrong setting is likelier than a broker that
                // is restarting.
                Err(error) if error.is(KafkaCode::InvalidReplicationFactor) => {
                    Err(Failure { severity: Severity::Fatal, ..self.cannot_create(topic, error) })
                }
                Err(error) => Err(self.cannot_create(topic, error)),
            };
        }
        let danger = "Kafka would in time delete the checkpoint";
        match self.required_config(topic, danger)?.cleanup_policy.as_str() {
            "compact" => Ok(()),
            policy => Err(Failure::fatal(
                Code::TopicNotCompacted,
                format!("topic {topic} has cleanup.policy={policy}, so {danger}"),
                format!("set cleanup.policy=compact on {topic}"),
            )
            .with_topic(topic)),
        }
    }

    /// Creates the pool's topic, or grows it, so that it has a partition for each of the slots.
    pub fn ensure_pool_topic(&self, slots: i32) -> Result<()> {
        let topic = &self.clients.settings.pool_name();
        match self.partitions(topic)? {
            None => {
                let created = self.create(self.spec(topic, slots, BTreeMap::new()), None);
                created.map(drop).map_err(|error| self.cannot_create(topic, error))
            }
            Some(partitions) if partitions >= slots => Ok(()),
            Some(_) => {
                let growth = [NewPartitions::new(topic, slots as usize)];
                let cannot = |error| {
                    self.explain(
                        &format!("give topic {topic} {slots} partitions, one for each shard"),
                        &error,
                    )
                };
                match self
                    .runtime
                    .block_on(self.client.create_partitions(&growth, &admin_options()))
                    .map_err(cannot)?
                    .pop()
                {
                    // The broker answers `InvalidPartitions` if another daemon has just added the partitions.
                    Some(Err((_, code))) if code != KafkaCode::InvalidPartitions => {
                        Err(cannot(KafkaError::AdminOp(code)))
                    }
                    _ => Ok(()),
                }
            }
        }
    }

    /// Creates a topic that [`find`](Self::find) does not find. Returns the topic as it was created.
    pub fn create_event_topic(&self, wanted: &str) -> Result<TopicSpec> {
        self.create_with(wanted, &self.clients.settings.topic_options)
    }

    /// Creates those of the topics that are missing, all but the first in one request. Returns the partition counts of
    /// all topics that exist then. A topic that a broker rejects is merely left out.
    pub fn ensure_event_topics(&self, wanted: &[&str]) -> Result<HashMap<String, i32>> {
        let (mut counts, mut spellings) = (self.partition_counts(None)?, HashSet::new());
        let is_missing =
            |name: &&str| !counts.contains_key(*name) && !counts.contains_key(&with_suffix(name));
        // A broker sees that two names differ only in `.` and `_` only if one of the topics exists already.
        let missing =
            wanted.iter().copied().filter(is_missing).filter(|it| spellings.insert(it.replace('.', "_")));
        let [first, others @ ..] = &Vec::from_iter(missing)[..] else { return Ok(counts) };

        // The first shows which settings the brokers allow.
        let allowed = self.create_event_topic(first)?;
        let topics = Vec::from_iter(others.iter().map(|name| new_topic(name, &allowed)));
        let answers = self.runtime.block_on(self.client.create_topics(&topics, &admin_options()));
        let created =
            Vec::from_iter(answers.map_err(|it| self.explain("create topics", &it))?.into_iter().flatten());
        created.iter().for_each(|name| log_created(name));

        let deadline = Instant::now() + REQUEST_TIMEOUT;
        loop {
            counts = self.partition_counts(None)?;
            if created.iter().all(|name| counts.contains_key(name)) || Instant::now() > deadline {
                return Ok(counts);
            }
            std::thread::sleep(LISTING_INTERVAL);
        }
    }

    /// Creates a topic in which each record counts, and not only the last of its key, such as an outbox's.
    pub fn create_uncompacted_topic(&self, wanted: &str) -> Result<TopicSpec> {
        let mut options = self.clients.settings.topic_options.clone();
        options.insert("cleanup.policy".to_owned(), "delete".to_owned());
        self.create_with(wanted, &options)
    }

    fn create_with(&self, wanted: &str, options: &BTreeMap<String, String>) -> Result<TopicSpec> {
        let partitions = self.clients.settings.partitions.unwrap_or(BROKER_DEFAULT);
        let create = |name: &str| {
            let spec = self.spec(name, partitions, options.clone());
            self.create(spec, Some(&LARGE_RECORDS))
        };
        match create(wanted) {
            Err(error) if error.is(KafkaCode::InvalidTopic) => {
                let alternative = with_suffix(wanted);
                warn!(
                    code = %Code::TopicNameCollision,
                    topic = wanted,
                    "Kafka takes topic {wanted} for another that differs only in `.` and `_`; using {alternative}"
                );
                create(&alternative).map_err(|error| self.cannot_create(&alternative, error))
            }
            created => created.map_err(|error| self.cannot_create(wanted, error)),
        }
    }

    fn spec(&self, name: &str, partitions: i32, config: BTreeMap<String, String>) -> TopicSpec {
        let replicas = self.clients.settings.replication_factor.map_or(BROKER_DEFAULT, i32::from);
        TopicSpec { name: name.to_owned(), partitions, replicas, config }
    }

    /// A setting in `required` wins over the `preference`.
    fn create(&self, required: TopicSpec, preference: Option<&Preference>) -> Result<TopicSpec, NotCreated> {
        if !self.clients.settings.create_topics {
            return Err(NotCreated::TurnedOff);
        }
        let create = |spec: TopicSpec| match self.request(&spec, self.validate_only) {
            Ok(()) => Ok(spec),
            Err(error) => Err(NotCreated::Rejected(spec.into(), error)),
        };
        let Some(preference) = preference.filter(|it| !required.config.contains_key(it.key)) else {
            return create(required);
        };
        let first_try = self.allowed_settings.lock().get(preference.key).copied().unwrap_or(preference.best);
        match create(required.with(preference.key, first_try)) {
            Err(NotCreated::Rejected(_, error)) if is_about_settings(&error) => {}
            outcome => return outcome,
        }
        let is_allowed = |value| match self.request(&required.with(preference.key, value), true) {
            Err(error) if is_about_settings(&error) => Ok(false),
            answer => answer.map(|()| true),
        };
        match nearest_allowed(first_try, preference.worst, is_allowed) {
            Ok(Some(value)) => {
                self.allowed_settings.lock().insert(preference.key, value);
                create(required.with(preference.key, value))
            }
            Ok(None) => create(required),
            Err(error) => Err(NotCreated::Rejected(required.into(), error)),
        }
    }

    fn request(&self, spec: &TopicSpec, validate_only: bool) -> KafkaResult<()> {
        let (topic, options) = (new_topic(&spec.name, spec), admin_options().validate_only(validate_only));
        match self.runtime.block_on(self.client.create_topics([&topic], &options))?.pop() {
            Some(Ok(_) | Err((_, KafkaCode::TopicAlreadyExists))) if validate_only => return Ok(()),
            Some(Ok(_)) => log_created(&spec.name),
            Some(Err((_, KafkaCode::TopicAlreadyExists))) => {}
            Some(Err((_, code))) => return Err(KafkaError::AdminOp(code)),
            None => return Err(KafkaError::AdminOp(KafkaCode::Partial)),
        }
        // The controller answers before every broker knows the topic.
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        while !matches!(self.partitions(&spec.name), Ok(Some(_))) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    fn cannot_create(&self, topic: &str, error: NotCreated) -> Failure {
        let settings = &self.clients.settings;
        // `how` is what a user must know to create one of optail's own topics, which `--topic-option` does not apply
        // to.
        let how = match topic {
            _ if topic == settings.checkpoint_topic => " with one partition and cleanup.policy=compact",
            _ if topic == settings.pool_name() => {
                " with one partition, or for --pool shards one for each shard,"
            }
            _ => "",
        };
        let NotCreated::Rejected(spec, error) = error else {
            return Failure::fatal(
                Code::TopicMissing,
                format!("topic {topic} does not exist, and --create-topics is off"),
                format!("create it{how} and restart; nothing is lost"),
            )
            .with_topic(topic);
        };
        let mut failure = self.explain(&format!("create topic {topic}"), &error).with_topic(topic);
        if let Some(reason) = self.brokers_reason(&spec, &error) {
            failure.cause += &format!("; the broker says: {reason}");
        }
        if is_about_settings(&error) && !how.is_empty() {
            failure.fix =
                format!("correct --replication-factor, or create the topic yourself{how} and restart");
        }
        failure
    }

    fn brokers_reason(&self, spec: &TopicSpec, error: &KafkaError) -> Option<String> {
        // Codes below zero are the client's own.
        let &KafkaError::AdminOp(code) = error else { return None };
        let metadata = (code as i32 > 0).then(|| self.metadata(Some(&spec.name)).ok())??;
        // With ZooKeeper, only the broker that is the controller gives the same answer.
        let mut brokers = metadata.brokers().iter().map(AdvertisedBroker::from);
        brokers.find_map(|broker| rejection_message(&self.clients.settings, &broker, spec, code))
    }
}

impl NotCreated {
    fn is(&self, code: KafkaCode) -> bool {
        matches!(self, Self::Rejected(_, KafkaError::AdminOp(rejection)) if *rejection == code)
    }
}

fn new_topic<'a>(name: &'a str, like: &'a TopicSpec) -> NewTopic<'a> {
    let mut topic = NewTopic::new(name, like.partitions, TopicReplication::Fixed(like.replicas));
    topic.config.extend(like.config.iter().map(|(key, value)| (key.as_str(), value.as_str())));
    topic
}

fn log_created(topic: &str) {
    info!(code = %Code::TopicCreated, topic, "created topic {topic}");
}

fn is_about_settings(error: &KafkaError) -> bool {
    matches!(
        error,
        KafkaError::AdminOp(
            KafkaCode::PolicyViolation | KafkaCode::InvalidConfig | KafkaCode::InvalidRequest
        )
    )
}

/// Bisects for the allowed value that is nearest to `rejected`, going no further from it than `worst`.
fn nearest_allowed<E>(
    mut rejected: u32,
    worst: u32,
    is_allowed: impl Fn(u32) -> Result<bool, E>,
) -> Result<Option<u32>, E> {
    if !is_allowed(worst)? {
        return Ok(None);
    }
    let mut allowed = worst;
    while allowed.abs_diff(rejected) > 1 {
        let middle = allowed.midpoint(rejected);
        if is_allowed(middle)? { allowed = middle } else { rejected = middle }
    }
    Ok(Some(allowed))
}
