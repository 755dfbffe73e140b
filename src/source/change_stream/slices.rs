//! Reads a backlog as slices of time, each on a cursor of its own, and joins them in order.
//!
//! The server makes a cursor's events on one thread, and only while a request waits for them. So several cursors use
//! several of its cores, and hide each other's round trips. The last slice has no end: it is the cursor that goes on
//! once the backlog is read, and until there is a backlog it is the only one.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::task::JoinSet;

use super::cursor::{Cursor, CursorBatch};
use super::request::{Request, StreamError};
use crate::event::Timestamp;
use crate::order::{BatchBudget, Density};
use crate::runtime::RoundTrip;

/// What a slice is meant to hold, and so how far its cursor may read ahead.
const SLICE_BYTES: usize = 9 << 20;
/// A slice that has room for this many is cut short.
const OVERLONG: usize = 4;
/// A batch counts as at least this much, so that those of an idle stream do not pile up either.
const LEAST_BATCH_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct Slicing {
    /// Each slice's last batch runs into the next slice, which the server then reads twice. So there are no more cursors
    /// than pay for that.
    cursors: usize,
    pub budget: BatchBudget,
}

impl Slicing {
    /// One near cursor is faster than Kafka's producer, so there slices would only fill memory.
    pub fn new(round_trip: RoundTrip, is_to_kafka: bool) -> Self {
        match round_trip.is_far() {
            false => Self { cursors: if is_to_kafka { 1 } else { 2 }, budget: BatchBudget::among(8) },
            true => Self { cursors: 4, budget: BatchBudget::among(4) },
        }
    }

    pub fn has_several_cursors(self) -> bool {
        self.cursors > 1
    }
}

pub struct SlicedCursor {
    request: Request,
    slicing: Slicing,
    /// In order of time. There is at least one.
    slices: VecDeque<Slice>,
    density: Density,
    /// Where the last slice that was left has ended. It may have run into later ones.
    joined_at: Timestamp,
}

struct Slice {
    /// Its events are later than this.
    start: Timestamp,
    /// The start of the next slice, once there is one. It only ever moves to an earlier time.
    end: watch::Sender<Option<Timestamp>>,
    batches: mpsc::UnboundedReceiver<(Result<CursorBatch, StreamError>, Option<OwnedSemaphorePermit>)>,
    _reader: JoinSet<()>,
}

impl SlicedCursor {
    /// Gives what one [`Cursor`] would.
    pub fn new(request: Request, complete: Timestamp, slicing: Slicing) -> Self {
        let slices = [Slice::open(request.clone(), complete, slicing.budget)].into();
        Self { request, slicing, slices, density: Density::default(), joined_at: complete }
    }

    pub async fn next(&mut self) -> Result<CursorBatch, StreamError> {
        let (batch, _room) = self.slices[0].batches.recv().await.expect("a slice is left before its end");
        let mut batch = batch?;
        batch.events.retain(|event| event.time > self.joined_at);
        batch.complete = batch.complete.max(self.joined_at);
        while self.slices.get(1).is_some_and(|next| next.start <= batch.complete) {
            // Slices are joined between two times, so the next one gives all of a time that this batch has begun.
            batch.events.retain(|event| event.time <= batch.complete);
            self.joined_at = batch.complete;
            self.slices.pop_front();
        }
        batch.is_backlog |= self.slices.len() > 1;
        if batch.is_backlog {
            self.density.observe(batch.events.iter().map(|event| (event.time, event.bytes.len())));
            self.open_more();
        } else {
            self.density = Density::default();
        }
        Ok(batch)
    }

    fn open_more(&mut self) {
        let after_first = |slices| self.density.time_after(self.joined_at, slices * SLICE_BYTES);
        // The writes have turned out denser than they seemed, and the first cursor would read on alone.
        if let Some((start, far_off)) = after_first(1).zip(after_first(OVERLONG))
            && self.slices.get(1).is_some_and(|next| next.start > far_off)
        {
            self.slices.truncate(1);
            self.open(start);
        }
        let head = self.request.server.clock().time();
        while self.slices.len() < self.slicing.cursors
            && let Some(last) = self.slices.back()
            && let Some(start) = self.density.time_after(last.start.max(self.joined_at), SLICE_BYTES)
            && start < head
        {
            self.open(start);
        }
    }

    fn open(&mut self, start: Timestamp) {
        self.slices.back().inspect(|last| last.end.send_modify(|end| *end = Some(start)));
        self.slices.push_back(Slice::open(self.request.clone(), start, self.slicing.budget));
    }
}

impl Slice {
    fn open(request: Request, start: Timestamp, budget: BatchBudget) -> Self {
        let ((sender, batches), (end, own_end)) = (mpsc::unbounded_channel(), watch::channel(None));
        let room = Arc::new(Semaphore::new(SLICE_BYTES));
        let mut reader = JoinSet::new();
        reader.spawn(async move {
            let mut cursor = Cursor::new(request, start, budget);
            loop {
                let batch = cursor.next().await;
                let is_last =
                    batch.as_ref().map_or(true, |it| own_end.borrow().is_some_and(|end| it.complete >= end));
                let bytes: usize =
                    batch.iter().flat_map(|it| &it.events).map(|event| event.bytes.len()).sum();
                let taken =
                    Arc::clone(&room).acquire_many_owned(bytes.clamp(LEAST_BATCH_BYTES, SLICE_BYTES) as u32);
                if sender.send((batch, taken.await.ok())).is_err() || is_last {
                    return;
                }
            }
        });
        Self { start, end, batches, _reader: reader }
    }
}
