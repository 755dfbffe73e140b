//! Feeds the sink from the queue, and decides when to commit. It runs on a thread of its own.
//!
//! Invariant: a checkpoint is committed in the sink only after all records before it have been sent, and is saved in the
//! state directory only after that commit. A crash between any two of these steps can only repeat events.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use super::local_checkpoint::LocalCheckpoint;
use super::queue::{Queued, RecordBatch};
use crate::event::EventId;
use crate::failure::Result;
use crate::sink::{Records, SendError, Sink};
use crate::state::Checkpoint;
use crate::telemetry::{EventCounts, Progress};

/// The most that a crash repeats, besides what the sink has yet to confirm. Each pair is for a near destination and for a
/// far one, where nothing is sent for the round trips of a commit.
const COMMIT_MILLIS: [usize; 2] = [200, 1000];

/// For progress past entries that gave no event, where a late commit repeats nothing.
const IDLE_COMMIT_INTERVAL: Duration = Duration::from_secs(1);

/// The most documents of a snapshot that a crash repeats, unless a single page has more.
const MAX_UNCOMMITTED_SNAPSHOT_EVENTS: [usize; 2] = [10_000, 300_000];

pub struct SinkWriter<S> {
    sink: S,
    destination: Checkpoints,
    progress: Arc<Progress>,
    uncommitted: Option<Uncommitted>,
    has_delivered: bool,
}

/// Where a session's checkpoints go.
pub enum Checkpoints {
    /// Nowhere, in a replay.
    Discarded,
    /// Only into the sink, for a pool's task.
    InSink,
    InSinkAndDirectory(Arc<LocalCheckpoint>),
}

struct Uncommitted {
    checkpoint: Checkpoint,
    tally: Tally,
    has_records: bool,
    /// See [`RecordBatch::holds_commit`].
    is_held: bool,
    due: Instant,
}

/// What is counted as delivered at the next commit.
#[derive(Default)]
struct Tally {
    events: u64,
    snapshot_events: u64,
    swept_keys: u64,
    counts: EventCounts,
}

pub struct WriterEnd {
    /// A break says that the sink is outdated, and has taken only a part of the queue.
    pub outcome: Result<ControlFlow<()>>,
    /// Whether any event was committed.
    pub has_delivered: bool,
}

impl<S: Sink> SinkWriter<S> {
    pub fn new(sink: S, destination: Checkpoints, progress: Arc<Progress>) -> Self {
        Self { sink, destination, progress, uncommitted: None, has_delivered: false }
    }

    /// Returns when the queue is closed and all that was in it is committed.
    pub async fn run(mut self, queue: mpsc::UnboundedReceiver<Queued>) -> WriterEnd {
        WriterEnd { outcome: self.drain(queue).await, has_delivered: self.has_delivered }
    }

    /// Commits `checkpoint` with all that was sent before it, and with the first checkpoints of any `spawned` tasks.
    pub async fn commit_with(&mut self, mut spawned: Vec<Checkpoint>, checkpoint: Checkpoint) -> Result<()> {
        if matches!(self.destination, Checkpoints::Discarded) {
            return self.sink.commit(&[]).await;
        }
        spawned.push(checkpoint.clone());
        self.sink.commit(&spawned).await?;
        if let Checkpoints::InSinkAndDirectory(local) = &self.destination {
            local.save(&checkpoint)?;
        }
        self.progress.set_checkpoint(Some(checkpoint));
        Ok(())
    }

    async fn drain(&mut self, mut queue: mpsc::UnboundedReceiver<Queued>) -> Result<ControlFlow<()>> {
        loop {
            let next = match &self.uncommitted {
                Some(Uncommitted { is_held: true, .. }) | None => Some(queue.recv().await),
                // A transaction takes whatever is ready, and waits for nothing more.
                Some(it) if it.has_records && self.sink.is_transactional() && queue.is_empty() => None,
                Some(uncommitted) => timeout_at(uncommitted.due, queue.recv()).await.ok(),
            };
            match next {
                Some(Some(queued)) => {
                    if self.send_all(queued, &mut queue).await?.is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                }
                // Dropping the sink aborts the part of a MongoDB transaction that it has had.
                Some(None) if self.is_held() => return Ok(ControlFlow::Continue(())),
                Some(None) => return self.commit().await.map(ControlFlow::Continue),
                None => self.commit().await?,
            }
        }
    }

    /// Sends a batch and all that wait behind it, which the sink is shown first.
    async fn send_all(
        &mut self,
        first: Queued,
        queue: &mut mpsc::UnboundedReceiver<Queued>,
    ) -> Result<ControlFlow<()>> {
        let batches = Vec::from_iter([first].into_iter().chain(std::iter::from_fn(|| queue.try_recv().ok())));
        let parts = Vec::from_iter(batches.iter().flat_map(|(batch, _)| &batch.parts));
        if !parts.is_empty() {
            let _waiting = self.progress.activity.wait_for_output();
            self.sink.prepare(&parts).await?;
        }
        for queued in batches {
            if self.send(queued).await?.is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    fn scaled(&self, near_and_far: [usize; 2]) -> u64 {
        self.sink.round_trip().scale(near_and_far) as u64
    }

    fn is_held(&self) -> bool {
        self.uncommitted.as_ref().is_some_and(|it| it.is_held)
    }

    async fn send(&mut self, (mut batch, room): Queued) -> Result<ControlFlow<()>> {
        let sent_before = self.uncommitted.as_ref().map_or(0, |it| it.tally.snapshot_events);
        // What comes before a held batch need neither wait for it, nor be aborted with it.
        let commits_first = batch.holds_commit
            || batch.parts.first().is_some_and(Records::begin_with_large)
            || sent_before + batch.parts.iter().map(|it| it.snapshot_events).sum::<u64>()
                > self.scaled(MAX_UNCOMMITTED_SNAPSHOT_EVENTS);
        if commits_first && !self.is_held() {
            self.commit().await?;
        }
        match self.send_parts(&batch.parts).await {
            Ok(()) => {}
            Err(SendError::Outdated) => return Ok(ControlFlow::Break(())),
            Err(SendError::Failed(failure)) => return Err(failure),
            Err(SendError::Rejected { event, failure }) => {
                self.commit_before(event, batch).await;
                return Err(failure);
            }
        }

        let earlier = self.uncommitted.take();
        let has_records = batch.parts.iter().any(|it| !it.bytes.is_empty());
        let now = Instant::now();
        let due = now
            + if has_records {
                Duration::from_millis(self.scaled(COMMIT_MILLIS))
            } else {
                IDLE_COMMIT_INTERVAL
            };
        let (due, has_records, mut tally) = match earlier {
            Some(earlier) => (due.min(earlier.due), has_records || earlier.has_records, earlier.tally),
            None => (due, has_records, Tally::default()),
        };
        for part in batch.parts.drain(..) {
            self.progress.totals.bytes.add(part.bytes.len() as u64);
            tally.add(&part);
        }
        drop(room);

        let is_held = batch.holds_commit;
        self.uncommitted =
            Some(Uncommitted { checkpoint: batch.checkpoint, tally, has_records, is_held, due });
        if !is_held && (due <= now || batch.on_commit.is_some()) {
            self.commit().await?;
        }
        if let Some(notify) = batch.on_commit {
            // A lost checkpoint otherwise only repeats events, but this one holds a request that is about to be confirmed.
            if let Checkpoints::InSinkAndDirectory(local) = &self.destination {
                local.sync()?;
            }
            self.sink.confirm_commit().await?;
            notify();
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Otherwise each restart would send again what came before the rejected event. If the sink is too broken for this
    /// commit, the rejection still says why.
    async fn commit_before(&mut self, event: EventId, batch: RecordBatch) {
        let earlier = self.uncommitted.take().map(|uncommitted| uncommitted.checkpoint);
        let checkpoint = match batch.has_transactions() {
            true => earlier.filter(|_| !self.sink.is_transactional()),
            false => batch.checkpoint_before(event).or(earlier),
        };
        if let Some(checkpoint) = checkpoint {
            self.commit_with(Vec::new(), checkpoint).await.ok();
        }
    }

    async fn send_parts(&mut self, parts: &[Records]) -> Result<(), SendError> {
        let _waiting = self.progress.activity.wait_for_output();
        for part in parts {
            self.sink.send(part).await?;
        }
        Ok(())
    }

    async fn commit(&mut self) -> Result<()> {
        let Some(Uncommitted { checkpoint, tally, .. }) = self.uncommitted.take() else { return Ok(()) };
        let progress = Arc::clone(&self.progress);
        let _waiting = progress.activity.wait_for_output();
        self.commit_with(Vec::new(), checkpoint).await?;
        progress.totals.events.add(tally.events);
        progress.totals.snapshot_events.add(tally.snapshot_events);
        progress.totals.swept_keys.add(tally.swept_keys);
        progress.totals.collections.add(&tally.counts);
        self.has_delivered |= tally.events > 0;
        Ok(())
    }
}

impl Tally {
    fn add(&mut self, part: &Records) {
        self.events += part.events;
        self.snapshot_events += part.snapshot_events;
        self.swept_keys += part.swept_keys;
        self.counts.add(&part.counts);
    }
}
