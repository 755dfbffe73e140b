//! Feeds the sink, and decides when to commit.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::attempt::Stream;
use super::queue::Batch;
use crate::checkpoint::Checkpoint;
use crate::failure::Result;
use crate::sink::Sink;

/// The most that a crash repeats, besides what the sink has yet to confirm.
const COMMIT_INTERVAL: Duration = Duration::from_millis(200);

/// For progress past entries that gave no event, where a late commit repeats nothing.
const IDLE_COMMIT_INTERVAL: Duration = Duration::from_secs(1);

struct Uncommitted {
    checkpoint: Checkpoint,
    events: u64,
    due: Instant,
}

struct Delivery<'a> {
    sink: Box<dyn Sink>,
    stream: &'a Stream,
    uncommitted: Option<Uncommitted>,
}

/// Returns when the queue is closed and all that was in it is committed.
pub fn deliver(sink: Box<dyn Sink>, queue: &Receiver<Batch>, stream: &Stream) -> Result<()> {
    let mut delivery = Delivery { sink, stream, uncommitted: None };
    loop {
        match queue.recv_timeout(delivery.patience()) {
            Ok(batch) => delivery.send(batch)?,
            Err(RecvTimeoutError::Timeout) => delivery.commit()?,
            Err(RecvTimeoutError::Disconnected) => return delivery.commit(),
        }
    }
}

impl Delivery<'_> {
    /// How long to wait for another batch before committing.
    fn patience(&self) -> Duration {
        match &self.uncommitted {
            Some(uncommitted) if uncommitted.events > 0 && self.sink.hides_until_commit() => Duration::ZERO,
            Some(uncommitted) => uncommitted.due.saturating_duration_since(Instant::now()),
            None => Duration::MAX,
        }
    }

    fn send(&mut self, batch: Batch) -> Result<()> {
        if batch.records.begin_with_large() {
            self.commit()?;
        }
        self.sink.send(&batch.records)?;
        let now = Instant::now();
        let mut events = batch.records.events;
        let mut due = now + if events > 0 { COMMIT_INTERVAL } else { IDLE_COMMIT_INTERVAL };
        if let Some(earlier) = &self.uncommitted {
            events += earlier.events;
            due = due.min(earlier.due);
        }
        self.uncommitted = Some(Uncommitted { checkpoint: batch.into_checkpoint(), events, due });
        if due <= now { self.commit() } else { Ok(()) }
    }

    fn commit(&mut self) -> Result<()> {
        let Some(Uncommitted { checkpoint, events, .. }) = self.uncommitted.take() else { return Ok(()) };
        self.stream.commit(&mut *self.sink, checkpoint)?;
        self.stream.progress.events.add(events);
        Ok(())
    }
}
