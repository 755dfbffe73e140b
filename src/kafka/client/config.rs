//! Creates librdkafka clients from the stream's settings.

use std::sync::Arc;
use std::time::Duration;

use rdkafka::client::Client;
use rdkafka::config::{FromClientConfigAndContext, RDKafkaLogLevel};
use rdkafka::error::KafkaError;
use rdkafka::{ClientConfig, ClientContext};

use super::context::ClientEvents;
use super::signed_in::{KafkaClient, SignedIn};
use crate::code::Code;
use crate::config::KafkaSettings;
use crate::failure::{Failure, Result};
use crate::runtime::RoundTrip;

/// The longest wait for one request outside the stream of records. After it the caller tries again.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);

const PASSWORD: &str = "sasl.password";

const DEFAULTS: &[(&str, &str)] = &[
    ("client.id", "optail"),
    // A topic made by the broker would miss the settings that the user gave, and compaction for the checkpoint.
    ("allow.auto.create.topics", "false"),
    // With this limit out of the way, a user with large records has only the topic's limit to raise.
    ("message.max.bytes", "1000000000"),
    // librdkafka also waits half of this time between a client's first two connections.
    ("reconnect.backoff.ms", "20"),
    ("reconnect.backoff.max.ms", "2000"),
    ("socket.keepalive.enable", "true"),
];

#[derive(Clone)]
pub struct Clients {
    pub settings: Arc<KafkaSettings>,
    /// To the brokers, where it has been measured.
    pub round_trip: RoundTrip,
}

impl Clients {
    pub fn new(settings: KafkaSettings) -> Self {
        Self { settings: Arc::new(settings), round_trip: RoundTrip::default() }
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

    /// Fails at once if the client needs a token and none can be had. The client itself would only time out.
    pub fn create<T: FromClientConfigAndContext<ClientEvents> + KafkaClient>(
        &self,
        config: &ClientConfig,
    ) -> Result<SignedIn<T>> {
        let token = self.settings.oauth.as_ref().map(|oauth| oauth.token.current()).transpose()?;
        let (password, shows_debug) =
            (config.get(PASSWORD).map(str::to_owned), self.debug_contexts().is_some());
        self.create_without_waiting(
            config,
            ClientEvents::new(password, token.map(|(_, generation)| generation), shows_debug),
        )
    }

    /// If there is no token now, the client connects once there is one.
    pub fn create_without_waiting<C: ClientContext, T: FromClientConfigAndContext<C> + KafkaClient>(
        &self,
        config: &ClientConfig,
        context: C,
    ) -> Result<SignedIn<T>> {
        let client = config.create_with_context(context).map_err(|error| {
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
        })?;
        Ok(SignedIn::new(client, self.settings.oauth.as_ref()))
    }
}

/// Gives a long-lived client, after an error, the password that `--kafka-password-file` now holds. The client uses it for
/// its next connection. A new token reaches every client by itself.
pub fn renew_password(settings: &KafkaSettings, client: &Client<impl ClientContext>) {
    if let (Some(user), Ok(Some(password))) =
        (settings.client_options.get("sasl.username"), settings.read_password_again())
    {
        // The call fails only for a password with a NUL in it, and the client then keeps the old password.
        drop(client.sasl_set_credentials(user, &password));
    }
}
