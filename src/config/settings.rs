//! The checked settings of one stream.

use std::path::PathBuf;
use std::time::Duration;

use super::flags::{Delivery, Encoding, Flags, Format, OnDrop, OnHistoryLost, PoolMode, SourceChoice};
use super::images::{FullDocument, ImageSettings};
use super::kafka::KafkaSettings;
use super::registry::RegistrySettings;
use super::secret;
use super::selection::{Exists, Selection, check_is_no_regex};
use super::snapshot::SnapshotSettings;
use super::start::{Start, Until};
use super::unmatched::Unmatched;
use super::uri::ConnectionSettings;
use crate::code::Code;
use crate::event::{Filter, Namespace, Pattern};
use crate::failure::{Failure, Result};
use crate::format::JsonMode;
use crate::format::connect::Schemas;
use crate::format::key::RecordKey;
use crate::format::metadata::MetadataKind;
use crate::oplog::Decoder;
use crate::order::Follow;
use crate::route::{HashKey, Purpose, RecordValue, Rule, Rules, TopicTemplate, Topics, UnconfirmedPattern};
use crate::state::{OutputName, Scope};

const DEFAULT_TOPIC: &str = "{name}.{db}.{coll}";

/// The settings hold secrets, so they have no `Debug`.
pub struct Settings {
    pub name: String,
    pub state_dir: PathBuf,
    pub http: Option<String>,
    pub connection: ConnectionSettings,
    pub source: SourceChoice,
    pub follow: Follow,
    pub from: Option<Start>,
    pub until: Option<Until>,
    pub on_history_lost: OnHistoryLost,
    pub on_drop: OnDrop,
    pub marks_transactions: bool,
    pub heartbeat: Option<Duration>,
    pub selection: Selection,
    /// The decoder's filter is made from `selection`, and is final only after [`resolve_names`](Self::resolve_names).
    pub decoder: Decoder,
    pub images: ImageSettings,
    pub snapshot: SnapshotSettings,
    pub rules: Rules,
    pub unmatched: Unmatched,
    pub format: Format,
    pub encoding: Encoding,
    /// Set exactly if the encoding is Avro.
    pub registry: Option<RegistrySettings>,
    pub json: JsonMode,
    pub schemas: Schemas,
    pub key: RecordKey,
    pub key_is_chosen: bool,
    /// Topic names are needed without Kafka too, as schemas are named after them.
    pub topics: Topics,
    /// `None` for stdout.
    pub kafka: Option<KafkaSettings>,
}

/// The form in which the output takes events.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Framing {
    /// One line for each event, end to end in a buffer.
    Lines,
    /// Records with a key, a topic and a partition.
    Keyed,
}

impl Settings {
    pub fn new(flags: Flags) -> Result<Self> {
        let connection = ConnectionSettings::new(&flags)?;
        let hash_key = secret::read("hash-key", flags.hash_key.as_deref(), flags.hash_key_file.as_deref())?;
        let (debezium, rows) = (flags.format == Format::Debezium, flags.format == Format::Row);
        let is_wrapped = !rows && flags.encoding == Encoding::Json;
        let (tombstones, value, template) =
            (flags.kafka.tombstones, flags.kafka.value, flags.kafka.topic.clone());
        let key = flags.kafka.key;
        let kafka = KafkaSettings::new(&flags.name, flags.kafka)?;
        let selection = Selection { include: flags.include, exclude: flags.exclude };
        let mut settings = Self {
            connection,
            key: key.unwrap_or(RecordKey::Id),
            key_is_chosen: key.is_some(),
            decoder: Decoder { filter: checked(selection.filter(&|_| None))?, ddl: flags.ddl },
            selection,
            images: ImageSettings {
                full_document: match flags.full_document {
                    None | Some(FullDocument::Off) if rows => FullDocument::Lookup,
                    None if debezium => FullDocument::Lookup,
                    chosen => chosen.unwrap_or(FullDocument::Off),
                },
                before: flags.before,
                on_missing: flags.on_missing_image,
            },
            unmatched: Unmatched::default(),
            rules: Rules {
                list: flags.rules,
                included: Vec::new(),
                hash_key: hash_key.as_deref().filter(|key| !key.is_empty()).map(HashKey::new),
                tombstones: tombstones.unwrap_or(debezium || rows),
                value: value.unwrap_or(if rows { RecordValue::Document } else { RecordValue::Event }),
            },
            topics: Topics {
                stream_name: flags.name.clone(),
                template: template
                    .unwrap_or_else(|| DEFAULT_TOPIC.parse().expect("the default template is valid")),
                reserved: kafka.iter().flat_map(KafkaSettings::reserved_topics).collect(),
                like_debezium: debezium,
            },
            kafka,
            name: flags.name,
            state_dir: flags.state_dir,
            http: flags.http,
            source: flags.source,
            follow: flags.follow,
            from: flags.from,
            until: flags.until,
            on_history_lost: flags.on_history_lost,
            on_drop: flags.on_drop,
            marks_transactions: flags.transactions,
            heartbeat: flags.heartbeat.filter(|&it| it > 0).map(|it| Duration::from_secs(it.into())),
            snapshot: flags.snapshot,
            format: flags.format,
            json: flags.json,
            schemas: flags.schemas.unwrap_or(if is_wrapped { Schemas::Both } else { Schemas::None }),
            encoding: flags.encoding,
            registry: RegistrySettings::new(flags.registry)?,
        };
        settings
            .topics
            .reserved
            .extend(MetadataKind::ALL.map(|kind| settings.metadata_topic(kind)).into_iter().flatten());
        settings.check_format().and_then(|()| settings.check()).map(|()| settings)
    }

    /// The names that the topics of watched collections can have, with `*` for any run of characters.
    pub fn topic_patterns(&self) -> Vec<String> {
        let include = &self.decoder.filter.include;
        let everything = "*".parse::<Pattern>().ok().filter(|_| include.is_empty());
        let by_flag = include.iter().chain(&everything).map(|it| self.topics.topic_pattern(it, None));
        let rules = self.rules.list.iter().filter(|rule| rule.topic.is_some());
        by_flag.chain(rules.map(|it| self.topics.topic_pattern(&it.collections, it.topic.as_ref()))).collect()
    }

    /// `None` if the stream has no such records.
    pub fn metadata_topic(&self, kind: MetadataKind) -> Option<String> {
        let name = &self.name;
        match kind {
            MetadataKind::Transaction => self.marks_transactions.then(|| format!("{name}.transaction")),
            MetadataKind::Heartbeat => self.heartbeat.map(|_| match self.format {
                Format::Debezium => format!("__debezium-heartbeat.{name}"),
                Format::ChangeEvent | Format::Row => format!("{name}.heartbeat"),
            }),
        }
    }

    /// Whether an update may be published with its document as that is when optail gets to it.
    pub fn looks_up_updates(&self) -> bool {
        self.images.full_document == FullDocument::Lookup
            || (!self.images.are_exact() && self.rules.list.iter().any(Rule::looks_up_for_filter))
    }

    pub fn is_exactly_once(&self) -> bool {
        self.kafka.as_ref().is_some_and(|kafka| kafka.delivery == Delivery::ExactlyOnce)
    }

    pub fn pool_mode(&self) -> PoolMode {
        self.kafka.as_ref().and_then(|kafka| kafka.pool).map_or(PoolMode::Off, |pool| pool.mode)
    }

    pub fn framing(&self) -> Framing {
        if self.kafka.is_some() { Framing::Keyed } else { Framing::Lines }
    }

    /// Whether each row says which collection it is of. A line on stdout has no topic or header to say that.
    pub fn rows_name_their_collection(&self) -> bool {
        let is_one_collection =
            matches!(&self.decoder.filter.include[..], [only] if !only.as_str().contains('*'));
        self.framing() == Framing::Lines && !is_one_collection
    }

    /// A collection whose inserts are not published gets no snapshot, and the account need not be able to read it.
    pub fn publishes_inserts(&self, namespace: Namespace<'_>) -> bool {
        self.decoder.filter.watches(namespace) && self.rules.plan(namespace).keeps("insert")
    }

    pub fn needs_pre_images(&self) -> bool {
        self.images.before || self.needs_exact_documents()
    }

    /// Whether the document as an update left it is needed, to publish it, to filter it or to choose its partition.
    pub fn needs_exact_documents(&self) -> bool {
        let needs_them =
            |rule: &Rule| rule.needs_pre_images() || (self.images.before && rule.filter.is_some());
        self.images.full_document == FullDocument::Exact || self.rules.list.iter().any(needs_them)
    }

    /// Whether every topic gets a record of its collection's drop, whatever the collection.
    pub fn tells_of_every_drop(&self) -> bool {
        let has_record = |rule: &Rule| {
            rule.value != Some(RecordValue::Document)
                && rule.operations.as_ref().is_none_or(|it| it.contains(&"drop"))
        };
        self.format == Format::ChangeEvent
            && self.rules.value == RecordValue::Event
            && self.rules.list.iter().all(has_record)
    }

    /// Those of the rules, and the usual one.
    pub fn topic_templates(&self) -> impl Iterator<Item = &TopicTemplate> {
        self.rules.list.iter().filter_map(|rule| rule.topic.as_ref()).chain([&self.topics.template])
    }

    /// Whether several collections can go to one topic.
    pub fn may_share_topics(&self) -> bool {
        !self.topic_templates().all(TopicTemplate::has_db_and_coll)
    }

    /// Whether two collections go to one topic, by their full names.
    pub fn share_topic(&self, one: &str, other: &str) -> bool {
        let topic = |name: &str| {
            let namespace = Namespace::parse(name.as_bytes());
            self.topics.topic(namespace, self.rules.plan(namespace).topic.as_ref())
        };
        one == other || (self.may_share_topics() && topic(one) == topic(other))
    }

    /// What is watched and where it goes. `cluster` identifies the Kafka cluster, if that is the output. The order of
    /// the patterns makes no difference.
    pub fn scope(&self, cluster: Option<&str>) -> Scope {
        let spelt = |template: &TopicTemplate| template.to_string().replace("{name}", &self.name);
        let routed = |rule: &Rule| Some((rule.collections.clone(), spelt(rule.topic.as_ref()?)));
        let output = cluster.map_or(OutputName::Stdout, |cluster| OutputName::Kafka {
            cluster: cluster.to_owned(),
            topic: spelt(&self.topics.template),
            rules: self.rules.list.iter().filter_map(routed).collect(),
        });
        let mut filter = self.decoder.filter.clone();
        for patterns in [&mut filter.include, &mut filter.exclude] {
            patterns.sort_by(|one, another| one.as_str().cmp(another.as_str()));
            patterns.dedup();
        }
        Scope { output, filter }
    }

    /// A replay has no server, so no format looks documents up by default.
    pub fn for_replay(mut flags: Flags) -> Result<Self> {
        flags.full_document.get_or_insert(FullDocument::Off);
        let mut settings = Self::new(flags)?;
        settings.check_for_replay()?;
        settings.resolve_names(&|_| None).map(|()| settings)
    }

    /// The patterns whose collections must be listed for [`resolve_names`](Self::resolve_names). Often there are none.
    pub fn patterns_in_question(&self) -> Vec<Pattern> {
        self.selection.in_question().chain(self.redacted_patterns().cloned()).collect()
    }

    /// Settles what depends on the collections that exist: which commas make lists, and which patterns match nothing.
    pub fn resolve_names(&mut self, exists: Exists<'_>) -> Result<()> {
        self.decoder.filter = self.selection.filter(exists);
        let Filter { include, exclude, .. } = &self.decoder.filter;
        include.iter().try_for_each(|pattern| check_is_no_regex("--include", pattern, exists))?;
        exclude.iter().try_for_each(|pattern| check_is_no_regex("--exclude", pattern, exists))?;
        self.redacted_patterns()
            .try_for_each(|pattern| check_is_no_regex("the rule for", pattern, exists))?;

        let redactions = self.rules.list.iter().filter(|rule| rule.must_match());
        let redactions =
            redactions.map(|rule| (Purpose::Redaction, (&rule.collections, rule.other_readings())));
        let exclusions =
            self.selection.exclude_readings().filter(|(it, _)| exclude.contains(it) && !it.is_internal());
        let patterns = redactions.chain(exclusions.map(|readings| (Purpose::Exclusion, readings))).map(
            |(purpose, (pattern, other_readings))| UnconfirmedPattern {
                purpose,
                pattern: pattern.clone(),
                other_readings,
            },
        );
        self.unmatched =
            Unmatched::new(patterns.filter(|unconfirmed| exists(&unconfirmed.pattern) != Some(true)));
        self.rules.included.clone_from(include);
        Ok(())
    }

    fn redacted_patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.rules.list.iter().filter(|rule| rule.must_match()).map(|rule| &rule.collections)
    }
}

fn checked(filter: Filter) -> Result<Filter> {
    if let Some(pattern) = filter.include.iter().find(|pattern| pattern.is_internal()) {
        return Err(Failure::usage(
            Code::PatternUnpublishable,
            format!("--include {:?} can match nothing that is published", pattern.as_str()),
            "name user data: optail leaves out admin, config, local, system.* and the server's temporary collections",
        ));
    }
    Ok(filter)
}
