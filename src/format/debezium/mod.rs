//! The keys and values of Debezium 3's MongoDB connector, as Kafka Connect's converters write them.

mod avro;
mod java_json;
mod json;
mod schema;
mod source;

pub use self::avro::{AvroEnvelope, write_avro_key};
pub use self::json::{JsonEnvelope, write_bare_key};
pub use self::schema::envelope as value_schema;

/// The one field of a key.
pub const KEY_FIELD: &str = "id";
