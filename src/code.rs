//! The stable name of each condition that optail reports. docs/codes.md gives their meanings.
//!
//! Alerts depend on these names. A message may be reworded, but a released code is never renamed, nor used for another
//! condition. Two places share a code if they have the same cause and the same fix.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! codes {
    ($($variant:ident = $name:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(into = "&str", from = "String")]
        pub enum Code {
            $($variant,)*
        }

        impl Code {
            const ALL: &[Self] = &[$(Self::$variant,)*];

            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)*
                }
            }
        }
    };
}

codes! {
    // Settings.
    ArgumentsInvalid = "arguments-invalid",
    ConfigFileUnreadable = "config-file-unreadable",
    SettingUnknown = "setting-unknown",
    SettingDuplicated = "setting-duplicated",
    SettingInvalid = "setting-invalid",
    SettingsConflict = "settings-conflict",
    RuleInvalid = "rule-invalid",
    SecretFileUnreadable = "secret-file-unreadable",
    CredentialsIncomplete = "credentials-incomplete",
    AuthMechanismUnsupported = "auth-mechanism-unsupported",
    UriInvalid = "uri-invalid",
    UriOptionIgnored = "uri-option-ignored",
    KafkaRequired = "kafka-required",
    KafkaOptionInvalid = "kafka-option-invalid",
    ReplayUnsupported = "replay-unsupported",
    StreamNameMismatch = "stream-name-mismatch",
    StartNotFound = "start-not-found",
    StartInFuture = "start-in-future",
    StartPastUntil = "start-past-until",
    PasswordChanged = "password-changed",
    TokenUnavailable = "token-unavailable",
    SecretUnencrypted = "secret-unencrypted",
    TokenRefused = "token-refused",
    TokenRenewed = "token-renewed",
    AwsCredentialsUnavailable = "aws-credentials-unavailable",

    // Patterns and rules.
    PatternUnmatched = "pattern-unmatched",
    PatternUnpublishable = "pattern-unpublishable",
    PatternIsRegex = "pattern-is-regex",
    PatternMisspelt = "pattern-misspelt",
    PatternUnconfirmed = "pattern-unconfirmed",
    PatternLiteral = "pattern-literal",
    NothingWatched = "nothing-watched",
    TimeSeriesSkipped = "time-series-skipped",
    RuleFieldUnmatched = "rule-field-unmatched",
    RuleChangesKey = "rule-changes-key",
    RenameClash = "rename-clash",
    FilterCollationDiffers = "filter-collation-differs",
    OutboxDocumentInvalid = "outbox-document-invalid",
    OutboxDocumentChanged = "outbox-document-changed",
    OutboxTopicChanged = "outbox-topic-changed",
    OutboxTopicLimit = "outbox-topic-limit",
    RenameEscapesRule = "rename-escapes-rule",
    PreImagesDisabled = "pre-images-disabled",
    PreImageMissing = "pre-image-missing",

    // MongoDB.
    MongodbUnreachable = "mongodb-unreachable",
    MongodbDnsFailed = "mongodb-dns-failed",
    MongodbTlsInvalid = "mongodb-tls-invalid",
    MongodbAuthFailed = "mongodb-auth-failed",
    MongodbUnauthorized = "mongodb-unauthorized",
    MongodbCommandFailed = "mongodb-command-failed",
    MongodbInterrupted = "mongodb-interrupted",
    MongodbReplyInvalid = "mongodb-reply-invalid",
    MongodbUnsupported = "mongodb-unsupported",
    MongodbVersionUntested = "mongodb-version-untested",
    NotAReplicaSet = "not-a-replica-set",
    ReplicaSetMismatch = "replica-set-mismatch",
    ReplicaSetReinitiated = "replica-set-reinitiated",
    MemberNotReady = "member-not-ready",
    MemberBehind = "member-behind",
    MemberDiverged = "member-diverged",
    NoEligibleMember = "no-eligible-member",
    NoMajority = "no-majority",
    PrimaryChanged = "primary-changed",
    CollectionChanged = "collection-changed",
    ShardStalled = "shard-stalled",
    ShardNameCollision = "shard-name-collision",
    ClusterNotReady = "cluster-not-ready",
    MemberFollowed = "member-followed",
    MemberRecovered = "member-recovered",
    MembersChanged = "members-changed",
    MajorityRestored = "majority-restored",
    ShardRecovered = "shard-recovered",
    ShardAdded = "shard-added",
    ShardsUnknown = "shards-unknown",
    ShardRemoved = "shard-removed",

    // The oplog and the change stream.
    SourceChosen = "source-chosen",
    SourceChanged = "source-changed",
    HistoryLost = "history-lost",
    HistoryRolledBack = "history-rolled-back",
    DeploymentMismatch = "deployment-mismatch",
    GapSkipped = "gap-skipped",
    OplogUnavailable = "oplog-unavailable",
    OplogWindowShort = "oplog-window-short",
    OplogHeadroomLow = "oplog-headroom-low",
    OplogSearchSlow = "oplog-search-slow",
    OplogCursorLost = "oplog-cursor-lost",
    OplogEntryInvalid = "oplog-entry-invalid",
    ChangeEventInvalid = "change-event-invalid",
    ChangeEventTooLarge = "change-event-too-large",
    DocumentInvalid = "document-invalid",
    InvalidUtf8 = "invalid-utf8",
    EventNotRepresentable = "event-not-representable",
    UpdateSuperseded = "update-superseded",

    // Snapshots.
    SnapshotIndexMissing = "snapshot-index-missing",
    SnapshotReadFailed = "snapshot-read-failed",
    SnapshotStalled = "snapshot-stalled",
    SnapshotWaitsForStream = "snapshot-waits-for-stream",
    SnapshotSlowsStream = "snapshot-slows-stream",
    SnapshotRestarted = "snapshot-restarted",
    SnapshotSkipped = "snapshot-skipped",
    SnapshotAbandoned = "snapshot-abandoned",
    SnapshotCapped = "snapshot-capped",
    SnapshotRequested = "snapshot-requested",
    SnapshotScheduled = "snapshot-scheduled",
    SnapshotWaitsForMember = "snapshot-waits-for-member",
    SnapshotCollectionStarted = "snapshot-collection-started",
    SnapshotCollectionResumed = "snapshot-collection-resumed",
    SnapshotProgress = "snapshot-progress",
    SnapshotCollectionRead = "snapshot-collection-read",
    SnapshotCollectionEnded = "snapshot-collection-ended",
    SnapshotComplete = "snapshot-complete",
    TooManyCollections = "too-many-collections",

    // Sweeps.
    SweepStalled = "sweep-stalled",
    SweepKeysSkipped = "sweep-keys-skipped",
    SweepStarted = "sweep-started",
    SweepComplete = "sweep-complete",
    TopicPartitionsAdded = "topic-partitions-added",
    TopicRecreated = "topic-recreated",
    RepairRequested = "repair-requested",

    // Kafka.
    KafkaUnreachable = "kafka-unreachable",
    KafkaBrokerUnreachable = "kafka-broker-unreachable",
    KafkaTlsFailed = "kafka-tls-failed",
    KafkaAuthFailed = "kafka-auth-failed",
    KafkaUnauthorized = "kafka-unauthorized",
    KafkaWrongListener = "kafka-wrong-listener",
    KafkaRequestRejected = "kafka-request-rejected",
    KafkaRequestFailed = "kafka-request-failed",
    KafkaConnectionClosed = "kafka-connection-closed",
    KafkaCompressionRefused = "kafka-compression-refused",
    KafkaTransactionsUnavailable = "kafka-transactions-unavailable",
    KafkaTransactionOpen = "kafka-transaction-open",
    TransactionSplit = "transaction-split",
    KafkaStalled = "kafka-stalled",
    ProducerFenced = "producer-fenced",
    StreamTakenOver = "stream-taken-over",
    RecordTooLarge = "record-too-large",
    RecordRejected = "record-rejected",
    RecordTimestampRejected = "record-timestamp-rejected",
    RecordDeadLettered = "record-dead-lettered",
    RecordLimitLow = "record-limit-low",
    TopicMissing = "topic-missing",
    TopicDeleted = "topic-deleted",
    TopicTruncated = "topic-truncated",
    TopicSettingsRejected = "topic-settings-rejected",
    TopicNameCollision = "topic-name-collision",
    TopicNotCompacted = "topic-not-compacted",
    TopicCompacted = "topic-compacted",
    TopicPartitionsDiffer = "topic-partitions-differ",
    TopicCreated = "topic-created",
    KafkaRecovered = "kafka-recovered",

    // Rows and the schema registry.
    ColumnsAdded = "columns-added",
    ColumnConflict = "column-conflict",
    ColumnHidden = "column-hidden",
    TableNameTooLong = "table-name-too-long",
    SchemaCorrupt = "schema-corrupt",
    SchemaForecast = "schema-forecast",
    RegistryUnreachable = "registry-unreachable",
    RegistryAuthFailed = "registry-auth-failed",
    RegistryRequestFailed = "registry-request-failed",
    SchemaRejected = "schema-rejected",
    SchemaNotRegistered = "schema-not-registered",

    // Checkpoints and the state directory.
    StateDirectoryUnusable = "state-directory-unusable",
    StateDirectoryLocked = "state-directory-locked",
    StateDirectoryReplaced = "state-directory-replaced",
    StateDirectoryShared = "state-directory-shared",
    CheckpointCorrupt = "checkpoint-corrupt",
    CheckpointTooNew = "checkpoint-too-new",
    CheckpointRestored = "checkpoint-restored",
    CheckpointNotSaved = "checkpoint-not-saved",
    CheckpointTopicStalled = "checkpoint-topic-stalled",
    CheckpointMoveConflict = "checkpoint-move-conflict",
    CheckpointMissing = "checkpoint-missing",
    CheckpointLost = "checkpoint-lost",
    StreamNameReused = "stream-name-reused",
    CheckpointPrevious = "checkpoint-previous",
    CheckpointSet = "checkpoint-set",
    CheckpointReset = "checkpoint-reset",
    CheckpointNotApplicable = "checkpoint-not-applicable",
    FromIgnored = "from-ignored",
    CollectionCatchingUp = "collection-catching-up",

    // Pools.
    PoolSettingsDiffer = "pool-settings-differ",
    PoolSettingsPending = "pool-settings-pending",
    PoolKeyRequired = "pool-key-required",
    PoolRunning = "pool-running",
    PoolGroupConflict = "pool-group-conflict",
    PoolStandby = "pool-standby",
    TaskUnconfirmed = "task-unconfirmed",
    TaskObsolete = "task-obsolete",
    TaskLost = "task-lost",
    TaskWaitsForKafka = "task-waits-for-kafka",
    TaskWaitsForShard = "task-waits-for-shard",
    PoolJoined = "pool-joined",
    PoolLeft = "pool-left",
    TaskAssigned = "task-assigned",
    TaskReleased = "task-released",
    StreamSplit = "stream-split",

    // The process.
    StartupFailed = "startup-failed",
    StdoutFailed = "stdout-failed",
    TemporaryFileFailed = "temporary-file-failed",
    HttpListenFailed = "http-listen-failed",
    ControlSocketFailed = "control-socket-failed",
    DaemonUnreachable = "daemon-unreachable",
    DaemonBusy = "daemon-busy",
    RequestRejected = "request-rejected",
    Panic = "panic",
    StopUnconfirmed = "stop-unconfirmed",
    StreamStarted = "stream-started",
    StreamProgress = "stream-progress",
    HttpListening = "http-listening",
    SighupIgnored = "sighup-ignored",
    SettingsReloaded = "settings-reloaded",
    RuleRemoved = "rule-removed",
    ReloadFailed = "reload-failed",
    Stopping = "stopping",
    Stopped = "stopped",

    // `check`, `replay` and `verify`.
    CheckFailed = "check-failed",
    CheckTimedOut = "check-timed-out",
    DumpUnreadable = "dump-unreadable",
    DumpInvalid = "dump-invalid",
    DumpStartsLate = "dump-starts-late",
    ReplayComplete = "replay-complete",
    VerifyMismatch = "verify-mismatch",
    VerifyInconclusive = "verify-inconclusive",
    VerifyStreamStalled = "verify-stream-stalled",
    VerifyUnsupported = "verify-unsupported",
    VerifyKeysUnverifiable = "verify-keys-unverifiable",
    VerifySnapshotUnfinished = "verify-snapshot-unfinished",
    VerifyProgress = "verify-progress",
    VerifyCompared = "verify-compared",
    VerifyPassed = "verify-passed",
}

impl Code {
    /// A daemon answers commands with its failures. It may be older than the command and send no code, or be newer and
    /// send an unknown one.
    pub fn of_another_version() -> Self {
        Self::RequestRejected
    }
}

impl From<String> for Code {
    fn from(name: String) -> Self {
        Self::ALL.iter().copied().find(|code| code.as_str() == name).unwrap_or_else(Self::of_another_version)
    }
}

impl From<Code> for &str {
    fn from(code: Code) -> Self {
        code.as_str()
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_manual_lists_every_code_and_no_other() {
        let rows = include_str!("../docs/codes.md").lines().filter_map(|row| row.strip_prefix("| `"));
        let listed = Vec::from_iter(rows.map(|row| {
            let (name, rest) = row.split_once("` | ").unwrap();
            assert!(
                ["error | ", "warning | ", "info | "].iter().any(|level| rest.starts_with(level)),
                "{row}"
            );
            name
        }));
        assert_eq!(listed, Vec::from_iter(Code::ALL.iter().map(|code| code.as_str())));
        assert_eq!(BTreeSet::from_iter(&listed).len(), listed.len(), "two codes have one name");
    }
}
