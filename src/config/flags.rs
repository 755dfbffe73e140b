//! Every setting, declared once. Variables and file keys take their names and checks from these flags.

use std::path::PathBuf;

use clap::builder::BoolishValueParser;
use clap::{ArgAction, Args, ValueEnum, value_parser};

use super::{FullDocument, GivenSettings, OnMissingImage, PatternList, SnapshotSettings, Start, Until};
use crate::format::JsonMode;
use crate::format::connect::Schemas;
use crate::format::key::RecordKey;
use crate::order::Follow;
use crate::route::{RecordValue, Rule, TopicTemplate, is_legal_topic};

pub const DEFAULT_NAME: &str = "optail";

/// Secrets are plain strings here and checked later, because clap repeats a value that it rejects.
#[derive(Clone, Args)]
pub struct Flags {
    /// TOML file with any of these settings
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// Names the stream: its topics and its checkpoint
    #[arg(long, default_value = DEFAULT_NAME, value_parser = stream_name)]
    pub name: String,

    /// Where the checkpoint is kept
    #[arg(long, value_name = "DIR", default_value = "./optail-state")]
    pub state_dir: PathBuf,

    /// How much to log on stderr
    #[arg(long, help_heading = "Logs and monitoring", value_name = "LEVEL", value_enum, ignore_case = true, default_value_t = LogLevel::Info)]
    pub log_level: LogLevel,

    /// The form of all that goes to stderr
    #[arg(long, help_heading = "Logs and monitoring", value_name = "FORMAT", value_enum, ignore_case = true, default_value_t = LogFormat::Text)]
    pub log_format: LogFormat,

    /// Serve /metrics, /healthz, /readyz and /status at this HOST:PORT, such as 127.0.0.1:9464
    #[arg(long, help_heading = "Logs and monitoring", value_name = "ADDR", value_parser = listen_address)]
    pub http: Option<String>,

    /// A replica set, any one of its members, or the mongos of a sharded cluster
    #[arg(long, help_heading = "MongoDB", default_value = "mongodb://localhost:27017")]
    pub uri: String,

    /// User name, if the URI has none
    #[arg(long, help_heading = "MongoDB", value_name = "USER")]
    pub username: Option<String>,

    /// Password, with no escaping. Others can read a command line: prefer OPTAIL_PASSWORD
    #[arg(long, help_heading = "MongoDB")]
    pub password: Option<String>,

    /// File that holds the password
    #[arg(long, help_heading = "MongoDB", value_name = "FILE")]
    pub password_file: Option<PathBuf>,

    /// File that holds a token for MONGODB-OIDC. It is read again whenever a new token is needed
    #[arg(long, help_heading = "MongoDB", value_name = "FILE")]
    pub oidc_token_file: Option<PathBuf>,

    /// A user that exists on each shard, in its admin database [default: the same as for --uri]
    #[arg(long, help_heading = "MongoDB", value_name = "USER")]
    pub shard_username: Option<String>,

    /// That user's password. Others can read a command line: prefer OPTAIL_SHARD_PASSWORD
    #[arg(long, help_heading = "MongoDB", value_name = "PASSWORD")]
    pub shard_password: Option<String>,

    /// File that holds that user's password
    #[arg(long, help_heading = "MongoDB", value_name = "FILE")]
    pub shard_password_file: Option<PathBuf>,

    /// Where changes are read from
    #[arg(long, help_heading = "MongoDB", value_enum, ignore_case = true, default_value_t = SourceChoice::Auto)]
    pub source: SourceChoice,

    /// Which members to read
    #[arg(long, help_heading = "MongoDB", value_name = "MEMBERS", value_enum, ignore_case = true)]
    #[arg(default_value_t = Follow::All)]
    pub follow: Follow,

    /// Where to start if there is no checkpoint: now, snapshot (existing documents too), earliest, an RFC 3339
    /// time, SECONDS:INCREMENT, a resume token or offset, or after an event's _id [default: now]
    #[arg(long, help_heading = "Start and end", value_name = "POSITION")]
    pub from: Option<Start>,

    /// Deliver up to and including this, then exit: now, an RFC 3339 time or SECONDS:INCREMENT
    #[arg(long, help_heading = "Start and end", value_name = "TIME")]
    pub until: Option<Until>,

    /// What to do when the checkpoint has expired from the oplog
    #[arg(long, help_heading = "Start and end", value_name = "POLICY", value_enum, ignore_case = true)]
    #[arg(default_value_t = OnHistoryLost::Stop)]
    pub on_history_lost: OnHistoryLost,

    /// What becomes of a dropped or renamed collection's documents, where consumers get no record of that
    #[arg(long, help_heading = "Collections", value_name = "POLICY", value_enum, ignore_case = true)]
    #[arg(default_value_t = OnDrop::Mirror)]
    pub on_drop: OnDrop,

    /// Watch only this db or db.coll; * is a wildcard. Repeatable, or separated by commas
    #[arg(long, help_heading = "Collections", value_name = "NS")]
    pub include: Vec<PatternList>,

    /// Leave out this db or db.coll; * is a wildcard. Repeatable, or separated by commas
    #[arg(long, help_heading = "Collections", value_name = "NS")]
    pub exclude: Vec<PatternList>,

    /// Also publish create, index, collMod and sharding events
    #[arg(long, help_heading = "Events", value_name = "BOOL", action = ArgAction::Set, default_value_t = false)]
    #[arg(num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    #[arg(hide_possible_values = true, hide_default_value = true)]
    pub ddl: bool,

    /// Mark where each MongoDB transaction begins and ends, and number its events
    #[arg(long, help_heading = "Events", value_name = "BOOL", action = ArgAction::Set, default_value_t = false)]
    #[arg(num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    #[arg(hide_possible_values = true, hide_default_value = true)]
    pub transactions: bool,

    /// This often, publish the time up to which all is delivered [default: 0, which is off]
    #[arg(long, help_heading = "Events", value_name = "SECONDS", value_parser = value_parser!(u32).range(..=86_400))]
    pub heartbeat: Option<u32>,

    /// The shape of an event
    #[arg(long, help_heading = "Events", value_enum, ignore_case = true, default_value_t = Format::ChangeEvent)]
    pub format: Format,

    /// The kind of Extended JSON
    #[arg(long, help_heading = "Events", value_name = "MODE", value_enum, ignore_case = true)]
    #[arg(default_value_t = JsonMode::Relaxed)]
    pub json: JsonMode,

    /// How the row and debezium formats are written to Kafka
    #[arg(long, help_heading = "Events", value_enum, ignore_case = true, default_value_t = Encoding::Json)]
    pub encoding: Encoding,

    /// Which parts of a record in JSON are wrapped with Kafka Connect's schema [default: both for the debezium
    /// format; none for row]
    #[arg(long, help_heading = "Events", value_name = "PARTS", value_enum, ignore_case = true)]
    pub schemas: Option<Schemas>,

    /// Add the whole document to updates [default: off; lookup for the debezium and row formats]
    #[arg(long, help_heading = "Documents", value_name = "MODE", value_enum, ignore_case = true)]
    pub full_document: Option<FullDocument>,

    /// Add the document as it was before each change; needs pre-images
    #[arg(long, help_heading = "Documents", value_name = "BOOL", action = ArgAction::Set, default_value_t = false)]
    #[arg(num_args = 0..=1, default_missing_value = "true", value_parser = BoolishValueParser::new())]
    #[arg(hide_possible_values = true, hide_default_value = true)]
    pub before: bool,

    /// What to do when a pre-image is missing
    #[arg(long, help_heading = "Documents", value_name = "POLICY", value_enum, ignore_case = true)]
    #[arg(default_value_t = OnMissingImage::Stop)]
    pub on_missing_image: OnMissingImage,

    /// Secret for the fields that rules hash. Others can read a command line: prefer OPTAIL_HASH_KEY
    #[arg(long, help_heading = "Documents", value_name = "SECRET")]
    pub hash_key: Option<String>,

    /// File that holds that secret
    #[arg(long, help_heading = "Documents", value_name = "FILE")]
    pub hash_key_file: Option<PathBuf>,

    /// Only the settings file has these.
    #[arg(skip)]
    pub rules: Vec<Rule>,

    #[arg(skip)]
    pub given: GivenSettings,

    #[command(flatten)]
    pub snapshot: SnapshotSettings,

    #[command(flatten)]
    pub kafka: KafkaFlags,

    #[command(flatten)]
    pub registry: RegistryFlags,
}

#[derive(Clone, Args, Default, PartialEq)]
#[command(next_help_heading = "Schema registry")]
pub struct RegistryFlags {
    /// For --encoding avro: a registry with Confluent's API, or several of its servers separated by commas
    #[arg(long, value_name = "URL")]
    pub schema_registry: Option<String>,

    /// User name or API key, for basic authentication
    #[arg(long, value_name = "USER")]
    pub schema_registry_username: Option<String>,

    /// Its password. Others can read a command line: prefer OPTAIL_SCHEMA_REGISTRY_PASSWORD
    #[arg(long, value_name = "PASSWORD")]
    pub schema_registry_password: Option<String>,

    /// File that holds that password
    #[arg(long, value_name = "FILE")]
    pub schema_registry_password_file: Option<PathBuf>,

    /// PEM file with the authorities to trust [default: the system's]
    #[arg(long, value_name = "FILE")]
    pub schema_registry_ca_file: Option<PathBuf>,
}

/// None of these has a default here, so that one given without `--kafka` can be noticed.
#[derive(Clone, Args, Default, PartialEq)]
#[command(next_help_heading = "Kafka connection")]
pub struct KafkaFlags {
    /// Publish to these brokers (HOST:PORT, separated by commas) instead of stdout
    #[arg(long, value_name = "BROKERS")]
    pub kafka: Option<String>,

    /// A librdkafka setting. Repeatable
    #[arg(long, value_name = "K=V")]
    pub kafka_option: Vec<String>,

    /// SASL password. Others can read a command line: prefer OPTAIL_KAFKA_PASSWORD
    #[arg(long, value_name = "PASSWORD")]
    pub kafka_password: Option<String>,

    /// File that holds the SASL password
    #[arg(long, value_name = "FILE")]
    pub kafka_password_file: Option<PathBuf>,

    /// OAuth client secret. Others can read a command line: prefer OPTAIL_KAFKA_CLIENT_SECRET
    #[arg(long, value_name = "SECRET")]
    pub kafka_client_secret: Option<String>,

    /// File that holds the OAuth client secret
    #[arg(long, value_name = "FILE")]
    pub kafka_client_secret_file: Option<PathBuf>,

    /// Sign in to Amazon MSK with IAM, using this process's AWS credentials [default: false]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub kafka_msk_iam: Option<bool>,

    /// What consumers may see after a crash [default: at-least-once]
    #[arg(long, help_heading = "Delivery and failover", value_name = "MODE", value_enum, ignore_case = true)]
    pub delivery: Option<Delivery>,

    /// Share the stream with the other daemons of this --name; delivery is then exactly-once [default: off]
    #[arg(long, help_heading = "Delivery and failover", value_name = "MODE", value_enum, ignore_case = true)]
    pub pool: Option<PoolMode>,

    /// With --pool shards, this daemon's share of the shards beside the others' [default: 1]
    #[arg(long, help_heading = "Delivery and failover", value_name = "N", value_parser = value_parser!(u8).range(1..=32))]
    pub pool_weight: Option<u8>,

    /// Topic of a collection's events [default: {name}.{db}.{coll}]
    #[arg(long, help_heading = "Kafka topics", value_name = "TEMPLATE")]
    pub topic: Option<TopicTemplate>,

    /// What a record's key holds [default: id]
    #[arg(long, help_heading = "Kafka records", value_name = "KIND", value_enum, ignore_case = true)]
    pub key: Option<RecordKey>,

    /// Follow each delete with a record that has no value [default: false; true for the debezium format]
    #[arg(long, help_heading = "Kafka records", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub tombstones: Option<bool>,

    /// What a record's value holds [default: event]
    #[arg(long, help_heading = "Kafka records", value_name = "KIND", value_enum, ignore_case = true)]
    pub value: Option<RecordValue>,

    /// Note an event that Kafka rejects in this topic and go on, instead of stopping
    #[arg(long, help_heading = "Kafka topics", value_name = "TOPIC", value_parser = topic_name)]
    pub dead_letter_topic: Option<String>,

    /// Whether to create missing topics [default: true]
    #[arg(long, help_heading = "Kafka topics", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    pub create_topics: Option<bool>,

    /// Partitions of the topics that optail creates [default: the broker's]
    #[arg(long, help_heading = "Kafka topics", value_name = "N", value_parser = value_parser!(i32).range(1..=100_000))]
    pub partitions: Option<i32>,

    /// Replicas of the topics that optail creates [default: the broker's]
    #[arg(long, help_heading = "Kafka topics", value_name = "N", value_parser = value_parser!(i16).range(1..))]
    pub replication_factor: Option<i16>,

    /// A setting of the event topics that optail creates, such as retention.ms=86400000. Repeatable
    #[arg(long, help_heading = "Kafka topics", value_name = "K=V")]
    pub topic_option: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum SourceChoice {
    /// The oplog where the account may read it and optail understands it, and otherwise the change stream
    Auto,
    /// The oplog of each member, which is the fastest
    Oplog,
    /// The server's change stream, which needs only `read` on the watched databases
    ChangeStream,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// MongoDB's change event
    ChangeEvent,
    /// The records of Debezium's MongoDB connector
    Debezium,
    /// One flat, typed record for each document
    Row,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Encoding {
    Json,
    /// In Confluent's wire format; needs --schema-registry
    Avro,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Delivery {
    /// The last moments before a crash may come again
    AtLeastOnce,
    /// A read_committed consumer sees each change once
    ExactlyOnce,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum PoolMode {
    /// This daemon runs the stream alone
    Off,
    /// One daemon runs the whole stream, and the others wait to take over
    Standby,
    /// Each shard has one owner; order holds for each document, but not across shards
    Shards,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum OnHistoryLost {
    /// Exit with code 3
    Stop,
    /// Log the gap, go on from now, and snapshot every watched collection again
    Snapshot,
    /// Log the gap, and go on from the oldest entry left
    Skip,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum OnDrop {
    /// Delete them downstream too
    Mirror,
    /// Leave them in place
    Keep,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

impl From<LogLevel> for tracing::Level {
    fn from(level: LogLevel) -> Self {
        match level {
            LogLevel::Error => Self::ERROR,
            LogLevel::Warn => Self::WARN,
            LogLevel::Info => Self::INFO,
            LogLevel::Debug => Self::DEBUG,
            LogLevel::Trace => Self::TRACE,
        }
    }
}

fn stream_name(name: &str) -> Result<String, &'static str> {
    if name.len() <= 100
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && is_legal_topic(name)
    {
        Ok(name.to_owned())
    } else {
        Err("use up to 100 ASCII letters, digits, `.`, `_` and `-`, starting with a letter or digit")
    }
}

fn listen_address(address: &str) -> Result<String, &'static str> {
    let is_whole =
        |(host, port): (&str, &str)| !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok();
    address
        .rsplit_once(':')
        .is_some_and(is_whole)
        .then(|| address.to_owned())
        .ok_or("give HOST:PORT: 127.0.0.1:9464 for this host alone, or 0.0.0.0:9464 for every network")
}

fn topic_name(name: &str) -> Result<String, &'static str> {
    is_legal_topic(name)
        .then(|| name.to_owned())
        .ok_or("use up to 249 ASCII letters, digits, `.`, `_` and `-`")
}
