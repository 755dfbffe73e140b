//! A row's schema as Kafka Connect and Avro describe it.

use serde_json::{Value, json};

use super::column::{Column, ColumnType, DELETED, ID, NAMESPACE, REST, VERSION};
use super::schema::RowSchema;
use crate::format::avro;
use crate::format::connect::{self, logical_field, plain_field};

/// With these attributes, the schema in a registry says all that the stored one does.
const PATH_ATTRIBUTE: &str = "optail.path";
const IDS_ATTRIBUTE: &str = "optail.ids";

/// `_id` is null in the row that stands for a drop, which only stdout has.
pub fn connect_schema(schema: &RowSchema, topic: &str, is_for_stdout: bool, has_namespace: bool) -> Value {
    let mut fields = vec![plain_field(ID, "string", is_for_stdout)];
    fields.extend(schema.columns.iter().map(|column| field(&column.name(), column.kind)));
    fields.push(field(REST, ColumnType::Json));
    fields.extend([plain_field(VERSION, "string", false), plain_field(DELETED, "boolean", false)]);
    fields.extend(has_namespace.then(|| plain_field(NAMESPACE, "string", false)));
    connect::record(&format!("{topic}.Value"), &fields)
}

pub fn avro_schema(schema: &RowSchema, topic: &str) -> Value {
    let mut avro = avro::from_connect(&connect_schema(schema, topic, false, false));
    avro["fields"][0][IDS_ATTRIBUTE] = json!(schema.ids);
    for (place, column) in schema.columns.iter().enumerate().filter(|(_, it)| it.path.contains('.')) {
        avro["fields"][place + 1][PATH_ATTRIBUTE] = column.path.as_str().into();
    }
    avro
}

/// `None` unless it is the schema of rows.
pub fn from_avro_schema(avro: &Value) -> Option<RowSchema> {
    let [id, fields @ .., _, _, _] = &avro["fields"].as_array()?[..] else { return None };
    let column = |field: &Value| {
        let path = field.get(PATH_ATTRIBUTE).unwrap_or(&field["name"]).as_str()?.to_owned();
        Some(Column { path, kind: type_in_avro(&field["type"][1])? })
    };
    let mut schema =
        RowSchema { ids: serde_json::from_value(id[IDS_ATTRIBUTE].clone()).ok()?, columns: Vec::new() };
    schema.extend(&fields.iter().map(column).collect::<Option<Vec<_>>>()?);
    avro::has_same_layout(avro, &avro_schema(&schema, "")).then_some(schema)
}

fn field(name: &str, kind: ColumnType) -> Value {
    match kind {
        ColumnType::String => plain_field(name, "string", true),
        ColumnType::Boolean => plain_field(name, "boolean", true),
        ColumnType::Int => plain_field(name, "int32", true),
        ColumnType::Long => plain_field(name, "int64", true),
        ColumnType::Double => plain_field(name, "double", true),
        ColumnType::Bytes => plain_field(name, "bytes", true),
        ColumnType::Timestamp => logical_field(name, "int64", connect::TIMESTAMP),
        ColumnType::Uuid => logical_field(name, "string", connect::UUID),
        ColumnType::Json => logical_field(name, "string", connect::JSON),
        ColumnType::Decimal { precision, scale } => {
            let mut field = logical_field(name, "bytes", connect::DECIMAL);
            field["parameters"] =
                json!({ connect::SCALE: scale.to_string(), connect::PRECISION: precision.to_string() });
            field
        }
    }
}

fn type_in_avro(avro: &Value) -> Option<ColumnType> {
    match avro["connect.name"].as_str() {
        Some(connect::TIMESTAMP) => Some(ColumnType::Timestamp),
        Some(connect::UUID) => Some(ColumnType::Uuid),
        Some(connect::JSON) => Some(ColumnType::Json),
        Some(connect::DECIMAL) => format!("decimal({},{})", avro["precision"], avro["scale"]).parse().ok(),
        _ => avro.get("type").unwrap_or(avro).as_str()?.parse().ok(),
    }
}
