//! The keys and values of Debezium 3's MongoDB connector, as Kafka Connect's converters write them.

mod avro;
mod connect_value;
mod indented;
mod java_json;
mod json;
mod schema;
mod source;
mod transaction;

pub use self::avro::{AvroEnvelope, write_avro_key};
pub use self::connect_value::{ConnectType, text_of};
pub use self::indented::indented_json;
pub use self::json::{JsonEnvelope, write_bare_key};
pub use self::schema::envelope as value_schema;
pub use self::transaction::{transaction_id, write_place};

/// The one field of a key.
pub const KEY_FIELD: &str = "id";
