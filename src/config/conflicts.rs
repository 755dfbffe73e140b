//! Settings that make sense alone, but not together.

use super::{Encoding, Format, FullDocument, OnHistoryLost, PoolMode, Settings, SourceChoice, Start, Until};
use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::format::connect::Schemas;
use crate::format::key::RecordKey;
use crate::outbox::Outbox;
use crate::route::{RecordValue, Rule};

const ADD_DOCUMENTS: &str = "add --full-document lookup, or --full-document exact without --on-missing-image omit. \
     A replay has neither: there, publish whole events to a topic that is not compacted";

/// Fails with the first conflict that applies. Each tuple holds whether the conflict applies, its cause and its fix.
fn first_of<const N: usize>(code: Code, conflicts: [(bool, &str, &str); N]) -> Result<()> {
    conflicts
        .into_iter()
        .find(|&(applies, ..)| applies)
        .map_or(Ok(()), |(_, cause, fix)| Err(Failure::usage(code, cause, fix)))
}

impl Settings {
    /// The conflicts of rows and of Avro.
    pub(super) fn check_format(&self) -> Result<()> {
        let (rows, avro, rules) = (self.format == Format::Row, self.encoding == Encoding::Avro, &self.rules);
        let wants_events = rules.value == RecordValue::Event
            || rules.list.iter().any(|it| it.value == Some(RecordValue::Event));
        let refuses_tombstones =
            !rules.tombstones || rules.list.iter().any(|rule| rule.tombstones == Some(false));
        let leaves_encoding_open = |it: &Outbox| it.key_converter.is_none() || it.value_converter.is_none();
        first_of(
            Code::SettingsConflict,
            [
                (
                    !rows && rules.list.iter().any(Rule::shapes_rows),
                    "a rule has columns or flatten, which only rows have",
                    "add --format row, or remove those keys",
                ),
                (rows && self.decoder.ddl, "--format row has no form for the events of --ddl", "remove one"),
                (
                    rows && self.images.before,
                    "--format row has no place for the document of --before",
                    "remove one",
                ),
                (rows && wants_events, "--format row has the row as the value, not the event", "remove one"),
                (
                    rows && refuses_tombstones,
                    "--format row deletes by a tombstone, and so cannot do without them",
                    "remove the setting of tombstones; a rule's operations can leave deletes out",
                ),
                (
                    rows && self.key == RecordKey::DocumentKey,
                    "--format row has a key of its own, which holds _id alone",
                    "remove it, or --key document-key",
                ),
                (
                    rows && self.images.leaves_partial_updates(),
                    "--format row needs the whole document, which --on-missing-image omit may leave an update without",
                    "remove --on-missing-image, or give --full-document lookup",
                ),
                (
                    rows && self.kafka.is_none() && (self.marks_transactions || self.heartbeat.is_some()),
                    "--transactions and --heartbeat have records that are no rows, and stdout has no other place for them",
                    "remove them, or add --kafka, where they have topics of their own",
                ),
                (
                    avro && rules.list.iter().filter_map(Rule::outbox).any(leaves_encoding_open),
                    "--encoding avro needs a schema, and the payloads of an outbox have none",
                    "give the outbox a key.converter and a value.converter, which then apply in place of Avro",
                ),
                (
                    avro && self.format == Format::ChangeEvent,
                    "--encoding avro needs a schema, and a change event has none",
                    "add --format row or --format debezium",
                ),
                (
                    avro && self.kafka.is_none(),
                    "--encoding avro is for Kafka, and there is no --kafka",
                    "add it, or remove --encoding",
                ),
                (
                    avro && self.registry.is_none(),
                    "--encoding avro needs a schema registry",
                    "add --schema-registry URL",
                ),
                (
                    !avro && self.registry.is_some(),
                    "--schema-registry is for Avro, and the encoding is JSON",
                    "add --encoding avro, or remove --schema-registry",
                ),
                (
                    avro && self.schemas != Schemas::None,
                    "--schemas wraps JSON, and Avro's schemas are in the registry",
                    "remove --schemas",
                ),
            ],
        )
    }

    pub(super) fn check(&self) -> Result<()> {
        let rules = &self.rules.list;
        let debezium = self.format == Format::Debezium;
        let partial_updates = self.images.leaves_partial_updates();
        let documents_alone = self.rules.value == RecordValue::Document
            || rules.iter().any(|rule| rule.value == Some(RecordValue::Document));
        let policy = self.kafka.as_ref().and_then(|kafka| kafka.topic_options.get("cleanup.policy"));
        // Where rules may keep updates out, the topic itself is checked at its first record.
        let compacts_updates = policy.is_some_and(|policy| policy.contains("compact"))
            && rules.iter().all(|rule| rule.operations.is_none() && rule.outbox().is_none());
        let needs_kafka = rules.iter().any(|rule| {
            rule.topic.is_some()
                || rule.partitioning.is_some()
                || rule.tombstones.is_some()
                || rule.value.is_some()
                || rule.outbox().is_some()
        });
        first_of(
            Code::SettingsConflict,
            [
                (
                    self.kafka.is_none() && needs_kafka,
                    "a rule has a Kafka setting, such as topic, partition-by or outbox, but there is no --kafka",
                    "add --kafka HOST:PORT, or remove those keys to print to stdout",
                ),
                (
                    rules.iter().filter_map(Rule::outbox).any(|it| it.topics.prefix().is_empty())
                        && self.topic_patterns().iter().any(|it| it.starts_with('*')),
                    "an outbox's topics and those of collections can both begin with anything, so a message could overwrite a document",
                    "give route.topic.replacement or --topic a fixed start, or name what is watched in --include",
                ),
                (
                    self.rules.hash_key.is_none() && rules.iter().any(|rule| !rule.hash.is_empty()),
                    "a rule hashes fields, but there is no key",
                    "give a long random secret in --hash-key-file or OPTAIL_HASH_KEY",
                ),
                (
                    debezium && self.decoder.ddl,
                    "--format debezium has no form for the events of --ddl",
                    "remove one",
                ),
                (
                    debezium && self.key == RecordKey::DocumentKey,
                    "--format debezium has a key of its own, which holds _id alone",
                    "remove it, or --key document-key",
                ),
                (
                    debezium && documents_alone,
                    "--format debezium has its envelope as the value, not the document",
                    "remove one",
                ),
                (
                    self.snapshot.markers && self.kafka.is_some() && (debezium || documents_alone),
                    "--snapshot-markers has no form in a topic in Debezium's format, or where the value is the document or a row",
                    "remove it: a sweep deletes what the snapshot has not found",
                ),
                (
                    self.snapshot.markers && self.pool_mode() == PoolMode::Shards,
                    "--snapshot-markers enclose a collection's whole snapshot, and with --pool shards each shard takes its own",
                    "remove it, or use --pool standby",
                ),
                (
                    self.source == SourceChoice::ChangeStream && self.pool_mode() == PoolMode::Shards,
                    "--pool shards gives each shard's oplog to one daemon, and a change stream cannot be divided by shard",
                    "use --pool standby, or --source oplog",
                ),
                (
                    self.until.is_some() && self.pool_mode() != PoolMode::Off,
                    "--until ends one daemon, and its pool would go on",
                    "drain the pool, and run one daemon with --pool off",
                ),
                (
                    partial_updates && documents_alone,
                    "the value is to be the document, but an update would have none",
                    ADD_DOCUMENTS,
                ),
                (
                    partial_updates && compacts_updates,
                    "topics are to be compacted, which would discard the document that a partial update applies to",
                    ADD_DOCUMENTS,
                ),
            ],
        )
    }

    pub(super) fn check_for_replay(&self) -> Result<()> {
        first_of(
            Code::ReplayUnsupported,
            [
                (
                    self.format == Format::Row,
                    "--format row needs a server for the document of each update, and a replay has none",
                    "choose another --format",
                ),
                (
                    self.images.before || self.images.full_document != FullDocument::Off,
                    "--full-document and --before need a server, and a replay has none",
                    "remove them, or give --full-document off and --before false",
                ),
                (
                    self.rules.list.iter().any(Rule::needs_pre_images),
                    "partition-by a field outside _id needs pre-images, and a replay has none",
                    "remove it from the rule",
                ),
                (
                    self.looks_up_updates(),
                    "a rule's where needs a server for the document of each update, and a replay has none",
                    "filter by _id alone, or leave updates out with the rule's operations",
                ),
                (
                    self.heartbeat.is_some(),
                    "a replay keeps no checkpoint for a heartbeat to tell of",
                    "give --heartbeat 0",
                ),
                (self.pool_mode() != PoolMode::Off, "a replay cannot be shared by a pool", "give --pool off"),
                (
                    self.is_exactly_once(),
                    "exactly-once delivery needs a checkpoint, and a replay keeps none",
                    "give --delivery at-least-once",
                ),
                (
                    self.from == Some(Start::Snapshot) || self.on_history_lost == OnHistoryLost::Snapshot,
                    "a snapshot needs a server, and a replay has none",
                    "give --from earliest, and --on-history-lost stop or skip",
                ),
                (
                    self.from == Some(Start::Now) || self.until == Some(Until::Now),
                    "`now` has no meaning in a replay",
                    "give --from and --until a time, or leave them out to replay the whole file",
                ),
            ],
        )
    }
}
