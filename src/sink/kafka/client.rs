//! librdkafka's settings for each kind of client, and the context that hears back from it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdkafka::client::Client;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::producer::{DeliveryResult, ProducerContext};
use rdkafka::{ClientConfig, ClientContext};
use tracing::debug;

use super::error::{self, ConnectionError};
use super::produce_retries::ProduceRetries;
use super::refusal::Undelivered;
use crate::code::Code;
use crate::config::KafkaSettings;
use crate::event::EventId;
use crate::failure::{Failure, Result};

/// The longest wait for one request outside the stream of records. After it the caller tries again.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

/// Unconfirmed records are held up to this size. A sender that reaches it waits until half is confirmed.
pub const WINDOW_BYTES: usize = 8 << 20;

const DEFAULT_BATCH_BYTES: usize = 1_000_000;

const PASSWORD: &str = "sasl.password";

const DEFAULTS: &[(&str, &str)] = &[
    ("client.id", "optail"),
    // A topic made by the broker would miss the settings that the user gave, and compaction for the checkpoint.
    ("allow.auto.create.topics", "false"),
    // The topic's own limit is then the only one to raise.
    ("message.max.bytes", "1000000000"),
    // Half of it is also the pause between a client's first two connections.
    ("reconnect.backoff.ms", "20"),
    ("reconnect.backoff.max.ms", "2000"),
    ("socket.keepalive.enable", "true"),
];

#[derive(Clone)]
pub struct Clients {
    pub settings: Arc<KafkaSettings>,
}

impl Clients {
    pub fn new(settings: KafkaSettings) -> Self {
        Self { settings: Arc::new(settings) }
    }

    pub fn plain(&self) -> ClientConfig {
        let mut config = ClientConfig::new();
        let chosen = self.settings.client_options.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        for (key, value) in DEFAULTS.iter().copied().chain(chosen) {
            config.set(key, value);
        }
        config.set("bootstrap.servers", &self.settings.brokers);
        if let Some(password) = self.settings.password() {
            config.set(PASSWORD, password);
        }
        config.set_log_level(if self.debug_contexts().is_some() {
            RDKafkaLogLevel::Debug
        } else {
            RDKafkaLogLevel::Error
        });
        config
    }

    /// The parts of librdkafka's debug log that the user has asked for.
    pub fn debug_contexts(&self) -> Option<&str> {
        self.settings.client_options.get("debug").map(String::as_str)
    }

    pub fn batch_bytes(&self) -> usize {
        let chosen = |key| self.settings.client_options.get(key).and_then(|bytes| bytes.parse().ok());
        chosen("batch.size")
            .unwrap_or(DEFAULT_BATCH_BYTES)
            .min(chosen("message.max.bytes").unwrap_or(usize::MAX))
    }

    pub fn compresses(&self) -> bool {
        let mut options = self.settings.client_options.iter();
        options.any(|(key, value)| {
            (key.ends_with("compression.type") || key.ends_with("compression.codec")) && value != "none"
        })
    }

    pub fn create<T: FromClientConfigAndContext<Feedback>>(&self, config: &ClientConfig) -> Result<T> {
        let (password, shows_debug) =
            (config.get(PASSWORD).map(str::to_owned), self.debug_contexts().is_some());
        self.create_with(config, Feedback { password, hides_debug: !shows_debug, ..Feedback::default() })
    }

    pub fn create_with<C: ClientContext, T: FromClientConfigAndContext<C>>(
        &self,
        config: &ClientConfig,
        context: C,
    ) -> Result<T> {
        config.create_with_context(context).map_err(|error| {
            // The error's own text repeats the value, which may be a secret.
            let reason = match error {
                // A stray comma or space in a secret makes the rest of it look like a name.
                KafkaError::ClientConfig(_, reason, key, _) if  reason.starts_with("No such") && (key.contains(' ') || !key.contains('.')) => {
                    "a --kafka-option has an unknown name with a space or without a dot, which is not shown in case it is part of a secret".to_owned()
                }
                KafkaError::ClientConfig(_, reason, key, _) => format!("--kafka-option {key}: {reason}"),
                other => other.to_string(),
            };
            Failure::usage(
                Code::KafkaOptionInvalid,
                format!("the Kafka settings cannot be used: {reason}"),
                "correct --kafka-option; it takes librdkafka's names, which differ in places from the Java client's",
            )
        })
    }
}

/// For a client that lasts as long as the process, after an error. Its next connection uses the password that
/// `--kafka-password-file` now holds.
pub fn renew_password(settings: &KafkaSettings, client: &Client<impl ClientContext>) {
    if let (Some(user), Ok(Some(password))) =
        (settings.client_options.get("sasl.username"), settings.read_password_again())
    {
        // That fails only for a password with a NUL in it, and the client then keeps the old one.
        drop(client.sasl_set_credentials(user, &password));
    }
}

/// What librdkafka's threads report.
#[derive(Default)]
pub struct Feedback {
    /// The one that its client was made with.
    password: Option<String>,
    /// A producer's debug log is always on, but is shown only if the user has asked for it.
    hides_debug: bool,
    unconfirmed_bytes: AtomicUsize,
    news: Mutex<News>,
    changed: Condvar,
}

#[derive(Default)]
pub struct News {
    /// The failed record that best explains why the producer stopped.
    pub undelivered: Option<Undelivered>,
    /// The latest error of a connection.
    pub trouble: Option<ConnectionError>,
    /// The events whose records the broker has called invalid.
    pub invalid: Vec<EventId>,
    pub retries: ProduceRetries,
}

impl Feedback {
    pub fn news(&self) -> MutexGuard<'_, News> {
        self.news.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn unconfirmed_bytes(&self) -> usize {
        self.unconfirmed_bytes.load(Ordering::Acquire)
    }

    pub fn expect(&self, bytes: usize) {
        self.unconfirmed_bytes.fetch_add(bytes, Ordering::AcqRel);
    }

    /// Wakes a waiting sender only at the two marks that it waits for.
    pub fn settle(&self, bytes: usize) {
        let before = self.unconfirmed_bytes.fetch_sub(bytes, Ordering::AcqRel);
        let after = before - bytes;
        if after == 0 || (before > WINDOW_BYTES / 2 && after <= WINDOW_BYTES / 2) {
            let _no_waiter_is_between_check_and_sleep = self.news();
            self.changed.notify_all();
        }
    }

    pub fn wait_until_at_most(&self, bytes: usize, timeout: Duration) {
        drop(self.changed.wait_timeout_while(self.news(), timeout, |_| self.unconfirmed_bytes() > bytes));
    }

    /// A password that is refused may have been replaced in its file, and then deserves another attempt.
    pub fn explain(&self, settings: &KafkaSettings, action: &str, error: &KafkaError) -> Failure {
        let trouble = self.news().trouble.clone();
        let is_refused = trouble.as_ref().is_some_and(|it| it.explains(error) && it.refuses_sign_in());
        let failure = error::explain(settings, action, error, trouble);
        match is_refused.then(|| settings.read_password_again()) {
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

impl ClientContext for Feedback {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, message: &str) {
        if facility == ProduceRetries::LOG_FACILITY {
            let mut news = self.news();
            if news.retries.note(message) {
                news.trouble = None;
            }
        }
        if !(self.hides_debug && matches!(level, RDKafkaLogLevel::Debug)) {
            debug!("librdkafka: {facility} {message:?}");
        }
    }

    fn error(&self, error: KafkaError, reason: &str) {
        debug!("librdkafka: {reason:?}");
        // "All brokers down" follows the error that says why. The other two are routine for a reader that joins no
        // group, and must not be taken for the cause of a later timeout.
        let says_nothing = [
            RDKafkaErrorCode::AllBrokersDown,
            RDKafkaErrorCode::PartitionEOF,
            RDKafkaErrorCode::GroupAuthorizationFailed,
        ];
        if let Some(code) = error.rdkafka_error_code().filter(|code| !says_nothing.contains(code)) {
            self.news().trouble = Some(ConnectionError::new(code, reason));
        }
    }

    fn stats_raw(&self, _: &[u8]) {}
}

impl ConsumerContext for Feedback {}

impl ProducerContext for Feedback {
    /// The bytes that were counted for the record.
    type DeliveryOpaque = usize;

    fn delivery(&self, result: &DeliveryResult<'_>, bytes: usize) {
        // A failure is noted before its bytes are settled, so whoever sees them settled also sees the failure.
        if let Err((error, message)) = result {
            let code = error.rdkafka_error_code().unwrap_or(RDKafkaErrorCode::Unknown);
            let (undelivered, mut news) = (Undelivered::new(code, bytes, message), self.news());
            news.invalid.extend(undelivered.id.filter(|_| code == RDKafkaErrorCode::InvalidRecord));
            if news.undelivered.as_ref().is_none_or(|known| undelivered.outranks(known)) {
                news.undelivered = Some(undelivered);
            }
        }
        self.settle(bytes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::KafkaFlags;

    #[test]
    fn a_readers_timeout_is_not_blamed_on_the_group_that_it_never_joins() {
        let flags = KafkaFlags { kafka: Some("broker:9092".to_owned()), ..KafkaFlags::default() };
        let (settings, feedback) = (KafkaSettings::new("test", flags).unwrap().unwrap(), Feedback::default());
        feedback.error(KafkaError::Global(RDKafkaErrorCode::GroupAuthorizationFailed), "no ACL");
        let timeout = KafkaError::MessageConsumption(RDKafkaErrorCode::OperationTimedOut);
        assert!(feedback.explain(&settings, "read", &timeout).is_transient());
    }
}
