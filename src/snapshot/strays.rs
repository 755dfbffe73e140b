//! A change of its shard key can carry a document from ahead of a scan to behind it. Such documents are read one by one.

use serde::{Deserialize, Serialize};

use super::{Id, Key};
use crate::event::{Change, DocumentKey};

/// They are in every checkpoint.
const MAX_BYTES: usize = 256 << 10;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Strays(pub Vec<Id>);

impl Strays {
    /// `index` is that of the scan, and begins with `shard_key`. Returns false if there are too many to keep.
    pub fn note(&mut self, change: &Change<'_>, index: &Key, shard_key: &Key) -> bool {
        let Some(id) =
            change.key().and_then(DocumentKey::id).filter(|_| may_reorder(change, index, shard_key))
        else {
            return true;
        };
        if !self.0.iter().any(|stray| stray.value() == id) {
            self.0.push(Id::new(id));
        }
        self.0.iter().map(|stray| stray.document().bytes().len()).sum::<usize>() <= MAX_BYTES
    }
}

fn may_reorder(change: &Change<'_>, index: &Key, shard_key: &Key) -> bool {
    let within = |outer: &[u8], inner: &[u8]| {
        inner.strip_prefix(outer).is_some_and(|rest| matches!(rest, [] | [b'.', ..]))
    };
    let is_indexed = |path| index.names().any(|name| within(name, path) || within(path, name));
    match change {
        Change::Update { description, .. } => {
            description.updated().map(|(path, _)| path).chain(description.removed()).any(is_indexed)
        }
        // The old key has only the shard key's fields, and says nothing of any others in the index.
        Change::Replace { key: DocumentKey::Fields(old), document } => {
            index.document_key(*document).view() != *old || index.names().count() > shard_key.names().count()
        }
        _ => false,
    }
}
