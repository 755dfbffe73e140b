//! A change of shard key can move a document from ahead of a scan to behind it. The scan would miss such a document, so
//! it is reread by its `_id`.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Id, Key};
use crate::event::{Change, DocumentKey};

/// The limit for the ids of one snapshot. Beyond it, the collection is read again from its start.
pub(super) const MAX_BYTES: usize = 256 << 10;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "BTreeSet<Id>", into = "BTreeSet<Id>")]
pub(super) struct RereadIds {
    /// Each batch has its own clone of the checkpoint, and the clones share this set until it changes.
    ids: Arc<BTreeSet<Id>>,
    bytes: usize,
}

impl RereadIds {
    /// Notes the document's id if the change may move it within `index`, which the scan follows and which begins with
    /// `shard_key`. Returns false if there are too many ids to keep.
    pub fn note(&mut self, change: &Change<'_>, index: &Key, shard_key: &Key) -> bool {
        let id = change.key().and_then(DocumentKey::id).filter(|_| may_reorder(change, index, shard_key));
        if let Some(id) = id.map(Id::new).filter(|id| !self.ids.contains(id)) {
            self.bytes += id.bytes().len();
            Arc::make_mut(&mut self.ids).insert(id);
        }
        self.bytes <= MAX_BYTES
    }

    pub fn remove(&mut self, read: &[Id]) {
        let ids = Arc::make_mut(&mut self.ids);
        self.bytes -= read.iter().filter(|id| ids.remove(id)).map(|id| id.bytes().len()).sum::<usize>();
    }

    pub fn ids(&self) -> &BTreeSet<Id> {
        &self.ids
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl From<BTreeSet<Id>> for RereadIds {
    fn from(ids: BTreeSet<Id>) -> Self {
        Self { bytes: ids.iter().map(|id| id.bytes().len()).sum(), ids: Arc::new(ids) }
    }
}

impl From<RereadIds> for BTreeSet<Id> {
    fn from(reread: RereadIds) -> Self {
        Arc::unwrap_or_clone(reread.ids)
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
