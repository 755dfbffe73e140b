//! Events as bytes. Everything is written straight from raw BSON into the caller's buffer.

pub mod avro;
pub mod change_event;
pub mod connect;
pub mod debezium;
mod json;
pub mod key;
pub mod key_reader;
pub mod metadata;
mod record_key;
mod record_value;
pub mod row;
#[cfg(test)]
mod tests;
mod text;
mod written;

pub use json::{Json, JsonMode};
pub use record_key::{KeyFormat, KeySchema};
pub use record_value::{RecordSchemas, ValueFormat, ValueSchema};
pub use written::Written;
