//! The snapshot of one collection, while it runs.

use serde::{Deserialize, Serialize};

use super::job::SnapshotPurpose;
use super::key::Key;
use super::migrated::MigratedChunks;
use super::scan::Scan;
use crate::event::Namespace;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CollectionSnapshot {
    pub number: u32,
    pub name: String,
    #[serde(rename = "copied")]
    pub documents: u64,
    /// The server's count when the scan was planned.
    pub expected: u64,
    /// `None` until it is planned.
    pub scan: Option<Scan>,
    /// The scan in natural order could not be finished, so the next plan must use ranges.
    pub fell_back: bool,
    /// The job's limit to migrated chunks, until the planned scan takes it over. A snapshot that starts again reads all
    /// chunks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<MigratedChunks>,
    #[serde(default, skip_serializing_if = "SnapshotPurpose::is_default")]
    pub purpose: SnapshotPurpose,
}

impl CollectionSnapshot {
    pub fn unplanned(number: u32, name: String) -> Self {
        let purpose = SnapshotPurpose::Whole;
        Self { number, name, documents: 0, expected: 0, scan: None, fell_back: false, only: None, purpose }
    }

    pub fn namespace(&self) -> Namespace<'_> {
        Namespace::parse(self.name.as_bytes())
    }

    /// The shard key pattern, if the collection is sharded.
    pub fn shard_key(&self) -> Option<&Key> {
        self.scan.as_ref()?.shard_key()
    }

    pub(super) fn start_again(&mut self) {
        (self.scan, self.documents) = (None, 0);
    }
}
