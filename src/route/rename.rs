//! Publishes fields under other names.
//!
//! Invariant: no two stored paths are published as one, and what a path is published as depends on its text alone. So a
//! renamed update applies to a renamed document, though an update does not show which other fields its document has. That
//! is why a stored field that has another's new name always makes way, by gaining a `_` at its end.
//!
//! As for redaction, a name with dots counts as the path that it spells, and a path passes through arrays.

use std::cell::Cell;
use std::collections::HashMap;

use super::FieldPath;
use crate::raw::{Document, DocumentBuf, MAX_DEPTH, Malformed, Value};

/// The field at a path gets another name, and stays where it is.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Rename {
    pub path: FieldPath,
    pub name: String,
}

impl Rename {
    /// Whether the two cannot both apply. New names that differ only in a final `_` would take each other's way out.
    pub fn clashes_with(&self, other: &Self) -> bool {
        self.path == other.path
            || (self.path.parent() == other.path.parent()
                && self.name.trim_end_matches('_') == other.name.trim_end_matches('_'))
    }
}

/// The renames within one document, as a tree of stored names.
#[derive(Default)]
pub struct Renaming {
    new_names: HashMap<Vec<u8>, Vec<u8>>,
    /// The new names that a stored field may have too, and keep.
    taken: Vec<Vec<u8>>,
    within: HashMap<Vec<u8>, Renaming>,
}

/// A place in a document, and the renames that apply there.
#[derive(Clone, Copy)]
pub struct Place<'r> {
    renaming: Option<&'r Renaming>,
    depth: usize,
    /// Set once a stored field has had to make way.
    has_clash: &'r Cell<bool>,
}

impl Renaming {
    /// Of two that clash, the later applies. `None` if there are none.
    pub fn new<'a>(renames: impl DoubleEndedIterator<Item = &'a Rename>) -> Option<Self> {
        let mut chosen = Vec::<&Rename>::new();
        for rename in renames.rev() {
            if !chosen.iter().any(|later| later.clashes_with(rename)) {
                chosen.push(rename);
            }
        }
        let mut top = Self::default();
        for Rename { path, name } in &chosen {
            let parents = path.parent().into_iter().flat_map(|parent| parent.split('.'));
            let parent = parents.fold(&mut top, |outer, name| outer.within.entry(name.into()).or_default());
            parent.new_names.insert(path.last_name().into(), name.as_bytes().into());
            if !chosen.iter().any(|it| it.path.parent() == path.parent() && it.path.last_name() == name) {
                parent.taken.push(name.as_bytes().into());
            }
        }
        (!chosen.is_empty()).then_some(top)
    }

    pub fn top<'r>(&'r self, has_clash: &'r Cell<bool>) -> Place<'r> {
        Place { renaming: Some(self), depth: 0, has_clash }
    }

    pub fn document(&self, document: Document<'_>) -> Result<DocumentBuf, Malformed> {
        self.top(&Cell::default()).fields(document)
    }

    /// The dotted path under which a stored one is published.
    pub fn published_path(&self, stored: &str) -> String {
        String::from_utf8_lossy(&self.top(&Cell::default()).field(stored.as_bytes()).0).into_owned()
    }

    /// The stored path that is published under this one. A name that nothing is published under is left as it is.
    pub fn stored_path(&self, published: &str) -> String {
        let mut renaming = Some(self);
        let stored = published.split('.').map(|name| {
            let stored = renaming.map_or(name.as_bytes(), |it| it.stored_name(name.as_bytes()));
            renaming = renaming.and_then(|it| it.within.get(stored));
            String::from_utf8_lossy(stored)
        });
        Vec::from_iter(stored).join(".")
    }

    /// A collection's validator, with the `properties` of its `$jsonSchema` under their published names.
    pub fn validator(&self, validator: Document<'_>) -> DocumentBuf {
        self.top(&Cell::default()).schema(validator, false)
    }

    fn stored_name<'a>(&'a self, published: &'a [u8]) -> &'a [u8] {
        let renamed = self.new_names.iter().find(|(_, new)| *new == published).map(|(stored, _)| &stored[..]);
        renamed.or(published.strip_suffix(b"_").filter(|stored| self.makes_way(stored))).unwrap_or(published)
    }

    fn makes_way(&self, stored: &[u8]) -> bool {
        let is_way_out = |taken: &Vec<u8>| {
            stored.strip_prefix(&taken[..]).is_some_and(|rest| rest.iter().all(|&byte| byte == b'_'))
        };
        self.taken.iter().any(is_way_out)
    }
}

impl Place<'_> {
    /// The published name of a field here, and the place within that field.
    pub fn field(mut self, name: &[u8]) -> (Vec<u8>, Self) {
        let mut published = Vec::with_capacity(name.len());
        for step in name.split(|&byte| byte == b'.') {
            let is_index = self.depth > 0 && !step.is_empty() && step.iter().all(u8::is_ascii_digit);
            let renaming = self.renaming.filter(|_| !is_index);
            let new_name = renaming.and_then(|it| it.new_names.get(step));
            published.extend_from_slice(new_name.map_or(step, Vec::as_slice));
            if let Some(renaming) = renaming {
                if new_name.is_none() && renaming.makes_way(step) {
                    published.push(b'_');
                    self.has_clash.set(true);
                }
                self.renaming = renaming.within.get(step);
            }
            published.push(b'.');
            self.depth += 1;
        }
        published.pop();
        (published, self)
    }

    pub fn fields(self, document: Document<'_>) -> Result<DocumentBuf, Malformed> {
        let mut renamed = DocumentBuf::default();
        for field in document.fields() {
            let (name, value) = field?;
            let (name, place) = self.field(name);
            place.push(&mut renamed, &name, value)?;
        }
        Ok(renamed)
    }

    /// Adds the value that stands at this place, with the fields within it renamed.
    pub fn push(self, out: &mut DocumentBuf, name: &[u8], value: Value<'_>) -> Result<(), Malformed> {
        match (value.as_document(), value.as_array()) {
            _ if self.renaming.is_none() => out.push(name, value),
            _ if self.depth > MAX_DEPTH => return Err(Malformed::Depth),
            (Some(document), _) => out.push(name, self.fields(document)?.view().into()),
            (_, Some(elements)) => out.push(name, Value::array(self.fields(elements)?.view())),
            _ => out.push(name, value),
        }
        Ok(())
    }

    /// The names in `schema` are either those of fields, or keywords.
    fn schema(self, schema: Document<'_>, names_are_fields: bool) -> DocumentBuf {
        let mut renamed = DocumentBuf::default();
        for (name, value) in schema.fields().flatten() {
            let (name, place) = if names_are_fields { self.field(name) } else { (name.to_vec(), self) };
            let within = |inner| place.schema(inner, !names_are_fields && name == b"properties");
            match (value.as_document(), value.as_array()) {
                (Some(inner), _) => renamed.push(&name, within(inner).view().into()),
                (_, Some(inner)) => renamed.push(&name, Value::array(within(inner).view())),
                _ => renamed.push(&name, value),
            }
        }
        renamed
    }
}
