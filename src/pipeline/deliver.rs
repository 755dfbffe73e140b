//! Feeds the sink, and decides when to commit.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use super::queue::Batch;
use crate::admin::Progress;
use crate::checkpoint::Checkpoint;
use crate::failure::Result;
use crate::sink::{Records, Sink, Unsent};

/// The most that a crash repeats, besides what the sink has yet to confirm.
const COMMIT_INTERVAL: Duration = Duration::from_millis(200);

/// For progress past entries that gave no event, where a late commit repeats nothing.
const IDLE_COMMIT_INTERVAL: Duration = Duration::from_secs(1);

/// The most documents of a snapshot that a crash repeats.
const MAX_UNCOMMITTED_COPIES: u64 = 10_000;

struct Uncommitted {
    checkpoint: Checkpoint,
    events: u64,
    copies: u64,
    due: Instant,
}

struct Delivery<'a, C> {
    sink: Box<dyn Sink>,
    progress: &'a Progress,
    make_durable: C,
    uncommitted: Option<Uncommitted>,
}

/// Returns when the queue is closed and all that was in it is committed.
pub fn deliver(
    sink: Box<dyn Sink>,
    queue: &Receiver<Batch>,
    progress: &Progress,
    make_durable: impl Fn(&mut dyn Sink, Checkpoint) -> Result<()>,
) -> Result<()> {
    let mut delivery = Delivery { sink, progress, make_durable, uncommitted: None };
    loop {
        match queue.recv_timeout(delivery.patience()) {
            Ok(batch) => delivery.send(batch)?,
            Err(RecvTimeoutError::Timeout) => delivery.commit()?,
            Err(RecvTimeoutError::Disconnected) => return delivery.commit(),
        }
    }
}

impl<C: Fn(&mut dyn Sink, Checkpoint) -> Result<()>> Delivery<'_, C> {
    /// How long to wait for another batch before committing.
    fn patience(&self) -> Duration {
        match &self.uncommitted {
            Some(uncommitted) if uncommitted.events > 0 && self.sink.hides_until_commit() => Duration::ZERO,
            Some(uncommitted) => uncommitted.due.saturating_duration_since(Instant::now()),
            None => Duration::MAX,
        }
    }

    fn send(&mut self, batch: Batch) -> Result<()> {
        let copies_sent = self.uncommitted.as_ref().map_or(0, |uncommitted| uncommitted.copies);
        let (mut events, mut copies) = (batch.total(|it| it.events), batch.total(|it| it.copies));
        if batch.parts.first().is_some_and(Records::begin_with_large)
            || copies_sent + copies > MAX_UNCOMMITTED_COPIES
        {
            self.commit()?;
        }
        let _waiting = self.progress.activity.wait_for_output();
        if let Err(Unsent { failure, from }) = batch.parts.iter().try_for_each(|part| self.sink.send(part)) {
            // Otherwise each restart would send again what came before a refused event. If the sink is too broken
            // for this commit, the first failure still says why.
            if let Some(refused) = from {
                (self.make_durable)(&mut *self.sink, batch.into_checkpoint().rewound_to(refused.before()))
                    .ok();
            }
            return Err(failure);
        }
        self.progress.totals.bytes.add(batch.total(|it| it.bytes.len() as u64));
        let now = Instant::now();
        let mut due = match events {
            _ if batch.is_awaited => now,
            0 => now + IDLE_COMMIT_INTERVAL,
            _ => now + COMMIT_INTERVAL,
        };
        if let Some(earlier) = &self.uncommitted {
            events += earlier.events;
            copies += earlier.copies;
            due = due.min(earlier.due);
        }
        self.uncommitted = Some(Uncommitted { checkpoint: batch.into_checkpoint(), events, copies, due });
        if due <= now { self.commit() } else { Ok(()) }
    }

    fn commit(&mut self) -> Result<()> {
        let Some(Uncommitted { checkpoint, events, copies, .. }) = self.uncommitted.take() else {
            return Ok(());
        };
        let _waiting = self.progress.activity.wait_for_output();
        (self.make_durable)(&mut *self.sink, checkpoint)?;
        self.progress.totals.events.add(events);
        self.progress.totals.copies.add(copies);
        self.progress.delivered.add(events);
        Ok(())
    }
}
