//! Polls a consumer that joins no group, and decides which of its errors are ignored, retried or fatal.

use std::ops::ControlFlow;
use std::time::Duration;

use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as KafkaCode};
use rdkafka::message::BorrowedMessage;

use super::config::{REQUEST_TIMEOUT, renew_password};
use super::context::ClientEvents;
use crate::config::KafkaSettings;

/// The errors that a reader leaves to librdkafka, which goes on trying by itself. Every other error ends the read.
#[derive(Clone, Copy)]
pub enum Retry<'a> {
    /// Only a failed connection, as the broker that is down need not be the partition's leader.
    Connections,
    /// Every transient error, unless Kafka has deleted the records that were to be read next.
    Transient(&'a KafkaSettings),
    /// Every error. After a failed authentication, the password file is read again, or the token replaced.
    Always(&'a KafkaSettings),
}

pub enum Polled<'a> {
    Record(BorrowedMessage<'a>),
    EndOfPartition(i32),
    TimedOut,
    /// An error that says nothing about the read.
    Ignored,
    Retrying(KafkaError),
}

pub fn poll<'a>(
    consumer: &'a BaseConsumer<ClientEvents>,
    timeout: Duration,
    retry: Retry<'_>,
) -> KafkaResult<Polled<'a>> {
    match consumer.poll(timeout) {
        None => Ok(Polled::TimedOut),
        Some(Ok(record)) => Ok(Polled::Record(record)),
        Some(Err(KafkaError::PartitionEOF(partition))) => Ok(Polled::EndOfPartition(partition)),
        // librdkafka looks for the coordinator of `group.id` although the group is never joined.
        Some(Err(KafkaError::MessageConsumption(KafkaCode::GroupAuthorizationFailed))) => Ok(Polled::Ignored),
        Some(Err(error)) => {
            let is = |code| error == KafkaError::MessageConsumption(code);
            let is_retried = match retry {
                Retry::Connections => is(KafkaCode::BrokerTransportFailure) || is(KafkaCode::Resolve),
                Retry::Transient(settings) => {
                    !is(KafkaCode::AutoOffsetReset)
                        && consumer.context().explain(settings, "read", &error).is_transient()
                }
                Retry::Always(settings) => {
                    if is(KafkaCode::Authentication) {
                        renew_password(settings, consumer.client());
                    }
                    true
                }
            };
            if is_retried { Ok(Polled::Retrying(error)) } else { Err(error) }
        }
    }
}

/// Visits the records of the consumer's only assigned partition, until the partition ends or `visit` breaks.
pub fn read_partition(
    consumer: &BaseConsumer<ClientEvents>,
    mut visit: impl FnMut(&BorrowedMessage<'_>) -> ControlFlow<()>,
) -> KafkaResult<()> {
    loop {
        match poll(consumer, REQUEST_TIMEOUT, Retry::Connections)? {
            Polled::Record(record) if visit(&record).is_continue() => {}
            Polled::Record(_) | Polled::EndOfPartition(_) => return Ok(()),
            Polled::TimedOut => return Err(KafkaError::MessageConsumption(KafkaCode::OperationTimedOut)),
            Polled::Ignored | Polled::Retrying(_) => {}
        }
    }
}
