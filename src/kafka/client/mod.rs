//! librdkafka's clients: their settings, their callbacks, polling, and what their errors mean.

mod background_drop;
mod config;
mod connectivity;
mod context;
mod error;
mod poll;
mod produce_retries;
mod signed_in;
mod undelivered;

pub use self::background_drop::BackgroundDrop;
pub use self::config::{Clients, REQUEST_TIMEOUT, renew_password};
pub use self::connectivity::{
    AdvertisedBroker, CHECK_LISTENERS, advertised_brokers, check_connectivity, probe,
};
pub use self::context::ClientEvents;
pub use self::error::{ConnectionError, explain_error, is_unanswered};
pub use self::poll::{Polled, Retry, poll, read_partition};
pub use self::produce_retries::ProduceRetries;
pub use self::signed_in::SignedIn;
pub use self::undelivered::Undelivered;
