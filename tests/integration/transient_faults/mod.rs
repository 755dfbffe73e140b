//! Transient faults of MongoDB are retried, and permanent ones stop the stream with their cause.

mod authentication;
mod connection_strings;
mod network;
mod rolled_back;
mod server_errors;
mod tls;

pub use self::rolled_back::leave_only_the_last_member;
