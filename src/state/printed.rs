//! The collections that a stream has printed. Stdout cannot be read back, so after a gap only this list can show that a
//! collection which the consumer still holds has been dropped.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The checkpoint is saved five times a second, with all the names in it.
pub const MAX_PRINTED_COLLECTIONS: usize = 10_000;

/// The sets are shared, because the checkpoint is cloned for every batch.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PrintedCollections {
    /// Those that have had an event since the last gap, and no drop or rename after it.
    current: Arc<BTreeSet<String>>,
    /// Present from a gap to the end of its snapshot: those from before the gap whose snapshot has yet to begin.
    #[serde(skip_serializing_if = "Option::is_none")]
    before_gap: Option<Arc<BTreeSet<String>>>,
}

/// What is left to do when the snapshot after a gap has ended.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct AfterGap {
    pub dropped: Vec<String>,
    /// They were dropped in the gap, and were made again only after the snapshot had listed its collections.
    pub made_again: Vec<String>,
}

impl PrintedCollections {
    pub fn is_unused(&self) -> bool {
        *self == Self::default()
    }

    pub fn follows_gap(&self) -> bool {
        self.before_gap.is_some()
    }

    /// Returns false if the list is full.
    #[inline]
    pub fn note_event(&mut self, name: &str) -> bool {
        self.current.contains(name)
            || (self.current.len() < MAX_PRINTED_COLLECTIONS
                && Arc::make_mut(&mut self.current).insert(name.to_owned()))
    }

    /// The consumer has been told to forget the collection's documents.
    pub fn note_drop(&mut self, name: &str) {
        if self.current.contains(name) {
            Arc::make_mut(&mut self.current).remove(name);
        }
        self.note_snapshot(name);
    }

    /// The markers of a snapshot tell the consumer which of the collection's documents are left.
    pub fn note_snapshot(&mut self, name: &str) {
        if let Some(before_gap) = self.before_gap.as_mut().filter(|it| it.contains(name)) {
            Arc::make_mut(before_gap).remove(name);
        }
    }

    pub fn note_gap(&mut self) {
        let current = std::mem::take(&mut self.current);
        Arc::make_mut(self.before_gap.get_or_insert_default()).extend(current.iter().cloned());
    }

    /// The gap counts as open until a call finds nothing that was made again.
    pub fn end_gap(&mut self) -> AfterGap {
        let unconfirmed = self.before_gap.take().map(Arc::unwrap_or_clone).unwrap_or_default();
        let (made_again, dropped): (Vec<_>, _) =
            unconfirmed.into_iter().partition(|name| self.current.contains(name));
        self.before_gap = (!made_again.is_empty()).then(Arc::default);
        AfterGap { dropped, made_again }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_ends_with_the_collections_that_its_snapshot_did_not_meet() {
        let mut printed = PrintedCollections::default();
        ["a.kept", "a.dropped", "a.again", "a.told"]
            .iter()
            .for_each(|name| assert!(printed.note_event(name)));
        printed.note_gap();
        printed.note_snapshot("a.kept");
        printed.note_drop("a.told");
        printed.note_event("a.again");
        let expected = AfterGap { dropped: vec!["a.dropped".into()], made_again: vec!["a.again".into()] };
        assert_eq!((printed.end_gap(), printed.follows_gap()), (expected, true));
        assert_eq!((printed.end_gap(), printed.follows_gap()), (AfterGap::default(), false));
    }
}
