use std::collections::HashSet;
use std::path::Path;

use super::file::Dump;
use crate::config::Settings;
use crate::event::{Namespace, Timestamp};
use crate::raw::{Document, Value};

/// Finds out which rules and exclusions match a collection in the dump. A replay has no server to list collections on.
pub struct NameCheck<'a> {
    settings: &'a Settings,
    /// The dump's path, until the dump has been read ahead. `None` for a pipe, which cannot be read twice.
    file: Option<&'a Path>,
    seen: HashSet<Vec<u8>>,
}

impl<'a> NameCheck<'a> {
    pub fn new(settings: &'a Settings, file: &'a Path) -> Self {
        Self {
            settings,
            file: Some(file).filter(|file| *file != Path::new("-") && file.is_file()),
            seen: HashSet::new(),
        }
    }

    /// Reads the whole dump ahead only if an event of this batch could otherwise stop the replay.
    pub fn note(&mut self, batch: &[(Timestamp, Vec<u8>)]) {
        let Settings { rules, unmatched, decoder, .. } = self.settings;
        let is_unconfirmed = |name: &Vec<u8>| {
            let namespace = Namespace::parse(name);
            decoder.filter.watches(namespace) && !unmatched.patterns_near(namespace, rules).is_empty()
        };
        let has_unconfirmed = self.note_names(batch).iter().any(is_unconfirmed);
        // Damage ends the reading ahead. The replay reports it, after it has published what comes before.
        let Some(Ok(mut dump)) = self.file.take_if(|_| has_unconfirmed).map(Dump::open) else { return };
        while !unmatched.is_empty()
            && let Some(batch) = dump.next_batch().ok().filter(|batch| !batch.is_empty())
        {
            self.note_names(&batch);
        }
    }

    /// Returns the collection names that no earlier batch had.
    fn note_names(&mut self, batch: &[(Timestamp, Vec<u8>)]) -> Vec<Vec<u8>> {
        let (unmatched, mut new) = (&self.settings.unmatched, Vec::new());
        if unmatched.is_empty() {
            return new;
        }
        for entry in batch.iter().flat_map(|(_, bytes)| Document::new(bytes)) {
            let parts = entry.at(b"o.applyOps").and_then(Value::as_array);
            let parts = parts.into_iter().flat_map(|parts| parts.fields().flatten());
            let operations = parts.filter_map(|(_, part)| part.as_document()).chain([entry]);
            new.extend(operations.filter_map(collection_of).filter(|name| self.seen.insert(name.clone())));
        }
        for name in &new {
            unmatched.note(Namespace::parse(name));
        }
        new
    }
}

/// The full name of the collection that an operation writes to, creates, or gives a new name.
fn collection_of(operation: Document<'_>) -> Option<Vec<u8>> {
    let text = |path: &[u8]| operation.at(path).and_then(Value::as_text);
    let namespace = text(b"ns")?;
    let Some(database) = namespace.strip_suffix(b".$cmd") else { return Some(namespace.to_vec()) };
    let created = text(b"o.create").map(|name| [database, b".", name].concat());
    created.or_else(|| text(b"o.to").map(<[u8]>::to_vec))
}
