//! Short-lived credentials: where tokens and AWS keys come from, and their renewal. `kafka/` and `mongo/` hand them to
//! their clients.
//!
//! No type here that holds a secret has `Debug`, and no failure repeats a secret or a token.

pub mod aws;
mod client_credentials;
pub mod http;
mod jwt;
mod msk;
mod renewal;
mod token;
mod workload_identity;

pub use self::client_credentials::ClientCredentials;
pub use self::msk::MskIam;
pub use self::renewal::{RenewedToken, Subscription};
pub use self::token::{ReadSecret, Token};
pub use self::workload_identity::WorkloadIdentity;
