//! Asks the brokers whether they would do what a stream needs, with no topic created, no record written and no
//! daemon fenced.

use std::sync::{Mutex, PoisonError};

use rdkafka::admin::ConfigResource;
use rdkafka::error::RDKafkaErrorCode as KafkaCode;
use rdkafka::producer::{BaseProducer, Producer};
use tokio::runtime::Handle;

use super::Brokers;
use super::client::{CHECK_LISTENERS, ClientEvents, Clients, REQUEST_TIMEOUT, SignedIn, advertised_brokers};
use super::sink::{Batching, RecordProducer};
use super::topics::{REQUEST_LIMIT, TopicAdmin, TopicConfig, TopicOwners};
use crate::code::Code;
use crate::config::{Delivery, KafkaSettings};
use crate::failure::{Failure, Result};
use crate::sink::Destination;

const TRANSACTION_LOG: &str = "__transaction_state";

const CHECK_TRANSACTION_LOG: &str = "on the brokers, set transaction.state.log.replication.factor and \
     transaction.state.log.min.isr to no more than their number; or use --delivery at-least-once";

/// Its methods block.
pub struct DryRun {
    clients: Clients,
    admin: TopicAdmin,
    owners: Mutex<TopicOwners>,
    /// The address of each advertised broker, or the reason why that broker is unreachable.
    pub brokers: Vec<Result<String>>,
    /// `None` if the principal may not read it.
    broker_config: Option<ConfigResource>,
}

/// Facts about a topic as it exists, or as it would be created.
pub struct TopicFacts {
    pub name: String,
    pub exists: bool,
    /// The size of the largest record, if it can be read.
    pub limit: Option<usize>,
    /// The topic would get partial updates, and only creating it would show whether it is compacted.
    pub may_be_compacted: bool,
}

impl Brokers {
    pub fn dry_run(&self) -> Result<DryRun> {
        let clients = self.clients.clone();
        let advertised = advertised_brokers(&clients)?;
        let reach = |address: String, answers: bool| match answers {
            true => Ok(address),
            false => Err(Failure::transient(
                Code::KafkaBrokerUnreachable,
                format!("Kafka advertises the broker {address:?}, which does not answer"),
                format!("start it, or {CHECK_LISTENERS}"),
            )),
        };
        // The brokers are tried in parallel, as each broker that is down can take seconds.
        let brokers = std::thread::scope(|scope| {
            let calls =
                Vec::from_iter(advertised.iter().map(|it| (it.address(), scope.spawn(|| it.answers()))));
            calls.into_iter().map(|(address, call)| reach(address, call.join().unwrap_or(false))).collect()
        });
        let (admin, owners) = (validator(&clients)?, Mutex::new(TopicOwners::read_only()));
        Ok(DryRun { broker_config: admin.broker_config()?, admin, owners, clients, brokers })
    }
}

impl DryRun {
    /// Creates a producer, because librdkafka validates some settings only then. The producer fences nobody.
    pub fn producer(&self) -> Result<()> {
        if self.clients.settings.delivery == Delivery::ExactlyOnce {
            return self.transactional_producer().map(drop);
        }
        RecordProducer::new(&self.clients, None, Batching::new(&self.clients)).map(drop)
    }

    /// Checks that the checkpoint topic is usable or could be created. Returns whether it exists.
    pub fn checkpoint_topic(&self) -> Result<bool> {
        self.admin.ensure_checkpoint_topic()?;
        Ok(self.admin.partitions(&self.clients.settings.checkpoint_topic)?.is_some())
    }

    pub fn pool_topic(&self) -> Result<()> {
        self.admin.ensure_pool_topic(1)
    }

    pub fn topic_of(&self, destination: &Destination) -> Result<String> {
        self.owners.lock().unwrap_or_else(PoisonError::into_inner).topic_of(&self.admin, destination)
    }

    /// `None` if the principal may not read it.
    pub fn request_limit(&self) -> Option<usize> {
        self.broker_setting(REQUEST_LIMIT)?.parse().ok()
    }

    pub fn event_topic(&self, wanted: &str, gets_partial_updates: bool) -> Result<TopicFacts> {
        if let Some((name, _)) = self.admin.find(wanted)? {
            let config = match gets_partial_updates {
                true => Some(self.admin.config_for_partial_updates(&name)?),
                false => self.admin.config(&name)?,
            };
            let limit = config.and_then(|config| config.record_limit);
            return Ok(TopicFacts { name, exists: true, limit, may_be_compacted: false });
        }
        let topic = self
            .admin
            .create_event_topic(wanted)
            .map_err(|failure| self.name_rejected_option(wanted, failure))?;
        let setting = |own: &str, inherited| {
            topic.config.get(own).map(String::as_str).or(self.broker_setting(inherited))
        };
        let limit = setting("max.message.bytes", "message.max.bytes").and_then(|bytes| bytes.parse().ok());
        let policy = setting("cleanup.policy", "log.cleanup.policy");
        if gets_partial_updates && let Some(policy) = policy {
            TopicConfig { cleanup_policy: policy.to_owned(), record_limit: limit, timestamp_offsets: None }
                .check_takes_partial_updates(&topic.name)?;
        }
        let may_be_compacted = gets_partial_updates && policy.is_none();
        Ok(TopicFacts { name: topic.name, exists: false, limit, may_be_compacted })
    }

    /// Starts a producer as `NAME-check`. The stream's own id would fence its daemon.
    pub fn transactions(&self) -> Result<()> {
        let settings = &self.clients.settings;
        let replicas = self.broker_setting("transaction.state.log.replication.factor");
        let brokers = self.brokers.len();
        // The brokers would say nothing of this, and the producer would wait for ever.
        if let Some(replicas) =
            replicas.and_then(|it| it.parse::<usize>().ok()).filter(|&replicas| replicas > brokers)
            && self.admin.partitions(TRANSACTION_LOG) == Ok(None)
        {
            return Err(Failure::transient(
                Code::KafkaTransactionsUnavailable,
                format!(
                    "Kafka at {} cannot start transactions: their log needs {replicas} brokers, and it has {brokers}",
                    settings.brokers
                ),
                CHECK_TRANSACTION_LOG,
            ));
        }
        let producer = self.transactional_producer()?;
        // With no connection yet, librdkafka would wait half a second before it asks for a producer id.
        drop(producer.client().fetch_metadata(Some(&settings.checkpoint_topic), REQUEST_TIMEOUT));
        producer.init_transactions(REQUEST_TIMEOUT).map_err(|error| {
            let failure = producer.context().explain(settings, "start transactions", &error);
            let fix = match error.rdkafka_error_code() {
                Some(KafkaCode::TransactionalIdAuthorizationFailed) => format!(
                    "add an ACL that allows Describe and Write on transactional ids with the prefix {}",
                    settings.stream_name()
                ),
                Some(KafkaCode::InvalidTransactionTimeout) => {
                    "lower --kafka-option transaction.timeout.ms to the \
                     brokers' transaction.max.timeout.ms"
                        .to_owned()
                }
                _ if failure.is_transient() => CHECK_TRANSACTION_LOG.to_owned(),
                _ => return failure,
            };
            Failure { fix, ..failure }
        })
    }

    fn transactional_producer(&self) -> Result<SignedIn<BaseProducer<ClientEvents>>> {
        let mut config = self.clients.plain();
        config.set("transactional.id", format!("{}-check", self.clients.settings.stream_name()));
        self.clients.create(&config)
    }

    /// The broker's error need not name the `--topic-option` at fault, so the options are tried one at a time.
    fn name_rejected_option(&self, topic: &str, failure: Failure) -> Failure {
        let settings = &self.clients.settings;
        let is_rejected_with = |option: Option<&String>| {
            let mut alone = KafkaSettings::clone(settings);
            alone.topic_options.retain(|key, _| Some(key) == option);
            let clients = Clients::new(alone);
            validator(&clients)
                .and_then(|admin| admin.create_event_topic(topic))
                .is_err_and(|it| !it.is_transient())
        };
        if failure.is_transient() || settings.topic_options.is_empty() || is_rejected_with(None) {
            return failure;
        }
        match settings.topic_options.keys().find(|&key| is_rejected_with(Some(key))) {
            Some(key) => {
                Failure { fix: format!("correct the name or value of --topic-option {key:?}"), ..failure }
            }
            None => failure,
        }
    }

    fn broker_setting(&self, key: &str) -> Option<&str> {
        self.broker_config.as_ref()?.get(key)?.value.as_deref()
    }
}

fn validator(clients: &Clients) -> Result<TopicAdmin> {
    let mut admin = TopicAdmin::new(clients, Handle::current())?;
    admin.validate_only = true;
    Ok(admin)
}
