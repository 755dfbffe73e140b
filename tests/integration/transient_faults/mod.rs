//! Transient faults of MongoDB are retried, and permanent ones stop the stream with their cause.

mod authentication;
mod connection_strings;
mod network;
mod rolled_back;
mod server_errors;
mod tls;
