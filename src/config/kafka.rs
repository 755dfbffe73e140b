mod oauth;
mod sasl;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

pub use self::oauth::{EXTENSIONS, OAuthBearer};
use super::flags::KafkaFlags;
use super::{Delivery, PoolMode, secret};
use crate::code::Code;
use crate::failure::{Failure, Result};

const CHECKPOINT_SUFFIX: &str = "-checkpoints";

/// librdkafka settings that a guarantee depends on. Each tuple holds all the names of a setting, the values allowed,
/// and the reason.
const GUARDED: &[(&[&str], &[&str], &str)] = &[
    (
        &["acks", "request.required.acks"],
        &["all", "-1"],
        "a record must be on every in-sync replica to count as sent",
    ),
    (
        &["enable.idempotence", "enable.gapless.guarantee"],
        &["true"],
        "it keeps records in order and without gaps",
    ),
    (&["message.timeout.ms", "delivery.timeout.ms"], &[], "a record that timed out would leave a gap"),
    (&["retries", "message.send.max.retries"], &["2147483647"], "a record given up on would leave a gap"),
    (&["partitioner"], &["murmur2_random"], "a document must stay on the partition that Java clients expect"),
    (&["queuing.strategy"], &["fifo"], "records must leave in order"),
    (&["delivery.report.only.error"], &["false"], "the checkpoint waits for every record's confirmation"),
    (&["transactional.id"], &[], "--delivery exactly-once derives it from --name"),
    (&["bootstrap.servers", "metadata.broker.list"], &[], "--kafka names the brokers"),
    (
        &["group.id", "isolation.level", "enable.auto.commit", "enable.partition.eof", "auto.offset.reset"],
        &[],
        "optail needs its own value to read the checkpoint back",
    ),
];

/// The pool's failover and balancing rest on these.
const OF_THE_GROUP: [&str; 4] =
    ["group.protocol", "group.protocol.type", "partition.assignment.strategy", "group.instance.id"];

#[derive(Debug, Clone, Copy)]
pub struct Pool {
    /// Never `Off`.
    pub mode: PoolMode,
    pub weight: u8,
}

/// These settings hold secrets, so they have no `Debug`.
#[derive(Clone)]
pub struct KafkaSettings {
    pub brokers: String,
    pub client_options: BTreeMap<String, String>,
    /// Shared by all clones, so that every client gets a password that one of them has read again.
    password: Arc<Mutex<Option<String>>>,
    password_file: Option<PathBuf>,
    /// `None` unless the clients sign in with a token.
    pub oauth: Option<OAuthBearer>,
    pub delivery: Delivery,
    pub pool: Option<Pool>,
    stream_name: String,
    pub checkpoint_topic: String,
    pub dead_letter_topic: Option<String>,
    pub create_topics: bool,
    pub partitions: Option<i32>,
    pub replication_factor: Option<i16>,
    pub topic_options: BTreeMap<String, String>,
}

impl KafkaSettings {
    pub fn new(name: &str, mut flags: KafkaFlags) -> Result<Option<Self>> {
        flags.pool.take_if(|mode| *mode == PoolMode::Off);
        flags.kafka_msk_iam.take_if(|is_on| !*is_on);
        let Some(brokers) = flags.kafka.take() else {
            flags.delivery.take_if(|delivery| *delivery == Delivery::AtLeastOnce);
            if flags == KafkaFlags::default() {
                return Ok(None);
            }
            return Err(Failure::usage(
                Code::KafkaRequired,
                "a Kafka setting, such as --topic, --delivery or --pool, is given without --kafka",
                "add --kafka HOST:PORT, or remove the Kafka settings to print to stdout",
            ));
        };
        if brokers.trim().is_empty() {
            return Err(Failure::usage(
                Code::SettingInvalid,
                "--kafka names no broker",
                "give HOST:PORT, or several separated by commas",
            ));
        }

        let mut client_options = pairs("kafka-option", &flags.kafka_option)?;
        client_options.iter().try_for_each(|(key, value)| check_guarded(key, value))?;
        let oauth = sasl::choose(&flags, &brokers, &mut client_options)?;
        let password = secret::read(
            "kafka-password",
            flags.kafka_password.as_deref(),
            flags.kafka_password_file.as_deref(),
        )?
        .or(client_options.remove("sasl.password"));

        let pool = flags.pool.map(|mode| Pool { mode, weight: flags.pool_weight.unwrap_or(1) });
        if pool.is_some() {
            check_for_pool(&flags, &client_options)?;
        }

        let checkpoint_topic = format!("{name}{CHECKPOINT_SUFFIX}");
        if flags.dead_letter_topic.as_ref() == Some(&checkpoint_topic) {
            return Err(Failure::usage(
                Code::SettingsConflict,
                "--dead-letter-topic names the checkpoint topic",
                "choose another topic",
            ));
        }
        Ok(Some(Self {
            pool,
            brokers,
            client_options,
            password: Arc::new(Mutex::new(password)),
            password_file: flags.kafka_password_file,
            oauth,
            delivery: pool
                .and(Some(Delivery::ExactlyOnce))
                .or(flags.delivery)
                .unwrap_or(Delivery::AtLeastOnce),
            stream_name: name.to_owned(),
            checkpoint_topic,
            dead_letter_topic: flags.dead_letter_topic,
            create_topics: flags.create_topics.unwrap_or(true),
            partitions: flags.partitions,
            replication_factor: flags.replication_factor,
            topic_options: pairs("topic-option", &flags.topic_option)?,
        }))
    }

    /// The SASL password, as it was last read.
    pub fn password(&self) -> Option<String> {
        self.password.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// Reads `--kafka-password-file` again, and returns the password. A pipe can be read only once, so it is left
    /// alone.
    pub fn read_password_again(&self) -> Result<Option<String>> {
        let file = self.password_file.as_deref().filter(|file| file.is_file());
        let password = secret::read("kafka-password", None, file)?;
        if password.is_some() {
            self.password.lock().unwrap_or_else(PoisonError::into_inner).clone_from(&password);
        }
        Ok(password)
    }

    pub fn stream_name(&self) -> &str {
        &self.stream_name
    }

    /// The same connection, for the stream whose checkpoint topic has this name. `None` if it is no such name.
    pub fn for_stream_of(&self, topic: &str) -> Option<Self> {
        let stream_name = topic.strip_suffix(CHECKPOINT_SUFFIX)?.to_owned();
        Some(Self { stream_name, checkpoint_topic: topic.to_owned(), ..self.clone() })
    }

    /// The name of the pool's consumer group, and of its topic.
    pub fn pool_name(&self) -> String {
        format!("{}-pool", self.stream_name)
    }

    /// The transactional id of one shard's task, or else of the stream.
    pub fn transactional_id(&self, shard: Option<&str>) -> String {
        let name = &self.stream_name;
        shard.map_or_else(|| format!("{name}-stream"), |shard| format!("{name}-shard-{shard}"))
    }

    /// Topics that have another use, and must never receive events.
    pub(super) fn reserved_topics(&self) -> impl Iterator<Item = String> {
        [self.checkpoint_topic.clone(), self.pool_name()].into_iter().chain(self.dead_letter_topic.clone())
    }
}

fn check_for_pool(flags: &KafkaFlags, client_options: &BTreeMap<String, String>) -> Result<()> {
    if flags.delivery == Some(Delivery::AtLeastOnce) {
        return Err(Failure::usage(
            Code::SettingsConflict,
            "--pool cannot deliver at least once: it is transactions that shut out a daemon that has been replaced",
            "remove --delivery",
        ));
    }
    match OF_THE_GROUP.into_iter().find(|&key| client_options.contains_key(key)) {
        Some(key) => Err(Failure::usage(
            Code::KafkaOptionInvalid,
            format!("--kafka-option {key} cannot be changed in a pool"),
            "remove it",
        )),
        None => Ok(()),
    }
}

fn pairs(flag: &str, options: &[String]) -> Result<BTreeMap<String, String>> {
    let pair = |option: &String| match option.split_once('=') {
        Some((key, value)) => Ok((key.trim().to_lowercase(), value.to_owned())),
        None => Err(Failure::usage(
            Code::SettingInvalid,
            format!("a --{flag} has no `=`"),
            "write each as KEY=VALUE",
        )),
    };
    options.iter().map(pair).collect()
}

fn check_guarded(key: &str, value: &str) -> Result<()> {
    // librdkafka also takes its topic settings with this prefix.
    let bare = key.strip_prefix("topic.").unwrap_or(key);
    match GUARDED.iter().find(|(names, ..)| names.contains(&bare)) {
        Some((_, allowed, reason)) if !allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(value)) => {
            Err(Failure::usage(
                Code::KafkaOptionInvalid,
                format!("--kafka-option {key} cannot be changed: {reason}"),
                "remove it",
            ))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::check_guarded;

    #[test]
    fn options_that_would_break_a_guarantee_are_refused_under_every_name() {
        for (key, value) in
            [("acks", "1"), ("topic.request.required.acks", "0"), ("delivery.timeout.ms", "9")]
        {
            assert!(check_guarded(key, value).is_err(), "{key}");
        }
        assert_eq!(check_guarded("acks", "ALL"), Ok(()));
        assert_eq!(check_guarded("compression.type", "zstd"), Ok(()));
    }
}
