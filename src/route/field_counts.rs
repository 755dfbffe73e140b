//! Which fields some documents have, and how the paths of rules fare against them.

use std::collections::{BTreeMap, BTreeSet};

use super::spelling::{fold_case, resembles};
use super::{FieldPath, FieldUse};
use crate::raw::{Document, MAX_DEPTH, Value};

/// Documents that use data as names can have any number of paths, and of any length.
const MAX_PATHS: usize = 50_000;
const MAX_PATH_BYTES: usize = 1000;

#[derive(Default)]
pub struct FieldCounts {
    documents: usize,
    /// How many of the documents have each dotted path. As in a rule, a path passes through arrays.
    paths: BTreeMap<String, usize>,
}

impl FieldCounts {
    pub fn of<'a>(documents: impl Iterator<Item = Document<'a>>) -> Self {
        let mut counts = Self::default();
        for document in documents {
            let mut paths = BTreeSet::new();
            gather("", document.into(), 0, &mut paths);
            counts.documents += 1;
            for path in paths {
                if counts.paths.len() < MAX_PATHS || counts.paths.contains_key(&path) {
                    *counts.paths.entry(path).or_default() += 1;
                }
            }
        }
        counts
    }

    pub fn documents(&self) -> usize {
        self.documents
    }

    /// Each spelling of `path` that the rule takes for it, with the number of documents that have it.
    pub fn matching(&self, field_use: FieldUse, path: &FieldPath) -> impl Iterator<Item = (&str, usize)> {
        let folded = fold_case(path.as_str().as_bytes());
        let is_match = move |found: &str| match field_use {
            FieldUse::Drop | FieldUse::Hash => fold_case(found.as_bytes()) == folded,
            _ => found == path.as_str(),
        };
        self.paths
            .iter()
            .map(|(found, &count)| (found.as_str(), count))
            .filter(move |(found, _)| is_match(found))
    }

    /// The paths that `path` may have been meant for: spelt a little otherwise, or at another depth.
    pub fn near(&self, path: &FieldPath) -> impl Iterator<Item = &str> {
        self.paths.keys().map(String::as_str).filter(move |found| {
            let mut from_the_end = found.rsplit('.').zip(path.as_str().rsplit('.'));
            resembles(found, path.as_str()) || from_the_end.all(|(one, other)| resembles(one, other))
        })
    }
}

/// `prefix` is empty or ends in a dot.
fn gather(prefix: &str, value: Value<'_>, depth: usize, paths: &mut BTreeSet<String>) {
    if depth == MAX_DEPTH {
        return;
    }
    for (_, element) in value.as_array().into_iter().flat_map(Document::fields).flatten() {
        gather(prefix, element, depth + 1, paths);
    }
    for (name, value) in value.as_document().into_iter().flat_map(Document::fields).flatten() {
        if paths.len() < MAX_PATHS && prefix.len() + name.len() <= MAX_PATH_BYTES {
            let path = format!("{prefix}{}", String::from_utf8_lossy(name));
            gather(&format!("{path}."), value, depth + 1, paths);
            paths.insert(path);
        }
    }
}
