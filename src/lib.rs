//! Change data capture for MongoDB: optail follows the oplog and publishes change events to Kafka or stdout.
//!
//! The product is the `optail` binary. Its inner workings are described in `docs/architecture.md`.

mod admin;
mod checkpoint;
mod cli;
mod config;
mod event;
mod failure;
mod format;
mod oplog;
mod order;
mod pipeline;
mod raw;
mod retry;
mod route;
mod sink;
mod source;
#[cfg(test)]
mod testing;

#[doc(hidden)]
pub use cli::main;
