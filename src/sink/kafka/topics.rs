//! Finding topics, and creating those that are missing.

use std::time::{Duration, Instant};

use rdkafka::admin::{
    AdminClient, AdminOptions, NewPartitions, NewTopic, ResourceSpecifier, TopicReplication,
};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tokio::runtime::Handle;
use tracing::{info, warn};

use super::client::{Clients, Feedback, REQUEST_TIMEOUT};
use super::closing::ClosedAside;
use crate::failure::{Failure, Result};
use crate::route::with_suffix;

/// Small segments let compaction keep the topic short.
const CHECKPOINT_TOPIC_OPTIONS: [(&str, &str); 2] =
    [("cleanup.policy", "compact"), ("segment.bytes", "4194304")];

/// In a request to create a topic.
const BROKER_DEFAULT: i32 = -1;

pub struct TopicAdmin {
    clients: Clients,
    client: ClosedAside<AdminClient<Feedback>>,
    runtime: Handle,
    /// The brokers then say whether they would create a topic, and create none.
    pub validate_only: bool,
}

impl TopicAdmin {
    pub fn new(clients: &Clients, runtime: Handle) -> Result<Self> {
        Ok(Self {
            clients: clients.clone(),
            client: ClosedAside::new(clients.create(&clients.plain())?),
            runtime,
            validate_only: false,
        })
    }

    pub fn ensure_checkpoint_topic(&self) -> Result<()> {
        let topic = &self.clients.settings.checkpoint_topic;
        if self.partitions(topic)?.is_none() {
            return self
                .create(topic, 1, CHECKPOINT_TOPIC_OPTIONS)
                .map_err(|error| self.cannot_create(topic, error));
        }
        match self.setting(topic, "cleanup.policy") {
            Some(policy) if policy != "compact" => Err(Failure::lasting(
                format!(
                    "topic {topic} has cleanup.policy={policy}, so Kafka would in time delete the checkpoint"
                ),
                format!("set cleanup.policy=compact on {topic}"),
            )),
            _ => Ok(()),
        }
    }

    /// With at least this many partitions.
    pub fn ensure_pool_topic(&self, slots: i32) -> Result<()> {
        let topic = &self.clients.settings.pool_name();
        match self.partitions(topic)? {
            None => self.create(topic, slots, []).map_err(|error| self.cannot_create(topic, error)),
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
                    .block_on(self.client.create_partitions(&growth, &options()))
                    .map_err(cannot)?
                    .pop()
                {
                    // That is the answer if another daemon has just added them.
                    Some(Err((_, code))) if code != Code::InvalidPartitions => {
                        Err(cannot(KafkaError::AdminOp(code)))
                    }
                    _ => Ok(()),
                }
            }
        }
    }

    /// The name under which `wanted` exists. Kafka refuses a topic that differs from another only in `.` against
    /// `_`, so the later of two such names gets a suffix.
    pub fn ensure_event_topic(&self, wanted: &str) -> Result<String> {
        let stand_in = with_suffix(wanted);
        for name in [wanted, &stand_in] {
            if self.partitions(name)?.is_some() {
                return Ok(name.to_owned());
            }
        }
        let settings = &self.clients.settings;
        let options = || settings.topic_options.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let create = |name| self.create(name, settings.partitions.unwrap_or(BROKER_DEFAULT), options());
        match create(wanted) {
            Ok(()) => Ok(wanted.to_owned()),
            Err(NotCreated::Refused(KafkaError::AdminOp(Code::InvalidTopic))) => {
                warn!(
                    "Kafka takes topic {wanted} for another that differs only in `.` and `_`; using {stand_in}"
                );
                create(&stand_in).map_err(|error| self.cannot_create(&stand_in, error))?;
                Ok(stand_in)
            }
            Err(error) => Err(self.cannot_create(wanted, error)),
        }
    }

    /// `None` if there is no such topic.
    pub fn partitions(&self, topic: &str) -> Result<Option<i32>> {
        let explain = |error| self.explain(&format!("look up topic {topic}"), &error);
        let metadata = self.client.inner().fetch_metadata(Some(topic), REQUEST_TIMEOUT).map_err(explain)?;
        let Some(found) = metadata.topics().first() else { return Ok(None) };
        match found.error().map(Code::from) {
            None => Ok(Some(found.partitions().len() as i32)),
            Some(Code::UnknownTopicOrPartition) => Ok(None),
            Some(code) => Err(explain(KafkaError::MetadataFetch(code))),
        }
    }

    /// Asked anew each time, because partitions can be added.
    pub fn current_partitions(&self, topic: &str) -> Result<i32> {
        let partitions = self.partitions(topic)?.filter(|&partitions| partitions > 0);
        partitions.ok_or_else(|| Failure::passing(format!("topic {topic} is gone"), "try again"))
    }

    /// Returns the first of these topics that exists.
    pub fn check_partitioned_alike(
        &self,
        topics: impl IntoIterator<Item = String>,
    ) -> Result<Option<String>> {
        let mut first = None;
        for topic in topics {
            let Some(count) = self.partitions(&topic)? else { continue };
            let (other, expected) = first.get_or_insert_with(|| (topic.clone(), count));
            if count != *expected {
                return Err(Failure::lasting(
                    format!(
                        "topic {other} has {expected} partitions and {topic} has {count}, so partition-by cannot give a \
                         value the same number in both"
                    ),
                    "give them as many partitions, or publish them from streams with different names",
                ));
            }
        }
        Ok(first.map(|(topic, _)| topic))
    }

    pub fn is_compacted(&self, topic: &str) -> bool {
        self.setting(topic, "cleanup.policy").is_some_and(|policy| policy.contains("compact"))
    }

    pub fn record_limit(&self, topic: &str) -> Option<usize> {
        self.setting(topic, "max.message.bytes")?.parse().ok()
    }

    /// `None` if it cannot be read, as when the principal lacks DescribeConfigs.
    pub fn setting(&self, topic: &str, key: &str) -> Option<String> {
        let resources = [ResourceSpecifier::Topic(topic)];
        let described = self.client.describe_configs(&resources, &options());
        self.runtime.block_on(described).ok()?.pop()?.ok()?.get(key)?.value.clone()
    }

    fn create<'a>(
        &self,
        name: &'a str,
        partitions: i32,
        settings: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Result<(), NotCreated> {
        if !self.clients.settings.create_topics {
            return Err(NotCreated::TurnedOff);
        }
        let replicas = self.clients.settings.replication_factor.map_or(BROKER_DEFAULT, i32::from);
        let mut topic = NewTopic::new(name, partitions, TopicReplication::Fixed(replicas));
        topic.config.extend(settings);
        let options = options().validate_only(self.validate_only);
        let outcome = self.runtime.block_on(self.client.create_topics([&topic], &options));
        match outcome.map_err(NotCreated::Refused)?.pop() {
            Some(Err((_, Code::TopicAlreadyExists))) => {}
            Some(Err((_, code))) => return Err(NotCreated::Refused(KafkaError::AdminOp(code))),
            _ if self.validate_only => return Ok(()),
            _ => info!("created topic {name}"),
        }
        // The controller answers before every broker knows the topic.
        let deadline = Instant::now() + REQUEST_TIMEOUT;
        while self.current_partitions(name).is_err() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }

    fn cannot_create(&self, topic: &str, error: NotCreated) -> Failure {
        match error {
            NotCreated::Refused(error) => self.explain(&format!("create topic {topic}"), &error),
            NotCreated::TurnedOff => {
                let settings = &self.clients.settings;
                let how = match topic {
                    _ if topic == settings.checkpoint_topic => {
                        " with one partition and cleanup.policy=compact"
                    }
                    _ if topic == settings.pool_name() => {
                        " with one partition, or for --pool shards one for each shard,"
                    }
                    _ => "",
                };
                Failure::lasting(
                    format!("topic {topic} does not exist, and --create-topics is off"),
                    format!("create it{how} and restart; nothing is lost"),
                )
            }
        }
    }

    fn explain(&self, action: &str, error: &KafkaError) -> Failure {
        self.client.inner().context().explain(&self.clients.settings, action, error)
    }
}

enum NotCreated {
    TurnedOff,
    Refused(KafkaError),
}

fn options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT)).operation_timeout(Some(REQUEST_TIMEOUT))
}
