use super::column::Column;

/// What the rules say of one collection's columns.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Shape {
    /// If it is set, other fields get no column unless they are flattened.
    pub columns: Option<Vec<Column>>,
    /// Dotted paths.
    pub flatten: Vec<String>,
}

impl Shape {
    /// Whether the fields of the document at `path` get columns of their own. Flattening `a.b` flattens `a` too.
    pub fn flattens(&self, path: &str) -> bool {
        let is_within =
            |it: &String| it.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
        self.flatten.iter().any(is_within)
    }

    /// Whether the fields directly within `parent` get columns that no rule names. It is empty for the top.
    pub fn infers_within(&self, parent: &str) -> bool {
        if parent.is_empty() { self.columns.is_none() } else { self.flattens(parent) }
    }
}
