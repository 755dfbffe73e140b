//! What a source gives to the pipeline.

use std::collections::HashSet;
use std::rc::Rc;
use std::sync::Arc;

use crate::event::{
    CatalogChange, CollectionId, DocumentKey, EventBatch, GlobalPosition, Namespace, PreImageId, Timestamp,
};
use crate::failure::{Failure, Result};
use crate::oplog::{Migration, ShardChange};
use crate::raw::{DocumentBuf, Value};
use crate::runtime::RoundTrip;
use crate::state::{RemovedPart, ResumePoint};

/// The changes of a deployment in stream order, from one start position. Each session has a source of its own.
///
/// The pipeline calls [`wait`](Self::wait), and then [`read`](Self::read) until that returns `None`. After any failure
/// the source is dropped.
pub trait Source {
    /// Returns when there is something to read. It is cancel safe.
    ///
    /// `goal` is a time that the pipeline needs the watermark to reach soon, even if the deployment is idle.
    async fn wait(&mut self, goal: Option<Timestamp>) -> Result<Ready>;

    /// The next item of those that are ready. No change later than `until` is given. If a change cannot be read, all
    /// that came before it is given first. It is not cancel safe.
    async fn read(&mut self, until: Option<Timestamp>) -> Result<Option<Item>>;

    /// The current documents with these keys, as of `time` or later. Unless `_id` is `unique`, the shard key must
    /// match too.
    async fn look_up(
        &self,
        keys: &[(CollectionId<'_>, DocumentKey<'_>)],
        time: Timestamp,
        unique: bool,
    ) -> Result<Documents>;

    /// The pre-images of changes that were committed by `time`.
    async fn pre_images(&self, ids: &[PreImageId<'_>], time: Timestamp) -> Result<Documents>;

    /// To the servers that lookups and pre-images come from.
    fn round_trip(&self) -> RoundTrip;

    /// The cross-shard transactions that have been prepared, and that the stream has not published whole.
    fn open_transactions(&self) -> OpenTransactions;

    /// The [hashes](crate::event::document_hash) of the documents that a cross-shard transaction may have changed by the
    /// watermark, though its events come later. It need name only those that have been `read` as of the watermark.
    async fn unsettled_documents<'a>(&mut self, read: impl ReadDocuments<'a>) -> Result<HashSet<u64>>;
}

/// The collection and the `_id` of each document.
pub trait ReadDocuments<'a>: Iterator<Item = (Namespace<'a>, Value<'a>)> {}

impl<'a, T: Iterator<Item = (Namespace<'a>, Value<'a>)>> ReadDocuments<'a> for T {}

/// One for each document that was asked for, if the server has it. `None` if together they are too large for a reply.
pub type Documents = Option<Vec<Option<Rc<DocumentBuf>>>>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ready {
    /// The items end at this watermark, and no backlog lies behind them. So a snapshot may start to read as of it.
    UpTo(Timestamp),
    /// A part of a backlog, or an item that is no change.
    Other,
    /// Nothing more will come.
    End,
}

pub enum Item {
    Changes(ChangeBatch),
    /// Snapshot events that the source supplies itself, as a dump does for the output of `$out`.
    Documents(EventBatch),
    Gap(Gap),
    /// Documents change shards at this time, which the stream stands just before. Only a pool's task is told.
    Migrations(Timestamp, Vec<Migration>),
    /// A shard is added or removed at this time, which the stream stands just before. The source ends here.
    ShardChange(Timestamp, ShardChange, Vec<RemovedPart>),
    /// The source ends here, and a new one goes on from this point. That may be of another kind.
    Restart(ResumePoint),
}

/// Consecutive changes, with the points to resume from before any of them and after them all.
pub struct ChangeBatch {
    pub events: EventBatch,
    /// A batch that has one holds nothing but that operation.
    pub catalog_change: Option<CatalogChange>,
    pub start: Arc<ResumePoint>,
    pub end: Arc<ResumePoint>,
    /// Set if all changes up to this time have now been given, and none after it.
    pub watermark: Option<Timestamp>,
}

impl ChangeBatch {
    /// Leaves out its changes from this time on.
    pub fn end_before(&mut self, time: Timestamp) {
        self.events.truncate(self.events.events().partition_point(|it| it.event.id.ts < time));
        self.end = Arc::new(self.start.advanced_to(GlobalPosition::before(time)));
    }
}

/// Changes that cannot be had. The source goes on beyond them, if the pipeline accepts that.
pub struct Gap {
    /// Why the stream stops otherwise.
    pub failure: Failure,
    /// What is left out, for the log.
    pub skipped: String,
    /// Set if this source ends here, and a new one must start from that point.
    pub resume_at: Option<ResumePoint>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct OpenTransactions {
    /// When the first of them was prepared.
    pub oldest: Option<Timestamp>,
    /// Whether any has been published from some of its shards only.
    pub is_any_half_published: bool,
}
