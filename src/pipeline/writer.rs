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
use super::queue::Queued;
use crate::failure::Result;
use crate::sink::{Records, SendError, Sink};
use crate::state::Checkpoint;
use crate::telemetry::Progress;

/// The most that a crash repeats, besides what the sink has yet to confirm.
const COMMIT_INTERVAL: Duration = Duration::from_millis(200);

/// For progress past entries that gave no event, where a late commit repeats nothing.
const IDLE_COMMIT_INTERVAL: Duration = Duration::from_secs(1);

/// The most documents of a snapshot that a crash repeats.
const MAX_UNCOMMITTED_SNAPSHOT_EVENTS: u64 = 10_000;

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
    events: u64,
    snapshot_events: u64,
    swept_keys: u64,
    due: Instant,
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
            // A transaction takes whatever is ready, and waits for nothing more.
            let is_due =
                self.uncommitted.as_ref().is_some_and(|it| it.events > 0 && self.sink.is_transactional());
            let next = match &self.uncommitted {
                Some(_) if is_due && queue.is_empty() => None,
                Some(uncommitted) => timeout_at(uncommitted.due, queue.recv()).await.ok(),
                None => Some(queue.recv().await),
            };
            match next {
                Some(Some(queued)) => {
                    if self.send(queued).await?.is_break() {
                        return Ok(ControlFlow::Break(()));
                    }
                }
                Some(None) => return self.commit().await.map(ControlFlow::Continue),
                None => self.commit().await?,
            }
        }
    }

    async fn send(&mut self, (mut batch, room): Queued) -> Result<ControlFlow<()>> {
        let (mut events, mut snapshot_events) =
            (batch.total(|it| it.events), batch.total(|it| it.snapshot_events));
        let mut swept_keys = batch.total(|it| it.swept_keys);
        let sent_before = self.uncommitted.as_ref().map_or(0, |uncommitted| uncommitted.snapshot_events);
        if batch.parts.first().is_some_and(Records::begin_with_large)
            || sent_before + snapshot_events > MAX_UNCOMMITTED_SNAPSHOT_EVENTS
        {
            self.commit().await?;
        }
        match self.send_parts(&batch.parts).await {
            Ok(()) => {}
            Err(SendError::Outdated) => return Ok(ControlFlow::Break(())),
            Err(SendError::Failed(failure)) => return Err(failure),
            Err(SendError::Rejected { event, failure }) => {
                // Otherwise each restart would send again what came before the event. If the sink is too broken for
                // this commit, the first failure still says why.
                let earlier = self.uncommitted.take().map(|uncommitted| uncommitted.checkpoint);
                if let Some(checkpoint) = batch.checkpoint_before(event).or(earlier) {
                    self.commit_with(Vec::new(), checkpoint).await.ok();
                }
                return Err(failure);
            }
        }
        self.progress.totals.bytes.add(batch.total(|it| it.bytes.len() as u64));
        batch.parts.clear();
        drop(room);

        let now = Instant::now();
        let mut due = now + if events == 0 { IDLE_COMMIT_INTERVAL } else { COMMIT_INTERVAL };
        if let Some(earlier) = &self.uncommitted {
            events += earlier.events;
            snapshot_events += earlier.snapshot_events;
            swept_keys += earlier.swept_keys;
            due = due.min(earlier.due);
        }
        self.uncommitted =
            Some(Uncommitted { checkpoint: batch.checkpoint, events, snapshot_events, swept_keys, due });
        if due <= now || batch.on_commit.is_some() {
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

    async fn send_parts(&mut self, parts: &[Records]) -> Result<(), SendError> {
        let _waiting = self.progress.activity.wait_for_output();
        for part in parts {
            self.sink.send(part).await?;
        }
        Ok(())
    }

    async fn commit(&mut self) -> Result<()> {
        let Some(Uncommitted { checkpoint, events, snapshot_events, swept_keys, .. }) =
            self.uncommitted.take()
        else {
            return Ok(());
        };
        let progress = Arc::clone(&self.progress);
        let _waiting = progress.activity.wait_for_output();
        self.commit_with(Vec::new(), checkpoint).await?;
        progress.totals.events.add(events);
        progress.totals.snapshot_events.add(snapshot_events);
        progress.totals.swept_keys.add(swept_keys);
        self.has_delivered |= events > 0;
        Ok(())
    }
}
