//! The snapshot of one collection, while it runs.

use serde::{Deserialize, Serialize};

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
    /// Its scan in natural order could not be finished.
    pub fell_back: bool,
    /// Of its job, until the scan takes it over. A copy that starts again takes in all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub only: Option<MigratedChunks>,
}

impl CollectionSnapshot {
    pub fn unplanned(number: u32, name: String) -> Self {
        Self { number, name, documents: 0, expected: 0, scan: None, fell_back: false, only: None }
    }

    pub fn namespace(&self) -> Namespace<'_> {
        Namespace::parse(self.name.as_bytes())
    }

    /// Its pattern, if the collection is sharded.
    pub fn shard_key(&self) -> Option<&Key> {
        if let Some(Scan::Sharded(scan)) = &self.scan { Some(&scan.layout.sharding.key) } else { None }
    }

    pub(super) fn start_again(&mut self) {
        (self.scan, self.documents) = (None, 0);
    }
}
