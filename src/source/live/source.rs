use std::collections::HashSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::choice::SourceKind;
use super::sources::Sources;
use crate::code::Code;
use crate::event::{CollectionId, DocumentKey, Position, PreImageId, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::Server;
use crate::runtime::RoundTrip;
use crate::source::change_stream::ChangeStreamSource;
use crate::source::item::{ChangeBatch, Documents, Item, OpenTransactions, ReadDocuments, Ready, Source};
use crate::source::oplog::OplogSource;
use crate::state::ResumePoint;

/// Several times what the fastest stream publishes between two checkpoints. The rest of a backlog is for the new source.
const MOST_EVENTS_BEYOND_CHECKPOINT: usize = 1_000_000;

pub enum EitherSource {
    Oplog(Box<OplogSource<Server>>),
    ChangeStream(Box<ChangeStreamSource>),
}

/// When a source makes way for the other one. It does so at a watermark, where both agree on what has been published.
pub struct Handover {
    /// The earliest such watermark.
    from: Timestamp,
    /// What an earlier run may have published lies before this time, and among the next `events_left`.
    published_by: Timestamp,
    events_left: usize,
    /// Set if that ends a fallback, which lasts at least until then.
    fallback_ends: Option<Instant>,
}

impl Handover {
    pub fn after_restart(from: Timestamp, published_by: Timestamp) -> Self {
        Self { from, published_by, events_left: MOST_EVENTS_BEYOND_CHECKPOINT, fallback_ends: None }
    }

    pub fn ending_fallback(from: Timestamp, fallback_ends: Instant) -> Self {
        Self { from, published_by: from, events_left: 0, fallback_ends: Some(fallback_ends) }
    }

    fn earliest(&self) -> Timestamp {
        if self.events_left > 0 { self.from.max(self.published_by) } else { self.from }
    }
}

pub struct LiveSource {
    source: EitherSource,
    sources: Arc<Sources>,
    handover: Option<Handover>,
    /// Where the last batch ended, if that was at a watermark.
    at_watermark: Option<(Timestamp, Arc<ResumePoint>)>,
    /// Of the first shard, where the last batch ended.
    position: Position,
    /// The other source may yet get past this.
    failure_of_wait: Option<Failure>,
    /// This is reported as it is.
    failure_after_batch: Option<Failure>,
}

macro_rules! either {
    ($either:expr, $source:ident => $call:expr) => {
        match $either {
            EitherSource::Oplog($source) => $call,
            EitherSource::ChangeStream($source) => $call,
        }
    };
}

impl LiveSource {
    pub(super) fn new(
        source: EitherSource,
        sources: Arc<Sources>,
        position: Position,
        handover: Option<Handover>,
    ) -> Self {
        Self {
            source,
            sources,
            handover,
            at_watermark: None,
            position,
            failure_of_wait: None,
            failure_after_batch: None,
        }
    }

    fn is_handover_due(&self) -> bool {
        let watermark = self.at_watermark.as_ref().map(|(watermark, _)| *watermark);
        self.handover.as_ref().is_some_and(|handover| {
            watermark >= Some(handover.earliest())
                && handover.fallback_ends.is_none_or(|end| end <= Instant::now())
        })
    }

    /// A failure that the other source can get past only ends the session.
    async fn unless_fallen_back<T>(&self, outcome: Result<T>) -> Result<T> {
        match outcome {
            Err(failure) => Err(self.sources.change_source_after(self.kind(), failure, self.position).await),
            outcome => outcome,
        }
    }

    /// A change stream that takes over on a cluster starts at the beginning of a time. So if the oplog fails within one,
    /// its events of that time are left to the change stream. They are not if the stream is to stop there.
    async fn leave_unfinished_time(&mut self, batch: &mut ChangeBatch) {
        if let EitherSource::Oplog(oplog) = &mut self.source
            && self.sources.deployment.is_cluster()
            && let Some((time, failure)) = oplog.take_failure()
        {
            let failure = self.sources.change_source_after(SourceKind::Oplog, failure, self.position).await;
            if failure.is_transient() {
                batch.end_before(time);
            }
            self.failure_after_batch = Some(failure);
        }
    }

    fn kind(&self) -> SourceKind {
        match self.source {
            EitherSource::Oplog(_) => SourceKind::Oplog,
            EitherSource::ChangeStream(_) => SourceKind::ChangeStream,
        }
    }
}

impl Source for LiveSource {
    async fn wait(&mut self, goal: Option<Timestamp>) -> Result<Ready> {
        if self.is_handover_due() || self.failure_of_wait.is_some() {
            return Ok(Ready::Other);
        }
        let goal = goal.max(self.handover.as_ref().map(Handover::earliest));
        // The fallback connects to a server, which is not cancel safe. So it is left to the read.
        either!(&mut self.source, source => source.wait(goal).await).or_else(|failure| {
            self.failure_of_wait = Some(failure);
            Ok(Ready::Other)
        })
    }

    async fn read(&mut self, until: Option<Timestamp>) -> Result<Option<Item>> {
        if let Some(failure) = self.failure_after_batch.take() {
            return Err(failure);
        }
        if let Some(failure) = self.failure_of_wait.take() {
            return self.unless_fallen_back(Err(failure)).await;
        }
        if self.is_handover_due()
            && let Some((watermark, point)) = self.at_watermark.take()
        {
            self.sources.note_change();
            if self.handover.take().is_some_and(|handover| handover.fallback_ends.is_some()) {
                self.sources.end_fallback();
            }
            return Ok(Some(Item::Restart(point.at_watermark(watermark))));
        }
        let mut item = match either!(&mut self.source, source => source.read(until).await) {
            // The source that is chosen may still have this history.
            Ok(Some(Item::Gap(gap)))
                if gap.failure.code == Code::HistoryLost && self.kind() != self.sources.choice().kind =>
            {
                Err(gap.failure)
            }
            item => item,
        };
        if let Ok(Some(Item::Changes(batch))) = &mut item {
            self.leave_unfinished_time(batch).await;
            self.position = batch.end.shards[0].position;
            if let Some(handover) = &mut self.handover {
                handover.events_left = handover.events_left.saturating_sub(batch.events.events().len());
            }
            self.at_watermark = batch.watermark.map(|watermark| (watermark, Arc::clone(&batch.end)));
        }
        self.unless_fallen_back(item).await
    }

    async fn look_up(
        &self,
        keys: &[(CollectionId<'_>, DocumentKey<'_>)],
        time: Timestamp,
        unique: bool,
    ) -> Result<Documents> {
        either!(&self.source, source => source.look_up(keys, time, unique).await)
    }

    async fn pre_images(&self, ids: &[PreImageId<'_>], time: Timestamp) -> Result<Documents> {
        self.unless_fallen_back(either!(&self.source, source => source.pre_images(ids, time).await)).await
    }

    fn round_trip(&self) -> RoundTrip {
        either!(&self.source, source => source.round_trip())
    }

    fn open_transactions(&self) -> OpenTransactions {
        either!(&self.source, source => source.open_transactions())
    }

    async fn unsettled_documents<'a>(&mut self, read: impl ReadDocuments<'a>) -> Result<HashSet<u64>> {
        either!(&mut self.source, source => source.unsettled_documents(read).await)
    }
}
