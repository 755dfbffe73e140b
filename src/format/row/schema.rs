//! The schema of one topic's rows.
//!
//! Its JSON is stored in the state directory and in Kafka, and later releases read it.

use serde::{Deserialize, Serialize};

use super::column::Column;
use super::id::IdStyle;

/// A PostgreSQL row must fit a page of 8 KB, and each column can take 24 bytes of it.
pub const MAX_COLUMNS: usize = 300;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RowSchema {
    pub ids: IdStyle,
    /// In the order in which they were added.
    pub columns: Vec<Column>,
}

impl RowSchema {
    /// Whether the field at `path` has no column, and could be given one.
    pub fn admits(&self, path: &str) -> bool {
        self.columns.len() < MAX_COLUMNS
            && Column::is_legal_path(path)
            && !self.columns.iter().any(|column| column.has_name_of(path))
    }

    /// Adds the columns that it admits. The first of two that conflict wins, so all who add the same columns in the same
    /// order come to the same schema.
    pub fn extend<'a>(&mut self, columns: impl IntoIterator<Item = &'a Column>) {
        for column in columns {
            if self.admits(&column.path) {
                self.columns.push(column.clone());
            }
        }
    }

    pub fn only(&self, is_wanted: impl Fn(&Column) -> bool) -> Self {
        Self { ids: self.ids, columns: self.columns.iter().filter(|it| is_wanted(it)).cloned().collect() }
    }

    /// What this would add to `known`. `None` if nothing.
    pub fn additions_to(&self, known: Option<&Self>) -> Option<Self> {
        let Some(known) = known else { return Some(self.clone()) };
        Some(self.only(|column| known.admits(&column.path))).filter(|it| !it.columns.is_empty())
    }
}
