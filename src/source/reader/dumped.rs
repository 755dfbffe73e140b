//! In a replay, the documents that `$out` and its like wrote come from the dump, as there is no server to snapshot.

use bytes::Bytes;

use super::temporary::Contents;
use crate::code::Code;
use crate::event::{EventBatch, EventId, Namespace, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::snapshot::{Marker, document_batch, marker_batch};
use crate::source::item::Gap;
use crate::state::CollectionSnapshot;

/// They are published as snapshot events at the time of the rename that gave them their name.
pub struct DumpedDocuments {
    snapshot: CollectionSnapshot,
    time: Timestamp,
    /// `None` once all have been read.
    contents: Option<Contents>,
    has_markers: bool,
    has_begun: bool,
}

impl DumpedDocuments {
    /// Without `contents`, the dump does not show all of the documents.
    pub fn new(
        rename: EventId,
        target: Namespace<'_>,
        contents: Option<Contents>,
        has_markers: bool,
    ) -> Result<Self, Box<Gap>> {
        if contents.is_none() {
            let skipped =
                format!("the documents that a command such as $out put into {target} at {}", rename.ts);
            let cause = format!("history is lost: the dump does not show all of {skipped}");
            let failure =
                Failure::new(Code::HistoryLost, Severity::Gap, cause, "give a dump that begins earlier");
            let failure = failure.with_ns(target.full_name());
            return Err(Box::new(Gap { failure, skipped, resume_at: None }));
        }
        let snapshot = CollectionSnapshot::unplanned(rename.index, target.full_name());
        Ok(Self { snapshot, time: rename.ts, contents, has_markers, has_begun: false })
    }

    pub fn next_batch(&mut self) -> Result<Option<EventBatch>> {
        let Some(contents) = &mut self.contents else { return Ok(None) };
        if !std::mem::replace(&mut self.has_begun, true) && self.has_markers {
            return Ok(Some(marker_batch(&self.snapshot, self.time, Marker::Begin)));
        }
        let documents = contents.next_batch()?;
        if documents.is_empty() {
            self.contents = None;
            return Ok(self.has_markers.then(|| marker_batch(&self.snapshot, self.time, Marker::End)));
        }
        document_batch(&self.snapshot, self.time, documents.into_iter().map(Bytes::from)).map(Some)
    }
}
