//! In a replay, the documents that `$out` and its like wrote come from the dump, as there is no server to copy from.

use super::Reader;
use crate::code::Code;
use crate::dump::{Arrival, Contents};
use crate::event::{Change, EventId, Namespace};
use crate::failure::{Failure, Result, Severity};
use crate::oplog::{Entry, Operation};
use crate::pipeline::copier::events::{publish_documents, publish_marker};
use crate::pipeline::membership::GapPolicy;
use crate::raw::Document;
use crate::snapshot::CollectionCopy;

impl Reader<'_> {
    /// `None` on a live stream.
    #[inline]
    pub(super) fn note_dumped<'e>(&mut self, operation: &Operation<'e>) -> Result<Option<Arrival<'e>>> {
        let filter = &self.settings.decoder.filter;
        self.temporary.as_mut().map_or(Ok(None), |temporary| temporary.note(operation, filter))
    }

    /// A command can have begun before `--from`. Nothing that is unreadable there may stop the replay.
    pub(super) fn note_passed(&mut self, entry: &Entry<'_>) -> Result<()> {
        let mut operations = entry.operations();
        while self.temporary.is_some()
            && let Ok(Some(operation)) = operations.next()
        {
            self.note_dumped(&operation)?;
        }
        Ok(())
    }

    /// Before the rename, which would leave consumers with an empty target.
    pub(super) fn accept_unknown_contents(&mut self, id: EventId, target: Namespace<'_>) -> Result<()> {
        let what = format!("the documents that a command such as $out put into {target} at {}", id.ts);
        let loss = Failure::new(
            Code::HistoryLost,
            Severity::Gap,
            format!("history is lost: the dump does not show all of {what}"),
            "give a dump that begins earlier",
        );
        let policy = GapPolicy { settings: self.settings, progress: self.progress };
        policy.accept(loss, &what, &mut self.outlet.snapshots)
    }

    /// As copies at the time of the rename `id`, which must have been queued.
    pub(super) async fn publish_contents(
        &mut self,
        id: EventId,
        target: Namespace<'_>,
        mut contents: Contents,
    ) -> Result<()> {
        let copy = CollectionCopy::unplanned(id.index, target.full_name());
        let (outlet, markers) = (&mut self.outlet, self.settings.snapshot.markers);
        if markers {
            publish_marker(outlet, &copy, id.ts, Change::SnapshotBegin).await?;
        }
        while let batch @ [_, ..] = contents.next_batch()?.as_slice() {
            let documents = batch.iter().map(|bytes| Document::new(bytes));
            let published = publish_documents(outlet, &copy, id.ts, documents).await;
            // The checkpoint does not move between these batches, so a flush would hold them back.
            outlet.commit().await;
            published?;
        }
        if markers {
            publish_marker(outlet, &copy, id.ts, Change::SnapshotEnd).await?;
            outlet.commit().await;
        }
        Ok(())
    }
}
