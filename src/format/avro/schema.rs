//! Avro schemas, made from Kafka Connect's as its Avro converters make them. The `connect.*` attributes let a sink's
//! converter get the Connect schema back.

use serde_json::{Map, Value, json};

use crate::format::connect;

pub fn from_connect(schema: &Value) -> Value {
    within("", schema)
}

/// A record leaves out its namespace if that is the `enclosing` one.
fn within(enclosing: &str, schema: &Value) -> Value {
    let required = required(enclosing, schema);
    match (schema["optional"] == true, schema.get("default")) {
        (false, _) => required,
        (true, None) => json!(["null", required]),
        // A default must be of the union's first type.
        (true, Some(_)) => json!([required, "null"]),
    }
}

fn required(enclosing: &str, schema: &Value) -> Value {
    let name = schema["name"].as_str().unwrap_or_default();
    let mut avro = match schema["type"].as_str().unwrap_or_default() {
        "struct" => {
            let full_name = legal_name(name);
            let (namespace, own_name) = full_name.rsplit_once('.').unwrap_or(("", &full_name));
            let mut record = json!({ "type": "record", "name": own_name });
            if namespace != enclosing {
                record["namespace"] = namespace.into();
            }
            record["fields"] =
                schema["fields"].as_array().into_iter().flatten().map(|it| field(namespace, it)).collect();
            record
        }
        "array" => json!({ "type": "array", "items": within(enclosing, &schema["items"]) }),
        "int32" => json!({ "type": "int" }),
        "int64" => json!({ "type": "long" }),
        same => json!({ "type": same }),
    };
    let parameter = |name| schema["parameters"][name].as_str().and_then(|it| it.parse::<u8>().ok());
    if name == connect::DECIMAL {
        (avro["scale"], avro["precision"]) =
            (parameter(connect::SCALE).into(), parameter(connect::PRECISION).into());
    }
    for attribute in ["version", "parameters", "default"] {
        if let Some(value) = schema.get(attribute) {
            avro[format!("connect.{attribute}")] = value.clone();
        }
    }
    if !name.is_empty() {
        avro["connect.name"] = legal_name(name).into();
    }
    match name {
        connect::DECIMAL => avro["logicalType"] = "decimal".into(),
        connect::TIMESTAMP => avro["logicalType"] = "timestamp-millis".into(),
        connect::UUID => avro["logicalType"] = "uuid".into(),
        _ => {}
    }
    if avro.as_object().is_some_and(|it| it.len() == 1) { avro["type"].take() } else { avro }
}

fn field(namespace: &str, schema: &Value) -> Value {
    let mut field = json!({ "name": schema["field"], "type": within(namespace, schema) });
    if schema["optional"] == true {
        field["default"] = schema["default"].clone();
    }
    field
}

/// As Debezium's `schema.name.adjustment.mode=avro` spells a topic's name.
fn legal_name(name: &str) -> String {
    let legal_part = |part: &str| {
        let is_legal_start = part.starts_with(|first: char| !first.is_ascii_digit());
        let part = part.replace(|it: char| !it.is_ascii_alphanumeric(), "_");
        if is_legal_start { part } else { format!("_{part}") }
    };
    Vec::from_iter(name.split('.').map(legal_part)).join(".")
}

/// Whether a datum of one schema is a datum of the other, with the same meaning. Converters and registries differ in the
/// names of records, in the order of attributes, and in those that they add.
pub fn has_same_layout(one: &Value, other: &Value) -> bool {
    layout(one) == layout(other)
}

fn layout(schema: &Value) -> Value {
    let Value::Object(attributes) = schema else {
        return schema
            .as_array()
            .map_or_else(|| json!({ "type": schema }), |it| it.iter().map(layout).collect());
    };
    let kept = attributes.iter().filter_map(|(name, value)| {
        let value = match name.as_str() {
            "type" | "logicalType" | "scale" | "precision" => value.clone(),
            "items" => layout(value),
            "fields" => value.as_array()?.iter().map(|it| json!([it["name"], layout(&it["type"])])).collect(),
            _ => return None,
        };
        Some((name.clone(), value))
    });
    Map::from_iter(kept).into()
}
