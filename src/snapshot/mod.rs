//! Carries out the snapshots that a checkpoint holds: lists collections, plans their scans, reads them page by page,
//! and returns the pages as batches of events. What is stored of them is in `state/snapshot/`.

mod catalog_change;
mod collections;
mod events;
mod jobs;
mod page_size;
mod planner;
mod rate_limit;
mod reader;
mod requests;
mod retry;
mod scan;
mod snapshotter;

pub use self::catalog_change::{apply_catalog_change, note_key_changes};
pub use self::collections::{Collections, FoundDocuments, Page, ScanError, ScanOptions, Scanner};
pub use self::events::{Marker, document_batch, documents_as_events, drop_batch, marker_batch};
pub use self::jobs::reason_to_skip;
pub use self::page_size::PageSizer;
pub use self::rate_limit::RateLimiter;
pub use self::requests::{SnapshotRequest, check_request, log_request};
pub use self::retry::MAX_LAG_SECONDS;
pub use self::scan::{LiveCollections, list_committed, list_uncommitted};
pub use self::snapshotter::Snapshotter;

// For the models in the simulator.
#[cfg(test)]
pub use self::collections::{Listing, ScanPlan, Unavailable};
