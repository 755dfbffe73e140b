//! Measures a position without the oplog. As there, lag is the age of the oldest watched change beyond the position.

use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use super::request::StreamError;
use super::streams::ChangeStreams;
use crate::config::Settings;
use crate::event::Timestamp;
use crate::failure::Result;
use crate::mongo::{Deployment, LagPosition, LagSample, OplogHead};

/// A search that takes longer has found many unwatched entries, and the position itself then counts as pending.
const SEARCH_LIMIT: Duration = Duration::from_secs(2);
/// A position that moves, and is this near the last write, is not worth a search.
const CLOSE_SECONDS: u32 = 2;
/// Finding the oldest entry takes a dozen change streams.
const WINDOW_INTERVAL: Duration = Duration::from_secs(60);
const WINDOW_WAIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct StreamLagProbe {
    streams: Option<ChangeStreams>,
    reached: Timestamp,
    /// When the oplog was last measured, and the second at which it began. That is unknown while no entry has expired.
    window: Option<(Instant, Option<u32>)>,
    measuring: JoinSet<Result<Option<u32>>>,
}

impl StreamLagProbe {
    pub async fn read(
        &mut self,
        deployment: &Deployment,
        settings: &Settings,
        position: Option<LagPosition>,
    ) -> Result<LagSample> {
        // After a failure the server is chosen again.
        let streams = match self.streams.take() {
            Some(streams) => streams,
            None => ChangeStreams::connect(deployment, settings).await?,
        };
        let head = OplogHead::of(streams.server()).await?;
        let (mut sample, last_write) = match deployment.router() {
            Some(mongos) => (LagSample::default(), mongos.fresh_cluster_time().await?),
            None => {
                let lacks_majority = head.lacks_majority(Some(head.latest_first_uncommitted()));
                (LagSample { lacks_majority, ..LagSample::default() }, head.committed)
            }
        };
        if let Some(LagPosition { reached, needed }) = position {
            let before = std::mem::replace(&mut self.reached, reached);
            let keeps_up =
                before != Timestamp::ZERO && reached > before && head.age_of(reached) <= CLOSE_SECONDS;
            let search =
                streams.first_event(&settings.decoder, reached, if keeps_up { reached } else { last_write });
            let (pending, is_lost) = match timeout(SEARCH_LIMIT, search).await {
                Ok(Err(StreamError::HistoryLost)) => (Some(reached), true),
                Ok(found) => (found?, false),
                Err(_) => (Some(reached), false),
            };
            let margin = self
                .oldest_second(&streams, last_write)
                .await
                .map(|it| i64::from(needed.seconds) - i64::from(it));
            // What a member has not replicated is unknown, and may begin right after its last write.
            let pending = pending.or(head.has_stopped_replicating().then_some(head.written));
            sample.lag_seconds = Some(pending.map_or(0, |ts| head.age_of(ts)));
            sample.headroom_seconds =
                if is_lost { Some(margin.unwrap_or(-1).min(-1)) } else { margin.map(|it| it.max(0)) };
        }
        self.streams = Some(streams).filter(|_| sample.lacks_majority.is_none());
        Ok(sample)
    }

    /// A measurement that takes long goes on in the background, for a later sample.
    async fn oldest_second(&mut self, streams: &ChangeStreams, last_write: Timestamp) -> Option<u32> {
        if self.measuring.is_empty() && self.window.is_none_or(|(at, _)| at.elapsed() >= WINDOW_INTERVAL) {
            let streams = streams.clone();
            self.measuring.spawn(async move {
                Ok(streams.seconds_kept_before(last_write).await?.map(|it| last_write.seconds - it))
            });
        }
        let wait = if self.window.is_none() { WINDOW_WAIT } else { Duration::ZERO };
        if let Ok(Some(Ok(Ok(oldest)))) = timeout(wait, self.measuring.join_next()).await {
            self.window = Some((Instant::now(), oldest));
        }
        self.window?.1
    }
}
