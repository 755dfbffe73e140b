//! Records in the checkpoint topic that add columns to the schema of a topic's rows.
//!
//! Each has a key of its own, so compaction keeps them all, in their order.

use std::collections::HashMap;

use bson::oid::ObjectId;
use rdkafka::Message;

use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::format::row::RowSchema;

const KEY_PREFIX: &str = "/schema/";

/// The key and the value.
pub fn schema_record(name: &str, additions: &RowSchema) -> (String, Vec<u8>) {
    let value = serde_json::to_vec(additions).expect("a schema has only string keys");
    (format!("{KEY_PREFIX}{name}/{}", ObjectId::new()), value)
}

/// Takes in this record of the checkpoint topic, if it is of a schema.
pub fn apply_schema(schemas: &mut HashMap<String, RowSchema>, record: &impl Message) -> Result<()> {
    let name =
        record.key().and_then(|key| str::from_utf8(key).ok()?.strip_prefix(KEY_PREFIX)?.split('/').next());
    let Some((name, value)) = name.zip(record.payload()) else { return Ok(()) };
    let additions: RowSchema = serde_json::from_slice(value).map_err(|error| {
        Failure::fatal(
            Code::SchemaCorrupt,
            format!(
                "the schema of {name} at offset {} of topic {} cannot be read: {error}",
                record.offset(),
                record.topic()
            ),
            "run the newer optail that wrote it; or if another program did, give the stream a new --name",
        )
    })?;
    let empty = || RowSchema { ids: additions.ids, columns: Vec::new() };
    schemas.entry(name.to_owned()).or_insert_with(empty).extend(&additions.columns);
    Ok(())
}
