use std::collections::HashSet;
use std::sync::Arc;

use tokio::time::Instant;

use super::sources::Sources;
use crate::event::{CollectionId, DocumentKey, PreImageId, Timestamp};
use crate::failure::{Failure, Result};
use crate::mongo::Server;
use crate::source::change_stream::ChangeStreamSource;
use crate::source::item::{Documents, Item, OpenTransactions, Ready, Source};
use crate::source::oplog::OplogSource;
use crate::state::ResumePoint;

pub enum EitherSource {
    Oplog(Box<OplogSource<Server>>),
    ChangeStream(Box<ChangeStreamSource>),
}

/// When a source makes way for the other one. It does so at a watermark, where both agree on what has been published.
pub struct Handover {
    /// The earliest such watermark.
    pub from: Timestamp,
    /// Set if that ends a fallback, which lasts at least until then.
    pub fallback_ends: Option<Instant>,
}

pub struct LiveSource {
    source: EitherSource,
    sources: Arc<Sources>,
    handover: Option<Handover>,
    /// Where the last batch ended, if that was at a watermark.
    at_watermark: Option<(Timestamp, Arc<ResumePoint>)>,
    /// What the last wait has failed with.
    failure: Option<Failure>,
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
    pub(super) fn new(source: EitherSource, sources: Arc<Sources>, handover: Option<Handover>) -> Self {
        Self { source, sources, handover, at_watermark: None, failure: None }
    }

    fn is_handover_due(&self) -> bool {
        let watermark = self.at_watermark.as_ref().map(|(watermark, _)| *watermark);
        self.handover.as_ref().is_some_and(|Handover { from, fallback_ends }| {
            watermark >= Some(*from) && fallback_ends.is_none_or(|end| end <= Instant::now())
        })
    }

    /// A failure of the oplog that the change stream can get past only ends the session.
    async fn unless_fallen_back<T>(&self, outcome: Result<T>) -> Result<T> {
        match (outcome, &self.source) {
            (Err(failure), EitherSource::Oplog(_)) => Err(self.sources.fall_back(failure).await),
            (outcome, _) => outcome,
        }
    }
}

impl Source for LiveSource {
    async fn wait(&mut self, goal: Option<Timestamp>) -> Result<Ready> {
        if self.is_handover_due() || self.failure.is_some() {
            return Ok(Ready::Other);
        }
        let goal = goal.max(self.handover.as_ref().map(|handover| handover.from));
        // The fallback connects to a server, which is not cancel safe. So it is left to the read.
        either!(&mut self.source, source => source.wait(goal).await).or_else(|failure| {
            self.failure = Some(failure);
            Ok(Ready::Other)
        })
    }

    async fn read(&mut self, until: Option<Timestamp>) -> Result<Option<Item>> {
        if let Some(failure) = self.failure.take() {
            return self.unless_fallen_back(Err(failure)).await;
        }
        if self.is_handover_due()
            && let Some((watermark, point)) = self.at_watermark.take()
        {
            if self.handover.take().is_some_and(|handover| handover.fallback_ends.is_some()) {
                self.sources.end_fallback();
            }
            return Ok(Some(Item::Handover(point.at_watermark(watermark))));
        }
        let item = either!(&mut self.source, source => source.read(until).await);
        if let Ok(Some(Item::Changes(batch))) = &item {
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

    fn open_transactions(&self) -> OpenTransactions {
        either!(&self.source, source => source.open_transactions())
    }

    async fn unsettled_documents(&mut self) -> Result<HashSet<u64>> {
        either!(&mut self.source, source => source.unsettled_documents().await)
    }
}
