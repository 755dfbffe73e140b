//! Where each field of a document goes: to which column, or to `_rest`.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::cell::Cell;
use super::column::{ColumnType, ID, is_legal_part, path_within};
use super::schema::RowSchema;
use super::shape::Shape;
use crate::raw::{Document, DocumentBuf, Kind, Malformed, Value};

/// A schema's columns, as a tree of the fields that fill them.
pub struct Layout {
    top: Level,
    columns: usize,
}

/// The known fields of a document, or of one within it.
#[derive(Default)]
struct Level {
    path: String,
    /// Whether its other fields are to get columns too.
    infers: bool,
    fields: Vec<Field>,
    by_name: HashMap<Vec<u8>, usize>,
}

/// A field can fill a column and be flattened too, as when a rule flattens it after it has got a JSON column.
#[derive(Default)]
struct Field {
    name: Vec<u8>,
    is_id: bool,
    /// Its place in the schema, and its type.
    column: Option<(usize, ColumnType)>,
    inner: Option<Level>,
}

/// A document's values, by where they go.
pub struct Placed<'a> {
    /// One for each column.
    pub cells: Vec<Option<Cell<'a>>>,
    pub rest: Option<Rest>,
}

/// What fits no column, in the document's own shape.
#[derive(Default)]
pub struct Rest {
    pub document: DocumentBuf,
    pub values: u64,
}

impl Layout {
    pub fn new(schema: &RowSchema, shape: &Shape) -> Self {
        let mut top = Level { infers: shape.infers_within(""), ..Level::default() };
        top.field_at(ID, shape).is_id = true;
        for (place, column) in schema.columns.iter().enumerate() {
            top.field_at(&column.path, shape).column = Some((place, column.kind));
        }
        for path in &shape.flatten {
            top.level_at(path, shape);
        }
        Self { top, columns: schema.columns.len() }
    }

    #[inline]
    pub(super) fn place<'a>(
        &self,
        document: Document<'a>,
        dates: &RangeInclusive<i64>,
    ) -> Result<Placed<'a>, Malformed> {
        let mut cells = vec![None; self.columns];
        let rest = self.top.place(document, dates, &mut cells)?;
        Ok(Placed { cells, rest })
    }

    /// Visits the path and the value of each field that has no column, where the rules leave room for one.
    #[inline]
    pub fn visit_fields_without_column<'a>(
        &self,
        document: Document<'a>,
        visit: &mut impl FnMut(String, Value<'a>),
    ) {
        self.top.visit_fields_without_column(document, visit);
    }
}

impl Level {
    fn field_at(&mut self, path: &str, shape: &Shape) -> &mut Field {
        let (level, name) = match path.rsplit_once('.') {
            Some((parent, name)) => (self.level_at(parent, shape), name.as_bytes()),
            None => (self, path.as_bytes()),
        };
        let place = *level.by_name.entry(name.to_vec()).or_insert_with(|| {
            level.fields.push(Field { name: name.to_vec(), ..Field::default() });
            level.fields.len() - 1
        });
        &mut level.fields[place]
    }

    fn level_at(&mut self, path: &str, shape: &Shape) -> &mut Self {
        let new = || Self { path: path.to_owned(), infers: shape.infers_within(path), ..Self::default() };
        self.field_at(path, shape).inner.get_or_insert_with(new)
    }

    /// Documents mostly have their fields in one order, so `next` is tried first.
    #[inline(always)]
    fn find(&self, name: &[u8], next: &mut usize) -> Option<&Field> {
        let is_next = self.fields.get(*next).is_some_and(|field| field.name == name);
        let place = if is_next { *next } else { *self.by_name.get(name)? };
        *next = place + 1;
        Some(&self.fields[place])
    }

    fn place<'a>(
        &self,
        document: Document<'a>,
        dates: &RangeInclusive<i64>,
        cells: &mut [Option<Cell<'a>>],
    ) -> Result<Option<Rest>, Malformed> {
        let (mut rest, mut next) = (None::<Rest>, 0);
        for field in document.fields() {
            let (name, value) = field?;
            let field = self.find(name, &mut next);
            let mut is_placed = value.kind() == Kind::Null || field.is_some_and(|it| it.is_id);
            // MongoDB stores a name twice if a client sends it so.
            if let Some((place, kind)) =
                field.and_then(|it| it.column).filter(|it| !is_placed && cells[it.0].is_none())
            {
                cells[place] = Cell::of(value, kind, dates)?;
                is_placed = cells[place].is_some();
            }
            let inner = field.and_then(|it| it.inner.as_ref());
            let left_over = match inner.and_then(|level| Some((level, value.as_document()?))) {
                Some((level, inner)) if inner != Document::EMPTY => match level.place(inner, dates, cells)? {
                    None => continue,
                    left_over => left_over,
                },
                _ => None,
            };
            if !is_placed {
                let rest = rest.get_or_insert_default();
                rest.document.push(name, left_over.as_ref().map_or(value, |it| it.document.view().into()));
                rest.values += left_over.map_or(1, |it| it.values);
            }
        }
        Ok(rest)
    }

    /// A malformed document is reported when it is placed.
    fn visit_fields_without_column<'a>(
        &self,
        document: Document<'a>,
        visit: &mut impl FnMut(String, Value<'a>),
    ) {
        let mut next = 0;
        for (name, value) in document.fields().flatten() {
            let field = self.find(name, &mut next);
            match field.and_then(|it| it.inner.as_ref()).filter(|level| level.infers) {
                Some(level) => value
                    .as_document()
                    .into_iter()
                    .for_each(|it| level.visit_fields_without_column(it, visit)),
                None if field.is_some_and(|it| it.is_id || it.column.is_some()) => {}
                None if self.infers && is_legal_part(name) => {
                    visit(path_within(&self.path, &String::from_utf8_lossy(name)), value);
                }
                None => {}
            }
        }
    }
}
