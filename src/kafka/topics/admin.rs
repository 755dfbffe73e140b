//! Finding topics, and reading their settings. A request that fails is an error, never a missing topic or setting.

use std::collections::HashMap;
use std::ops::RangeInclusive;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, ConfigResource, ResourceSpecifier};
use rdkafka::error::{KafkaError, RDKafkaErrorCode as KafkaCode};
use rdkafka::metadata::Metadata;
use tokio::runtime::Handle;
use tokio::time::Instant;

use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::kafka::client::{
    BackgroundDrop, ClientEvents, Clients, REQUEST_TIMEOUT, SignedIn, explain_error, is_unanswered, probe,
};
use crate::route::with_suffix;

pub const REQUEST_LIMIT: &str = "socket.request.max.bytes";

/// A broker can know of a new topic a little later than another does.
const METADATA_PROPAGATION_TIME: Duration = Duration::from_secs(3);
const DESCRIBE_INTERVAL: Duration = Duration::from_millis(100);

pub struct TopicAdmin {
    pub clients: Clients,
    pub client: BackgroundDrop<SignedIn<AdminClient<ClientEvents>>>,
    pub runtime: Handle,
    pub allowed_settings: AllowedSettings,
    /// If this is set, the brokers only say whether they would create a topic.
    pub validate_only: bool,
}

#[derive(Clone)]
pub struct TopicConfig {
    pub cleanup_policy: String,
    /// `None` if the broker does not show it.
    pub record_limit: Option<usize>,
    /// How many milliseconds a record's timestamp may lie from the broker's clock. `None` if the broker sets it itself.
    pub timestamp_offsets: Option<RangeInclusive<i64>>,
}

impl TopicConfig {
    fn of(resource: &ConfigResource) -> Option<Self> {
        let setting = |key| resource.get(key)?.value.as_deref();
        // Before Kafka 3.6, one setting was for both directions.
        let most_millis = |key| {
            let millis = setting(key).or(setting("message.timestamp.difference.max.ms"));
            millis.and_then(|it| it.parse().ok()).unwrap_or(i64::MAX)
        };
        let [before, after] =
            ["message.timestamp.before.max.ms", "message.timestamp.after.max.ms"].map(most_millis);
        Some(Self {
            timestamp_offsets: (setting("message.timestamp.type") == Some("CreateTime"))
                .then_some(-before..=after),
            cleanup_policy: setting("cleanup.policy")?.to_owned(),
            record_limit: setting("max.message.bytes").and_then(|bytes| bytes.parse().ok()),
        })
    }

    pub fn is_compacted(&self) -> bool {
        self.cleanup_policy.contains("compact")
    }

    pub fn check_takes_partial_updates(&self, topic: &str) -> Result<()> {
        if !self.is_compacted() {
            return Ok(());
        }
        Err(Failure::fatal(
            Code::TopicCompacted,
            format!(
                "topic {topic} is compacted, which would discard the document that a partial update applies to"
            ),
            "add --full-document lookup, or exact without --on-missing-image omit; or set cleanup.policy=delete on it",
        ).with_topic(topic))
    }
}

impl TopicAdmin {
    pub fn new(clients: &Clients, runtime: Handle) -> Result<Self> {
        Ok(Self {
            clients: clients.clone(),
            client: BackgroundDrop::new(clients.create(&clients.plain())?),
            runtime,
            allowed_settings: AllowedSettings::default(),
            validate_only: false,
        })
    }

    /// The name under which `wanted` exists, and its number of partitions. Kafka rejects a topic that differs from
    /// another only in `.` against `_`, so the later of two such names has a suffix.
    pub fn find(&self, wanted: &str) -> Result<Option<(String, i32)>> {
        for name in [wanted.to_owned(), with_suffix(wanted)] {
            if let Some(partitions) = self.partitions(&name)? {
                return Ok(Some((name, partitions)));
            }
        }
        Ok(None)
    }

    /// `None` if there is no such topic.
    pub fn partitions(&self, topic: &str) -> Result<Option<i32>> {
        let metadata = self.metadata(Some(topic))?;
        let code = match metadata
            .topics()
            .first()
            .map(|it| (it.error().map(KafkaCode::from), it.partitions().len()))
        {
            Some((None, partitions @ 1..)) => return Ok(Some(partitions as i32)),
            Some((Some(KafkaCode::UnknownTopicOrPartition), _)) => return Ok(None),
            Some((Some(code), _)) => code,
            Some((None, 0)) | None => KafkaCode::Partial,
        };
        Err(self.explain(&format!("look up topic {topic}"), &KafkaError::MetadataFetch(code)))
    }

    /// The partition counts of `only` that topic, or else of all topics, from one request. A topic with an error is
    /// left out.
    pub fn partition_counts(&self, only: Option<&str>) -> Result<HashMap<String, i32>> {
        let metadata = self.metadata(only)?;
        let topics =
            metadata.topics().iter().filter(|it| it.error().is_none() && !it.partitions().is_empty());
        Ok(topics.map(|it| (it.name().to_owned(), it.partitions().len() as i32)).collect())
    }

    /// Fails unless those of the topics that exist have the same number of partitions. Returns the first that exists.
    pub fn check_partitioned_alike(
        &self,
        topics: impl IntoIterator<Item = String>,
    ) -> Result<Option<String>> {
        let mut first = None;
        for topic in topics {
            let Some((topic, count)) = self.find(&topic)? else { continue };
            let (other, expected) = first.get_or_insert_with(|| (topic.clone(), count));
            if count != *expected {
                return Err(Failure::fatal(
                    Code::TopicPartitionsDiffer,
                    format!(
                        "topic {other} has {expected} partitions and {topic} has {count}, so partition-by cannot give a \
                         value the same number in both"
                    ),
                    "give them as many partitions, or publish them from streams with different names",
                ).with_topic(topic));
            }
        }
        Ok(first.map(|(topic, _)| topic))
    }

    /// The settings of the topics in the same order, from one request. rdkafka drops the error of a single topic, so
    /// `None` stands for any error: most often the principal lacks DescribeConfigs, or the broker has yet to learn of
    /// the topic.
    pub fn configs(&self, topics: &[&str]) -> Result<Vec<Option<TopicConfig>>> {
        let resources = Vec::from_iter(topics.iter().map(|topic| ResourceSpecifier::Topic(topic)));
        let action = format!("read the settings of topic {}", topics.first().unwrap_or(&""));
        let mut described = self.describe(&resources, &action)?.into_iter();
        Ok(topics.iter().map(|_| TopicConfig::of(&described.next()??)).collect())
    }

    pub fn config(&self, topic: &str) -> Result<Option<TopicConfig>> {
        Ok(self.configs(&[topic])?.pop().flatten())
    }

    /// Fails unless the topic is known not to be compacted.
    pub fn config_for_partial_updates(&self, topic: &str) -> Result<TopicConfig> {
        let config = self.required_config(
            topic,
            "compaction would discard the document that a partial update applies to",
        )?;
        config.check_takes_partial_updates(topic).map(|()| config)
    }

    /// The settings for a safety check, which must not pass without them. `danger` says what the check prevents.
    pub fn required_config(&self, topic: &str, danger: &str) -> Result<TopicConfig> {
        let deadline = Instant::now() + METADATA_PROPAGATION_TIME;
        loop {
            match self.config(topic)? {
                Some(config) => return Ok(config),
                None if Instant::now() < deadline => std::thread::sleep(DESCRIBE_INTERVAL),
                None => break,
            }
        }
        self.partitions(topic)?.ok_or_else(|| topic_gone(topic))?;
        Err(Failure::fatal(
            Code::KafkaUnauthorized,
            format!(
                "Kafka does not show the cleanup.policy of topic {topic}, so optail cannot tell whether {danger}"
            ),
            format!("add an ACL that allows DescribeConfigs on topic {topic}, and restart; nothing is lost"),
        ).with_topic(topic))
    }

    /// The settings of one broker. `None` if the principal may not read them, as is usual.
    pub fn broker_config(&self) -> Result<Option<ConfigResource>> {
        let metadata = self.metadata(Some(&self.clients.settings.checkpoint_topic))?;
        // The broker that answered is known to be up.
        let broker = Some(metadata.orig_broker_id()).filter(|&id| id >= 0);
        let Some(broker) = broker.or(metadata.brokers().first().map(|it| it.id())) else { return Ok(None) };
        match self.describe(&[ResourceSpecifier::Broker(broker)], "read the settings of a broker") {
            // A managed service may refuse the whole request.
            Err(failure) if !failure.is_transient() => Ok(None),
            described => Ok(described?.pop().flatten()),
        }
    }

    /// The size of the largest request that the brokers take, if they show it.
    pub fn request_limit(&self) -> Result<Option<usize>> {
        Ok(self.broker_config()?.and_then(|config| config.get(REQUEST_LIMIT)?.value.as_ref()?.parse().ok()))
    }

    /// The metadata of one topic, or else of all topics.
    pub fn metadata(&self, topic: Option<&str>) -> Result<Metadata> {
        self.client.inner().fetch_metadata(topic, REQUEST_TIMEOUT).map_err(|error| {
            self.explain(
                &topic.map_or("list the topics".to_owned(), |topic| format!("look up topic {topic}")),
                &error,
            )
        })
    }

    fn describe(
        &self,
        resources: &[ResourceSpecifier<'_>],
        action: &str,
    ) -> Result<Vec<Option<ConfigResource>>> {
        let described = self.runtime.block_on(self.client.describe_configs(resources, &admin_options()));
        Ok(described.map_err(|error| self.explain(action, &error))?.into_iter().map(Result::ok).collect())
    }

    /// An admin client is never told why its connections fail, so if a request went unanswered, another client connects
    /// to find the cause.
    pub fn explain(&self, action: &str, error: &KafkaError) -> Failure {
        let found = is_unanswered(error).then(|| probe(&self.clients, action).err()).flatten();
        found.unwrap_or_else(|| explain_error(&self.clients.settings, action, error, None))
    }
}

pub fn topic_gone(topic: &str) -> Failure {
    Failure::transient(Code::TopicDeleted, format!("topic {topic} is gone"), "find what deletes it")
        .with_topic(topic)
}

pub fn admin_options() -> AdminOptions {
    AdminOptions::new().request_timeout(Some(REQUEST_TIMEOUT)).operation_timeout(Some(REQUEST_TIMEOUT))
}

/// For each preferred setting, the value that the broker allowed for the last topic. The search for a value takes some
/// thirty requests.
#[derive(Default)]
pub struct AllowedSettings(Mutex<HashMap<&'static str, u32>>);

impl AllowedSettings {
    pub fn lock(&self) -> MutexGuard<'_, HashMap<&'static str, u32>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
