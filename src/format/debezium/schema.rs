//! Kafka Connect's schema of Debezium's values.

use serde_json::{Value, json};

use crate::format::connect::{self, plain_field as plain};

fn json_text(field: &str) -> Value {
    connect::logical_field(field, "string", connect::JSON)
}

fn named(fields: &[Value], optional: bool, name: &str, version: u32, field: Option<&str>) -> Value {
    let mut schema =
        json!({ "type": "struct", "fields": fields, "optional": optional, "name": name, "version": version });
    if let Some(field) = field {
        schema["field"] = field.into();
    }
    schema
}

pub fn envelope(topic: &str) -> Value {
    let counters = [
        plain("id", "string", false),
        plain("total_order", "int64", false),
        plain("data_collection_order", "int64", false),
    ];
    let fields = [
        json_text("before"),
        json_text("after"),
        update_description(),
        source(),
        plain("op", "string", true),
        plain("ts_ms", "int64", true),
        named(&counters, true, "event.block", 1, Some("transaction")),
    ];
    connect::record(&format!("{topic}.Envelope"), &fields)
}

fn update_description() -> Value {
    let name = |part| format!("io.debezium.connector.mongodb.changestream.{part}");
    let array = |field, items| json!({ "type": "array", "items": items, "optional": true, "field": field });
    let truncation = [plain("field", "string", false), plain("size", "int32", false)];
    let fields = [
        array("removedFields", json!({ "type": "string", "optional": false })),
        json_text("updatedFields"),
        array("truncatedArrays", named(&truncation, false, &name("truncatedarray"), 1, None)),
    ];
    named(&fields, true, &name("updatedescription"), 1, Some("updateDescription"))
}

fn source() -> Value {
    let snapshot = json!({
        "type": "string",
        "optional": true,
        "name": "io.debezium.data.Enum",
        "version": 1,
        "parameters": { "allowed": "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental" },
        "default": "false",
        "field": "snapshot",
    });
    let fields = [
        plain("version", "string", false),
        plain("connector", "string", false),
        plain("name", "string", false),
        plain("ts_ms", "int64", false),
        snapshot,
        plain("db", "string", false),
        plain("sequence", "string", true),
        plain("ts_us", "int64", true),
        plain("ts_ns", "int64", true),
        plain("collection", "string", false),
        plain("ord", "int32", false),
        plain("lsid", "string", true),
        plain("txnNumber", "int64", true),
        plain("wallTime", "int64", true),
    ];
    named(&fields, false, "io.debezium.connector.mongo.Source", 1, Some("source"))
}
