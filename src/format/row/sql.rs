//! A row's schema as SQL, in types that both PostgreSQL and DuckDB know.

use super::column::{ColumnType, DELETED, ID, NAMESPACE, REST, VERSION};
use super::schema::RowSchema;

/// The table has the name that Debezium's JDBC sink gives it. No name needs an escape: a topic's has only letters,
/// digits and `._-`, and a column's fewer still.
pub fn create_table(schema: &RowSchema, topic: &str, has_namespace: bool) -> String {
    let mut columns = vec![(ID.to_owned(), "text PRIMARY KEY".to_owned())];
    columns.extend(schema.columns.iter().map(|column| (column.name(), sql_type(column.kind))));
    let own = [(REST, "json"), (VERSION, "text NOT NULL"), (DELETED, "boolean NOT NULL")];
    let own = own.into_iter().chain(has_namespace.then_some((NAMESPACE, "text NOT NULL")));
    columns.extend(own.map(|(name, kind)| (name.to_owned(), kind.to_owned())));
    let lines = Vec::from_iter(columns.iter().map(|(name, kind)| format!("  \"{name}\" {kind}")));
    format!("CREATE TABLE \"{}\" (\n{}\n);", topic.replace('.', "_"), lines.join(",\n"))
}

fn sql_type(kind: ColumnType) -> String {
    let name = match kind {
        ColumnType::String => "text",
        ColumnType::Boolean => "boolean",
        ColumnType::Int => "integer",
        ColumnType::Long => "bigint",
        ColumnType::Double => "double precision",
        ColumnType::Decimal { precision, scale } => return format!("numeric({precision},{scale})"),
        ColumnType::Timestamp => "timestamp",
        ColumnType::Uuid => "uuid",
        ColumnType::Bytes => "bytea",
        // PostgreSQL's `jsonb` refuses a zero byte in a string, and `json` does not.
        ColumnType::Json => "json",
    };
    name.to_owned()
}
