//! Gives each client the token for OAUTHBEARER, and each renewed one.
//!
//! rdkafka asks for a token only within `poll`. Its admin client is never polled, and several of optail's other clients
//! only make requests. Its callback also cannot pass extensions. So tokens are pushed to every client instead.

use std::ffi::{CString, c_char};
use std::ops::Deref;
use std::sync::Arc;

use rdkafka::admin::AdminClient;
use rdkafka::client::NativeClient;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::producer::{BaseProducer, FutureProducer, Producer, ThreadedProducer};
use rdkafka::types::RDKafkaRespErr;
use tracing::warn;

use super::context::ClientEvents;
use crate::auth::{Subscription, Token};
use crate::code::Code;
use crate::config::OAuthBearer;

/// A client that has the current token for as long as it lives, if the mechanism needs one.
pub struct SignedIn<T> {
    /// The subscriber holds the only other reference to `client`. This field is dropped first, so the client is always
    /// closed by the thread that drops it, as a producer with unsent records must be.
    _subscription: Option<Subscription>,
    client: Arc<T>,
}

impl<T: KafkaClient> SignedIn<T> {
    pub(super) fn new(client: T, oauth: Option<&OAuthBearer>) -> Self {
        let client = Arc::new(client);
        let subscription = oauth.map(|oauth| {
            let (client, extensions) = (Arc::clone(&client), oauth.extensions.clone());
            oauth.token.subscribe(move |token| {
                if let Err(reason) = set_token(client.native(), token, &extensions) {
                    warn!(code = %Code::TokenUnavailable, "the Kafka client does not take its token: {reason}");
                }
            })
        });
        Self { _subscription: subscription, client }
    }
}

impl<T> Deref for SignedIn<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.client
    }
}

/// rdkafka has no safe way to make this call.
fn set_token(client: &NativeClient, token: &Token, extensions: &[(String, String)]) -> Result<(), String> {
    let c_string = |text: &str| CString::new(text).map_err(|_| "it has a NUL character".to_owned());
    let value = c_string(&token.value)?;
    let extensions = extensions.iter().flat_map(|(name, value)| [c_string(name), c_string(value)]);
    let extensions = extensions.collect::<Result<Vec<_>, _>>()?;
    let mut pointers = Vec::from_iter(extensions.iter().map(|text| text.as_ptr()));
    // librdkafka multiplies the time by 1000.
    let expires_at = token.expires_at.min(i64::MAX as u64 / 1000) as i64;
    // Its text for an error may quote the token, so only the code is used.
    let mut error_text: [c_char; 512] = [0; 512];
    // SAFETY: the client is borrowed, so its handle is live, and librdkafka allows this call from any thread. Each string
    // ends in NUL and outlives the call, which copies them. Both lengths are those of their arrays.
    let outcome = unsafe {
        rdkafka::bindings::rd_kafka_oauthbearer_set_token(
            client.ptr(),
            value.as_ptr(),
            expires_at,
            // The principal's name is only for librdkafka's log. A broker takes it from the token.
            c"optail".as_ptr(),
            pointers.as_mut_ptr(),
            pointers.len(),
            error_text.as_mut_ptr(),
            error_text.len(),
        )
    };
    match outcome {
        RDKafkaRespErr::RD_KAFKA_RESP_ERR_NO_ERROR => Ok(()),
        error => Err(rdkafka::error::RDKafkaErrorCode::from(error).to_string()),
    }
}

/// rdkafka's clients have no trait in common that leads to librdkafka's handle.
pub trait KafkaClient: Send + Sync + 'static {
    fn native(&self) -> &NativeClient;
}

impl KafkaClient for AdminClient<ClientEvents> {
    fn native(&self) -> &NativeClient {
        self.inner().native_client()
    }
}

impl<C: ConsumerContext + 'static> KafkaClient for BaseConsumer<C> {
    fn native(&self) -> &NativeClient {
        self.client().native_client()
    }
}

impl KafkaClient for BaseProducer<ClientEvents> {
    fn native(&self) -> &NativeClient {
        self.client().native_client()
    }
}

impl KafkaClient for ThreadedProducer<ClientEvents> {
    fn native(&self) -> &NativeClient {
        self.client().native_client()
    }
}

impl KafkaClient for FutureProducer<ClientEvents> {
    fn native(&self) -> &NativeClient {
        self.client().native_client()
    }
}
