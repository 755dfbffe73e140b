//! The columns that a collection's `$jsonSchema` validator describes.

use super::column::{Column, ColumnType, ID, is_legal_part, path_within};
use super::id::IdStyle;
use super::shape::Shape;
use crate::raw::{Document, Value};

/// In the validator's order. A field whose type it leaves open is not among them.
pub fn columns_of(validator: Document<'_>, shape: &Shape) -> Vec<Column> {
    let mut columns = Vec::new();
    json_schemas(validator).for_each(|schema| add_properties(schema, "", shape, &mut columns));
    columns
}

/// `None` unless the validator names the types of `_id`.
pub fn id_style_of(validator: Document<'_>) -> Option<IdStyle> {
    let of_id =
        json_schemas(validator).find_map(|schema| schema.at(b"properties")?.as_document()?.at(ID.as_bytes()));
    let names = type_names(of_id?.as_document()?);
    Some(if *names.first()? == b"string" { IdStyle::Strings } else { IdStyle::Typed })
}

/// The validator's own, and those under its `$and`.
fn json_schemas(validator: Document<'_>) -> impl Iterator<Item = Document<'_>> {
    let clauses = elements(validator.at(b"$and")).filter_map(Value::as_document);
    [validator].into_iter().chain(clauses).filter_map(|clause| clause.at(b"$jsonSchema")?.as_document())
}

fn add_properties(schema: Document<'_>, parent: &str, shape: &Shape, columns: &mut Vec<Column>) {
    let properties = schema.at(b"properties").and_then(Value::as_document).unwrap_or(Document::EMPTY);
    for (name, property) in properties.fields().flatten().filter(|(name, _)| is_legal_part(name)) {
        let (path, Some(property)) =
            (path_within(parent, &String::from_utf8_lossy(name)), property.as_document())
        else {
            continue;
        };
        if shape.flattens(&path) {
            add_properties(property, &path, shape, columns);
        } else if shape.infers_within(parent) {
            columns.extend(type_of(property).map(|kind| Column { path, kind }));
        }
    }
}

fn type_of(property: Document<'_>) -> Option<ColumnType> {
    let named = |name: &[u8]| match name {
        b"string" | b"objectId" => Some(ColumnType::String),
        b"bool" | b"boolean" => Some(ColumnType::Boolean),
        b"int" | b"long" => Some(ColumnType::Long),
        b"double" => Some(ColumnType::Double),
        b"decimal" => Some(ColumnType::DECIMAL),
        b"date" => Some(ColumnType::Timestamp),
        b"object" | b"array" => Some(ColumnType::Json),
        // Only a value shows whether a `number` is a decimal, and whether `binData` is a UUID.
        _ => None,
    };
    let kinds: Vec<_> = type_names(property).into_iter().map(named).collect::<Option<_>>()?;
    let only_texts = || {
        let mut allowed = elements(property.at(b"enum")).filter(|&it| it != Value::NULL).peekable();
        (allowed.peek().is_some() && allowed.all(|it| it.as_text().is_some())).then_some(ColumnType::String)
    };
    kinds.into_iter().reduce(common_type).or_else(only_texts)
}

fn common_type(one: ColumnType, other: ColumnType) -> ColumnType {
    const NUMBERS: [ColumnType; 3] = [ColumnType::Long, ColumnType::Double, ColumnType::DECIMAL];
    match [one, other].map(|kind| NUMBERS.iter().position(|&number| number == kind)) {
        [Some(one), Some(other)] => NUMBERS[one.max(other)],
        _ if one == other => one,
        _ => ColumnType::Json,
    }
}

/// Without `null`, which every column takes.
fn type_names(property: Document<'_>) -> Vec<&[u8]> {
    let names = property.at(b"bsonType").or_else(|| property.at(b"type"));
    names
        .into_iter()
        .chain(elements(names))
        .filter_map(Value::as_text)
        .filter(|&name| name != b"null")
        .collect()
}

fn elements(array: Option<Value<'_>>) -> impl Iterator<Item = Value<'_>> {
    array.and_then(Value::as_array).unwrap_or(Document::EMPTY).fields().flatten().map(|(_, value)| value)
}
