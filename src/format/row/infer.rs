//! Chooses the columns that a schema gains: those of the rules, then those of the validator, then those that documents
//! call for.
//!
//! A column keeps its type for good, so the type is the widest that the values at hand suggest. Drivers write 3 as an
//! integer and 3.5 as a double, in the same field, so a 32-bit integer gets a `double` column.

use super::cell::{GENERIC_SUBTYPE, MAX_EXACT_INTEGER, UUID_SUBTYPE, decimal, whole};
use super::column::{Column, ColumnType, ID};
use super::decimal::{MAX_PRECISION, USUAL_SCALE};
use super::id::IdStyle;
use super::layout::Layout;
use super::schema::RowSchema;
use super::shape::Shape;
use super::validator;
use crate::raw::{Decoded, Document, Kind, Value};

/// A field's first value decides between text, numbers and so on, unless another kind has this many values more.
const CLEAR_LEAD: usize = 3;

pub struct Inference<'a> {
    pub shape: &'a Shape,
    /// Whether the rules hide the field at a path.
    pub hides: &'a dyn Fn(&str) -> bool,
    /// Whether the rules replace its values by hashes.
    pub hashes: &'a dyn Fn(&str) -> bool,
}

impl Inference<'_> {
    /// Whether the document, before or after redaction, has a field that the schema could gain a column for.
    #[inline]
    pub fn wants_column(&self, schema: &RowSchema, layout: &Layout, document: Document<'_>) -> bool {
        let mut is_wanted = false;
        layout.visit_fields_without_column(document, &mut |path, value| {
            is_wanted =
                is_wanted || (type_of(value).is_some() && !(self.hides)(&path) && schema.admits(&path));
        });
        is_wanted
    }

    /// The `stored` schema with all that it gains. The `documents` must be redacted. `first_id` is for a new schema
    /// that has no document to go by.
    pub fn extend(
        &self,
        stored: Option<&RowSchema>,
        validator: Option<Document<'_>>,
        first_id: Option<Value<'_>>,
        documents: &[Document<'_>],
    ) -> RowSchema {
        let ids = || {
            let ids = documents
                .iter()
                .filter_map(|it| it.at(ID.as_bytes()))
                .chain(first_id.filter(|_| documents.is_empty()));
            validator.and_then(validator::id_style_of).unwrap_or_else(|| IdStyle::of_most(ids))
        };
        let mut schema = stored.cloned().unwrap_or_else(|| RowSchema { ids: ids(), columns: Vec::new() });
        let mut described = validator.map(|it| validator::columns_of(it, self.shape)).unwrap_or_default();
        for column in described.iter_mut().filter(|it| it.kind != ColumnType::Json && (self.hashes)(&it.path))
        {
            column.kind = ColumnType::String;
        }
        let declared = self.shape.columns.iter().flatten();
        schema.extend(declared.chain(&described).filter(|column| !(self.hides)(&column.path)));

        let (layout, known) = (Layout::new(&schema, self.shape), schema.columns.len());
        let mut values = Vec::<Vec<Value<'_>>>::new();
        for &document in documents {
            layout.visit_fields_without_column(document, &mut |path, value| {
                if let Some(kind) = type_of(value).filter(|_| schema.admits(&path)) {
                    schema.columns.push(Column { path, kind });
                    values.push(vec![value]);
                } else if let Some(place) = schema.columns[known..].iter().position(|it| it.path == path) {
                    values[place].push(value);
                }
            });
        }
        for (column, values) in schema.columns[known..].iter_mut().zip(values) {
            column.kind = widened(most_common(column.kind, &values), &values);
        }
        schema
    }
}

/// `None` for a value that says nothing of its field, such as null, or that no column but a JSON one could take.
fn type_of(value: Value<'_>) -> Option<ColumnType> {
    Some(match value.decode().ok()? {
        Decoded::String(_) | Decoded::ObjectId(_) => ColumnType::String,
        Decoded::Bool(_) => ColumnType::Boolean,
        Decoded::Int32(_) | Decoded::Double(_) => ColumnType::Double,
        Decoded::Int64(_) => ColumnType::Long,
        Decoded::Decimal(_) => ColumnType::DECIMAL,
        Decoded::Date { .. } => ColumnType::Timestamp,
        Decoded::Binary { subtype: UUID_SUBTYPE, bytes } if bytes.len() == 16 => ColumnType::Uuid,
        Decoded::Binary { subtype: GENERIC_SUBTYPE, .. } => ColumnType::Bytes,
        Decoded::Document(_) | Decoded::Array(_) => ColumnType::Json,
        _ => return None,
    })
}

fn is_numeric(kind: ColumnType) -> bool {
    matches!(kind, ColumnType::Double | ColumnType::Long | ColumnType::DECIMAL)
}

/// `first` is the type of the first of the `values`. All numbers count as one kind.
fn most_common(first: ColumnType, values: &[Value<'_>]) -> ColumnType {
    let mut counts = vec![(first, 0)];
    for kind in values.iter().filter_map(|&value| type_of(value)) {
        match counts.iter_mut().find(|(known, _)| *known == kind || (is_numeric(*known) && is_numeric(kind)))
        {
            Some((_, count)) => *count += 1,
            None => counts.push((kind, 1)),
        }
    }
    let clear_majorities = counts.iter().filter(|(_, count)| *count >= counts[0].1 + CLEAR_LEAD);
    clear_majorities.max_by_key(|(_, count)| count).map_or(first, |&(kind, _)| kind)
}

/// The type that fits the numbers among the `values`, if `first` is that of a number.
fn widened(first: ColumnType, values: &[Value<'_>]) -> ColumnType {
    if !is_numeric(first) {
        return first;
    }
    let numbers = || values.iter().flat_map(|value| value.decode()).filter(|&it| decimal(it).is_some());
    let has_fraction = numbers().any(|number| whole(number).is_none());
    let is_beyond_double =
        |it| matches!(it, Decoded::Int64(number) if number.unsigned_abs() > MAX_EXACT_INTEGER);
    match (has_fraction, numbers().any(is_beyond_double)) {
        _ if values.iter().any(|value| value.kind() == Kind::Decimal) => decimal_for(numbers()),
        (true, true) => decimal_for(numbers()),
        (true, false) => ColumnType::Double,
        (false, true) => ColumnType::Long,
        (false, false) => first,
    }
}

/// The scale nearest to the usual one at which the numbers fit. Where they cannot all fit, the earlier ones do.
fn decimal_for<'a>(numbers: impl Iterator<Item = Decoded<'a>>) -> ColumnType {
    let (mut least, mut most) = (0, u32::from(MAX_PRECISION));
    for (before_point, after_point) in numbers.filter_map(decimal).map(|number| number.size()) {
        let room = u32::from(MAX_PRECISION).checked_sub(before_point);
        if let Some(room) = room.filter(|&room| least.max(after_point) <= most.min(room)) {
            (least, most) = (least.max(after_point), most.min(room));
        }
    }
    ColumnType::Decimal { precision: MAX_PRECISION, scale: u32::from(USUAL_SCALE).clamp(least, most) as u8 }
}
