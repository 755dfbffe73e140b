//! What a Kafka error means for the stream, and what to tell the operator.

use rdkafka::error::{KafkaError, RDKafkaErrorCode as KafkaCode};

use crate::code::Code;
use crate::config::KafkaSettings;
use crate::failure::{Failure, Severity};

const CHECK_BROKERS: &str = "check the address in --kafka, that the broker runs and advertises a name that resolves \
     here, and that --kafka-option security.protocol matches its listener";

const CHECK_PASSWORD: &str = "check --kafka-option sasl.mechanism and sasl.username, and the Kafka password";

/// librdkafka reports any failure of SASL as one of authentication. With these texts, the credentials are not at fault,
/// and a new connection may succeed.
const NOT_ABOUT_CREDENTIALS: [&str; 3] = [
    // The connection was lost before the broker had judged anything.
    "mechanism handshake failed: Local: ",
    // MSK limits the rate of new connections that use IAM.
    "Too many connects",
    // A renewed AWS role has a new session name, which is part of the principal.
    "Cannot change principals during re-authentication",
];

/// An error of a connection, with librdkafka's account of it.
#[derive(Clone)]
pub struct ConnectionError {
    code: KafkaCode,
    pub reason: String,
}

impl ConnectionError {
    pub fn new(code: KafkaCode, reason: &str) -> Self {
        let is_lost =
            code == KafkaCode::Authentication && NOT_ABOUT_CREDENTIALS.iter().any(|it| reason.contains(it));
        Self {
            code: if is_lost { KafkaCode::BrokerTransportFailure } else { code },
            reason: reason.to_owned(),
        }
    }

    pub fn is_authentication_error(&self) -> bool {
        is_authentication_error(self.code)
    }

    /// Whether this is the likely reason behind `error`, which says little by itself.
    pub fn explains(&self, error: &KafkaError) -> bool {
        is_unanswered(error) || code_of(error) == KafkaCode::Authentication
    }
}

/// An error is transient unless it is known to be fatal. `connection_error` is the client's latest error of a
/// connection.
pub fn explain_error(
    settings: &KafkaSettings,
    action: &str,
    error: &KafkaError,
    connection_error: Option<ConnectionError>,
) -> Failure {
    explain_with_token(settings, action, error, connection_error, None)
}

/// Like [`explain_error`], for a client that was created with this generation of the token. Only such a client can show
/// that the brokers reject a new token too.
pub(super) fn explain_with_token(
    settings: &KafkaSettings,
    action: &str,
    error: &KafkaError,
    connection_error: Option<ConnectionError>,
    token_generation: Option<u64>,
) -> Failure {
    let failure = classify(settings, action, error, connection_error);
    match &settings.oauth {
        Some(oauth) if failure.code == Code::KafkaAuthFailed => {
            oauth.token.judge_rejection(token_generation, failure)
        }
        _ => failure,
    }
}

fn classify(
    settings: &KafkaSettings,
    action: &str,
    error: &KafkaError,
    connection_error: Option<ConnectionError>,
) -> Failure {
    let (code, detail) =
        match (connection_error.filter(|connection_error| connection_error.explains(error)), error) {
            (Some(ConnectionError { code, reason }), _) => (code, reason),
            (None, KafkaError::Transaction(inner)) => (inner.code(), inner.string()),
            (None, _) if error.rdkafka_error_code().is_none() && code_of(error) == KafkaCode::Unknown => {
                (KafkaCode::Unknown, error.to_string())
            }
            (None, _) => (code_of(error), code_of(error).to_string()),
        };
    let says_retry =
        matches!(error, KafkaError::Transaction(inner) if inner.is_retriable() || inner.txn_requires_abort());
    let name = settings.stream_name();
    let (code, severity, fix) = match code {
        _ if is_authentication_error(code) && detail.contains("broker's supported mechanisms") => (
            Code::KafkaAuthFailed,
            Severity::Fatal,
            "sign in with one of those mechanisms, or give --kafka the port of another listener".to_owned(),
        ),
        _ if is_authentication_error(code) => (
            Code::KafkaAuthFailed,
            Severity::Fatal,
            settings.oauth.as_ref().map_or(CHECK_PASSWORD, |oauth| oauth.token.fix_for_rejection()).to_owned(),
        ),
        KafkaCode::TopicAuthorizationFailed
        | KafkaCode::ClusterAuthorizationFailed
        | KafkaCode::TransactionalIdAuthorizationFailed => (
            Code::KafkaUnauthorized,
            Severity::Fatal,
            format!(
                "add ACLs that allow Create, Describe, DescribeConfigs, Write and Read on the stream's topics, and \
                 for exactly-once delivery Describe and Write on the transactional id {name}-stream{}",
                if settings.pool.is_some() { format!(" and {name}-shard-*, and Alter on topic {name}-pool") } else { String::new() }
            ),
        ),
        KafkaCode::GroupAuthorizationFailed => {
            (
                Code::KafkaUnauthorized,
                Severity::Fatal,
                format!("add an ACL that allows Read and Describe on the group {name}-pool"),
            )
        }
        KafkaCode::InvalidSessionTimeout => (
            Code::KafkaOptionInvalid,
            Severity::Fatal,
            "give --kafka-option session.timeout.ms a value between the broker's group.min.session.timeout.ms and its maximum".to_owned(),
        ),
        KafkaCode::InconsistentGroupProtocol => {
            (
                Code::PoolGroupConflict,
                Severity::Fatal,
                format!("stop the other program that uses the group {name}-pool, or choose another --name"),
            )
        }
        // With ZooKeeper only the brokers that are up count as replicas, so a rolling restart causes this error.
        KafkaCode::InvalidReplicationFactor => (
            Code::TopicSettingsRejected,
            Severity::Transient,
            "correct --replication-factor, start the brokers that are down, or create the topic yourself".to_owned(),
        ),
        KafkaCode::InvalidPartitions | KafkaCode::InvalidConfig | KafkaCode::PolicyViolation => (
            Code::TopicSettingsRejected,
            Severity::Fatal,
            "correct --replication-factor, --partitions or --topic-option, or create the topic yourself".to_owned(),
        ),
        KafkaCode::InvalidTopic => (
            Code::TopicNameCollision,
            Severity::Fatal,
            "choose another --name: Kafka rejects a topic that differs from an existing one only in `.` and `_`".to_owned(),
        ),
        // A transaction that timed out looks the same as a takeover. The claim, or a pool's group, tells them apart.
        KafkaCode::Fenced | KafkaCode::ProducerFenced => (
            Code::ProducerFenced,
            Severity::Transient,
            "look for another daemon of this --name, or for pauses longer than transaction.timeout.ms".to_owned(),
        ),
        KafkaCode::UnsupportedFeature => {
            (
                Code::KafkaWrongListener,
                Severity::Fatal,
                "check that --kafka names a broker's listener, and not a controller's".to_owned(),
            )
        }
        KafkaCode::InvalidTimestamp => (
            Code::RecordTimestampRejected,
            Severity::Transient,
            "set this host's clock right, or raise message.timestamp.before.max.ms or .after.max.ms of the topic".to_owned(),
        ),
        KafkaCode::SSL => (
            Code::KafkaTlsFailed,
            Severity::Transient,
            "check --kafka-option ssl.ca.location, and for mutual TLS ssl.certificate.location and ssl.key.location".to_owned(),
        ),
        _ if is_fatal_code(code) && !says_retry => {
            (
                Code::KafkaRequestRejected,
                Severity::Fatal,
                "look in the broker's log, fix the cause and restart; nothing is lost".to_owned(),
            )
        }
        _ if is_unanswered(error) => (Code::KafkaUnreachable, Severity::Transient, CHECK_BROKERS.to_owned()),
        _ => (
            Code::KafkaRequestFailed,
            Severity::Transient,
            "check that the brokers are healthy, and look in their logs".to_owned(),
        ),
    };
    Failure::new(code, severity, format!("cannot {action} at {}: {detail}", settings.brokers), fix)
}

/// Whether no answer came at all.
pub fn is_unanswered(error: &KafkaError) -> bool {
    matches!(
        code_of(error),
        KafkaCode::BrokerTransportFailure
            | KafkaCode::AllBrokersDown
            | KafkaCode::OperationTimedOut
            | KafkaCode::TimedOutQueue
            | KafkaCode::Resolve
    )
}

fn code_of(error: &KafkaError) -> KafkaCode {
    match error {
        KafkaError::AdminOp(code) => *code,
        other => other.rdkafka_error_code().unwrap_or(KafkaCode::Unknown),
    }
}

fn is_authentication_error(code: KafkaCode) -> bool {
    matches!(
        code,
        KafkaCode::Authentication | KafkaCode::SaslAuthenticationFailed | KafkaCode::UnsupportedSASLMechanism
    )
}

/// The same request would get the same answer until somebody changes a setting.
fn is_fatal_code(code: KafkaCode) -> bool {
    matches!(
        code,
        KafkaCode::GroupMaxSizeReached
            | KafkaCode::InvalidArgument
            | KafkaCode::InvalidGroupId
            | KafkaCode::InvalidRecord
            | KafkaCode::InvalidReplicaAssignment
            | KafkaCode::InvalidRequest
            | KafkaCode::InvalidRequiredAcks
            | KafkaCode::InvalidTransactionTimeout
            | KafkaCode::MessageBatchTooLarge
            | KafkaCode::MessageSizeTooLarge
            | KafkaCode::MismatchedEndpointType
            | KafkaCode::NotConfigured
            | KafkaCode::NotImplemented
            | KafkaCode::SecurityDisabled
            | KafkaCode::UnsupportedCompressionType
            | KafkaCode::UnsupportedEndpointType
            | KafkaCode::UnsupportedForMessageFormat
            | KafkaCode::UnsupportedVersion
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::KafkaFlags;

    fn severity(code: KafkaCode, connection_error: Option<ConnectionError>) -> Severity {
        let flags = KafkaFlags { kafka: Some("broker:9092".to_owned()), ..KafkaFlags::default() };
        let settings = KafkaSettings::new("test", flags).unwrap().unwrap();
        explain_error(&settings, "read", &KafkaError::MetadataFetch(code), connection_error).severity
    }

    #[test]
    fn an_error_is_transient_unless_it_is_known_to_be_fatal() {
        for code in [
            KafkaCode::DestroyBroker,
            KafkaCode::RebootstrapRequired,
            KafkaCode::InvalidMessage,
            KafkaCode::Unknown,
        ] {
            assert_eq!(severity(code, None), Severity::Transient, "{code}");
        }
        for code in
            [KafkaCode::UnsupportedVersion, KafkaCode::TopicAuthorizationFailed, KafkaCode::PolicyViolation]
        {
            assert_eq!(severity(code, None), Severity::Fatal, "{code}");
        }
    }

    #[test]
    fn a_sasl_handshake_fails_for_good_only_if_the_broker_answered_it() {
        let after = |outcome| {
            let reason =
                format!("SASL PLAIN mechanism handshake failed: {outcome}: broker's supported mechanisms");
            severity(
                KafkaCode::OperationTimedOut,
                Some(ConnectionError::new(KafkaCode::Authentication, &reason)),
            )
        };
        assert_eq!(after("Local: Broker transport failure"), Severity::Transient);
        assert_eq!(after("Broker: Unsupported SASL mechanism"), Severity::Fatal);
    }

    #[test]
    fn a_limit_of_msk_is_not_taken_for_wrong_credentials() {
        let after = |answer| {
            let reason = format!("SASL authentication error: [c4c1210b]: {answer}");
            severity(
                KafkaCode::OperationTimedOut,
                Some(ConnectionError::new(KafkaCode::Authentication, &reason)),
            )
        };
        assert_eq!(after("Too many connects"), Severity::Transient);
        assert_eq!(after("Access denied"), Severity::Fatal);
    }
}
