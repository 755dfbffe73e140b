//! The one queue of the pipeline, between formatting and the sink. It is bounded in bytes.

use std::sync::{Arc, mpsc};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::checkpoint::Checkpoint;
use crate::sink::Records;

const CAPACITY_BYTES: usize = 8 << 20;

/// An empty batch takes room too, or a blocked sink would let them pile up.
const MIN_BATCH_BYTES: usize = 4 << 10;

pub struct Batch {
    /// No commit may come between them.
    pub parts: Vec<Records>,
    /// It holds once these records, and all before them, are durable.
    checkpoint: Checkpoint,
    /// Another unit of a pool may be waiting for its commit.
    pub is_awaited: bool,
    _room: OwnedSemaphorePermit,
}

pub struct Sender {
    batches: mpsc::Sender<Batch>,
    room: Arc<Semaphore>,
}

pub fn bounded() -> (Sender, mpsc::Receiver<Batch>) {
    let (batches, receiver) = mpsc::channel();
    (Sender { batches, room: Arc::new(Semaphore::new(CAPACITY_BYTES)) }, receiver)
}

impl Batch {
    pub fn total(&self, of: impl Fn(&Records) -> u64) -> u64 {
        self.parts.iter().map(of).sum()
    }

    /// Frees its room in the queue.
    pub fn into_checkpoint(self) -> Checkpoint {
        self.checkpoint
    }
}

impl Sender {
    /// Waits for room. A batch larger than the queue waits for all of it. If the sink has stopped this never
    /// returns: the sink's own error is what ends the attempt.
    pub async fn send(&self, parts: Vec<Records>, checkpoint: Checkpoint, is_awaited: bool) {
        let bytes: usize = parts.iter().map(|records| records.bytes.capacity()).sum();
        let bytes = bytes.clamp(MIN_BATCH_BYTES, CAPACITY_BYTES);
        let room = Arc::clone(&self.room).acquire_many_owned(bytes as u32).await;
        if !room.is_ok_and(|_room| self.batches.send(Batch { parts, checkpoint, is_awaited, _room }).is_ok())
        {
            std::future::pending().await
        }
    }
}
