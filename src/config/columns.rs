//! A rule's `columns` and `flatten`.

use toml::Value;

use super::keys::{InvalidValue, dotted_entries};
use crate::format::row::{Column, ColumnType, ID, MAX_COLUMNS, RowSchema};

const LEGAL_NAMES: &str = "a column's name has up to 63 ASCII letters, digits and `_`, does not begin with a digit, and is \
     not one of a row's own or PostgreSQL's, such as _rest or xmin. Such a field stays in _rest";

pub fn columns(table: &Value) -> Result<Vec<Column>, InvalidValue> {
    let wrong_shape = || InvalidValue::wrong_shape(r#"write { total = "decimal(18,2)" }"#);
    let mut schema = RowSchema::default();
    for (path, kind) in dotted_entries(table.as_table().ok_or_else(wrong_shape)?) {
        let kind = kind.as_str().ok_or_else(wrong_shape)?;
        let kind = kind.parse().map_err(|fix: String| {
            InvalidValue::new(format!("cannot give {path:?} the type {kind:?}"), fix)
        })?;
        let fix = match schema.columns.iter().find(|other| other.has_name_of(&path)) {
            _ if path == ID && kind == ColumnType::String => continue,
            _ if path == ID => "remove it: _id is always a string, so that ids of any type fit".to_owned(),
            _ if !Column::is_legal_path(&path) => LEGAL_NAMES.to_owned(),
            Some(other) => format!("keep it or {:?}: their columns would have one name", other.path),
            None if !schema.admits(&path) => format!("give up to {MAX_COLUMNS} columns"),
            None => {
                schema.columns.push(Column { path, kind });
                continue;
            }
        };
        return Err(InvalidValue::new(format!("cannot have {path:?}"), fix));
    }
    Ok(schema.columns)
}

pub fn flattened_path(path: &str) -> Result<String, String> {
    if Column::is_legal_path(&format!("{path}.a")) {
        Ok(path.to_owned())
    } else {
        Err(LEGAL_NAMES.to_owned())
    }
}
