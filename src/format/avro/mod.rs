//! Avro's binary encoding, in Confluent's wire format: a zero byte, the schema's id in the registry, and the datum.

mod read;
mod schema;
mod write;

pub use self::read::{read_datum, read_key_text, split_header};
pub use self::schema::{from_connect, has_same_layout};
pub use self::write::Avro;

/// What a schema registry calls a schema.
pub type SchemaId = u32;
