//! The context through which librdkafka's threads report deliveries, connection errors and log lines.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientContext, Message, Offset};
use tracing::debug;

use super::error::{ConnectionError, explain_with_token};
use super::produce_retries::ProduceRetries;
use super::undelivered::Undelivered;
use crate::config::KafkaSettings;
use crate::event::EventId;
use crate::failure::Failure;
use crate::sink::AgeNote;

/// What librdkafka's threads report.
#[derive(Default)]
pub struct ClientEvents {
    /// The password that the client was created with.
    password: Option<String>,
    /// Which token the client was created with.
    token_generation: Option<u64>,
    /// A producer's debug log is always on, but is shown only if the user has asked for it.
    hides_debug: bool,
    unconfirmed_bytes: AtomicUsize,
    /// The sender is woken when no more than so many bytes are unconfirmed.
    awaited_bytes: AtomicUsize,
    reports: Mutex<Reports>,
    changed: Condvar,
}

#[derive(Default)]
pub struct Reports {
    /// The failed record that best explains why the producer stopped.
    pub undelivered: Option<Undelivered>,
    /// The topic of a record that librdkafka calls delivered only because a later record of its partition was.
    pub implicitly_confirmed: Option<String>,
    /// The latest error of a connection.
    pub connection_error: Option<ConnectionError>,
    /// The events whose records the broker has called invalid.
    pub invalid: Vec<EventId>,
    pub retries: ProduceRetries,
    /// One for each partition whose very first record has been delivered.
    pub ages: Vec<AgeNote>,
}

impl ClientEvents {
    pub fn new(password: Option<String>, token_generation: Option<u64>, shows_debug: bool) -> Self {
        Self { password, token_generation, hides_debug: !shows_debug, ..Self::default() }
    }

    pub fn reports(&self) -> MutexGuard<'_, Reports> {
        self.reports.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn unconfirmed_bytes(&self) -> usize {
        self.unconfirmed_bytes.load(Ordering::SeqCst)
    }

    pub fn add_unconfirmed(&self, bytes: usize) {
        self.unconfirmed_bytes.fetch_add(bytes, Ordering::AcqRel);
    }

    pub fn remove_unconfirmed(&self, bytes: usize) {
        let before = self.unconfirmed_bytes.fetch_sub(bytes, Ordering::SeqCst);
        if (before - bytes..before).contains(&self.awaited_bytes.load(Ordering::SeqCst)) {
            let _no_waiter_is_between_check_and_sleep = self.reports();
            self.changed.notify_all();
        }
    }

    pub fn wait_until_at_most(&self, bytes: usize, timeout: Duration) {
        self.awaited_bytes.store(bytes, Ordering::SeqCst);
        drop(self.changed.wait_timeout_while(self.reports(), timeout, |_| self.unconfirmed_bytes() > bytes));
    }

    /// Turns an error into a failure. A failed authentication is transient if the password file has changed since the
    /// client was created, or if another token may help.
    pub fn explain(&self, settings: &KafkaSettings, action: &str, error: &KafkaError) -> Failure {
        let connection_error = self.reports().connection_error.clone();
        let is_rejected =
            connection_error.as_ref().is_some_and(|it| it.explains(error) && it.is_authentication_error());
        let failure = explain_with_token(settings, action, error, connection_error, self.token_generation);
        match is_rejected.then(|| settings.read_password_again()) {
            Some(Ok(Some(password))) if Some(&password) != self.password.as_ref() => Failure::transient(
                failure.code,
                format!("{}; --kafka-password-file now holds another password", failure.cause),
                failure.fix,
            ),
            Some(Err(unread)) => {
                Failure::fatal(unread.code, format!("{}; {}", failure.cause, unread.cause), unread.fix)
            }
            _ => failure,
        }
    }
}

impl ClientContext for ClientEvents {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        if facility == ProduceRetries::LOG_FACILITY {
            let mut reports = self.reports();
            if reports.retries.note(message) {
                reports.connection_error = None;
            }
        }
        if !(self.hides_debug && matches!(level, RDKafkaLogLevel::Debug)) {
            debug!("librdkafka: {facility} {message:?}");
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        debug!("librdkafka: {reason:?}");
        // "All brokers down" follows the error that says why. The other two are routine for a consumer that joins no
        // group, and must not be taken for the cause of a later timeout.
        let says_nothing = [
            RDKafkaErrorCode::AllBrokersDown,
            RDKafkaErrorCode::PartitionEOF,
            RDKafkaErrorCode::GroupAuthorizationFailed,
        ];
        if let Some(code) = error.rdkafka_error_code().filter(|code| !says_nothing.contains(code)) {
            self.reports().connection_error = Some(ConnectionError::new(code, reason));
        }
    }

    fn stats_raw(&self, _: &[u8]) {}
}

impl ConsumerContext for ClientEvents {}

impl ProducerContext for ClientEvents {
    /// The bytes that were counted for the record.
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, bytes: usize) {
        // The failure is recorded before the record's bytes are released, so a sender that sees no unconfirmed bytes
        // also sees the failure.
        if let Ok(message) = result
            && Offset::from_raw(message.offset()) == Offset::Invalid
        {
            self.reports().implicitly_confirmed = Some(message.topic().to_owned());
        }
        // The report has the record's timestamp as the broker stores it, so no difference between clocks matters.
        if let Ok(message) = result
            && message.offset() == 0
            && let Some(written) = message.timestamp().to_millis()
        {
            let (topic, partition) = (message.topic().to_owned(), message.partition());
            self.reports().ages.push(AgeNote { topic, partition, unix_millis: written + 1 });
        }
        if let Err((error, message)) = result {
            let code = error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Unknown);
            let (undelivered, mut reports) = (Undelivered::new(code, bytes, message), self.reports());
            reports.invalid.extend(undelivered.id.filter(|_| code == RDKafkaErrorCode::InvalidRecord));
            if reports.undelivered.as_ref().is_none_or(|known| undelivered.outranks(known)) {
                reports.undelivered = Some(undelivered);
            }
        }
        self.remove_unconfirmed(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::KafkaFlags;

    #[test]
    fn a_readers_timeout_is_not_blamed_on_the_group_that_it_never_joins() {
        let flags = KafkaFlags { kafka: Some("broker:9092".to_owned()), ..KafkaFlags::default() };
        let (settings, context) =
            (KafkaSettings::new("test", flags).unwrap().unwrap(), ClientEvents::default());
        context.error(KafkaError::Global(RDKafkaErrorCode::GroupAuthorizationFailed), "no ACL");
        let timeout = KafkaError::MessageConsumption(RDKafkaErrorCode::OperationTimedOut);
        assert!(context.explain(&settings, "read", &timeout).is_transient());
    }
}
