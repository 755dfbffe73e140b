//! Events as bytes. Everything is written straight from raw BSON into the caller's buffer.

pub mod change_event;
pub mod debezium;
mod json;
pub mod key;
pub mod key_reader;
#[cfg(test)]
mod tests;
mod text;

pub use json::{Json, JsonMode};
