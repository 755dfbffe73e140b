//! What a Kafka error means for the stream, and what to tell the operator.

use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use crate::config::KafkaSettings;
use crate::failure::{Failure, Severity};

const CHECK_BROKERS: &str = "check the address in --kafka, that the broker runs and advertises a name that resolves \
     here, and that --kafka-option security.protocol matches its listener";

/// `trouble` is the latest error of a connection, which is often the reason behind a timeout.
pub fn explain(
    settings: &KafkaSettings,
    action: &str,
    error: &KafkaError,
    trouble: Option<(Code, String)>,
) -> Failure {
    let (code, detail, says_retry) = match error {
        KafkaError::Transaction(inner) => {
            (inner.code(), inner.string(), inner.is_retriable() || inner.txn_requires_abort())
        }
        KafkaError::AdminOp(code) => (*code, code.to_string(), false),
        other => {
            let code = other.rdkafka_error_code().unwrap_or(Code::Unknown);
            (code, if code == Code::Unknown { other.to_string() } else { code.to_string() }, false)
        }
    };
    let (code, detail) = trouble.filter(|_| is_silence(code)).unwrap_or((code, detail));
    let name = settings.stream_name();
    let (severity, fix) = match code {
        Code::Authentication | Code::SaslAuthenticationFailed | Code::UnsupportedSASLMechanism => (
            Severity::Lasting,
            "check --kafka-option sasl.mechanism and sasl.username, and the Kafka password".to_owned(),
        ),
        Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed | Code::TransactionalIdAuthorizationFailed => (
            Severity::Lasting,
            format!(
                "add ACLs that allow Create, Describe, DescribeConfigs, Write and Read on the stream's topics, and \
                 for exactly-once delivery Describe and Write on the transactional id {name}-stream{}",
                if settings.pool.is_some() { format!(" and {name}-shard-*, and Alter on topic {name}-pool") } else { String::new() }
            ),
        ),
        Code::GroupAuthorizationFailed => {
            (Severity::Lasting, format!("add an ACL that allows Read and Describe on the group {name}-pool"))
        }
        Code::InvalidSessionTimeout => (
            Severity::Lasting,
            "give --kafka-option session.timeout.ms a value between the broker's group.min.session.timeout.ms and its maximum".to_owned(),
        ),
        Code::InconsistentGroupProtocol => {
            (Severity::Lasting, format!("stop the other program that uses the group {name}-pool, or choose another --name"))
        }
        Code::InvalidReplicationFactor | Code::InvalidPartitions | Code::InvalidConfig | Code::PolicyViolation => (
            Severity::Lasting,
            "correct --replication-factor, --partitions or --topic-option, or create the topic yourself".to_owned(),
        ),
        Code::InvalidTopic => (
            Severity::Lasting,
            "choose another --name: Kafka refuses a topic that differs from an existing one only in `.` and `_`".to_owned(),
        ),
        // A transaction that timed out looks the same as a takeover. The claim, or a pool's group, tells them apart.
        Code::Fenced | Code::ProducerFenced => (
            Severity::Passing,
            "look for another daemon of this --name, or for pauses longer than transaction.timeout.ms".to_owned(),
        ),
        Code::UnsupportedFeature => {
            (Severity::Lasting, "check that --kafka names a broker's listener, and not a controller's".to_owned())
        }
        Code::SSL => (
            Severity::Passing,
            "check --kafka-option ssl.ca.location, and for mutual TLS ssl.certificate.location and ssl.key.location".to_owned(),
        ),
        _ if says_retry || is_silence(code) || is_client_churn(code) || may_pass(code) => (Severity::Passing, CHECK_BROKERS.to_owned()),
        _ => (Severity::Lasting, "look in the broker's log, mend the cause and restart; nothing is lost".to_owned()),
    };
    Failure::new(severity, format!("cannot {action} at {}: {detail}", settings.brokers), fix)
}

fn is_silence(code: Code) -> bool {
    matches!(
        code,
        Code::BrokerTransportFailure
            | Code::AllBrokersDown
            | Code::OperationTimedOut
            | Code::TimedOutQueue
            | Code::Resolve
    )
}

/// The client replaces its connections and metadata as it learns of the cluster, and fails the requests that were on
/// their way. That can happen at any start, with no outage.
fn is_client_churn(code: Code) -> bool {
    matches!(
        code,
        Code::BrokerDestroy
            | Code::DestroyBroker
            | Code::InProgress
            | Code::Interrupted
            | Code::NodeUpdate
            | Code::Outdated
            | Code::Partial
            | Code::PreviousInProgress
            | Code::RebootstrapRequired
            | Code::Retry
            | Code::UnknownBroker
            | Code::WaitCache
    )
}

/// A new producer may do better.
fn may_pass(code: Code) -> bool {
    matches!(
        code,
        Code::BrokerNotAvailable
            | Code::ConcurrentTransactions
            | Code::CoordinatorLoadInProgress
            | Code::CoordinatorNotAvailable
            | Code::Fatal
            | Code::FencedLeaderEpoch
            | Code::FetchSessionIdNotFound
            | Code::GaplessGuarantee
            | Code::Inconsistent
            | Code::InconsistentTopicId
            | Code::InvalidDifferentRecord
            | Code::InvalidFetchSessionEpoch
            | Code::InvalidProducerEpoch
            | Code::InvalidProducerIdMapping
            | Code::InvalidTransactionalState
            | Code::ISRInsufficient
            | Code::KafkaStorageError
            | Code::LeaderNotAvailable
            | Code::ListenerNotFound
            | Code::LogTruncation
            | Code::MessageTimedOut
            | Code::NetworkException
            | Code::NotController
            | Code::NotCoordinator
            | Code::NotEnoughReplicas
            | Code::NotEnoughReplicasAfterAppend
            | Code::NotLeaderForPartition
            | Code::OffsetNotAvailable
            | Code::OutOfOrderSequenceNumber
            | Code::PreferredLeaderNotAvailable
            | Code::PurgeInflight
            | Code::PurgeQueue
            | Code::ReassignmentInProgress
            | Code::ReplicaNotAvailable
            | Code::RequestTimedOut
            | Code::StaleBrokerEpoch
            | Code::State
            | Code::ThrottlingQuotaExceeded
            | Code::TransactionAbortable
            | Code::TransactionCoordinatorFenced
            | Code::UnknownLeaderEpoch
            | Code::UnknownPartition
            | Code::UnknownProducerId
            | Code::UnknownTopic
            | Code::UnknownTopicId
            | Code::UnknownTopicOrPartition
            | Code::WaitingForCoordinator
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::KafkaFlags;

    #[test]
    fn a_request_lost_as_the_client_changes_brokers_is_tried_again() {
        let flags = KafkaFlags { kafka: Some("broker:9092".to_owned()), ..KafkaFlags::default() };
        let settings = KafkaSettings::new("test", flags).unwrap().unwrap();
        let severity = |code| explain(&settings, "read", &KafkaError::MetadataFetch(code), None).severity;
        for code in [Code::DestroyBroker, Code::Outdated, Code::RebootstrapRequired, Code::ListenerNotFound] {
            assert_eq!(severity(code), Severity::Passing, "{code}");
        }
        assert_eq!(severity(Code::UnsupportedVersion), Severity::Lasting);
    }
}
