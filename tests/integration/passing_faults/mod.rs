//! Faults of MongoDB that pass are waited out, and the others are named.

mod connection_strings;
mod network;
mod rolled_back;
mod server_errors;
mod sign_in;
mod tls;
