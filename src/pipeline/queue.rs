//! The one queue of the pipeline, between formatting and the sink. It is bounded in bytes.

use std::sync::{Arc, mpsc};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::checkpoint::Checkpoint;
use crate::sink::Records;

const CAPACITY_BYTES: usize = 8 << 20;

/// An empty batch takes room too, or a blocked sink would let them pile up.
const MIN_BATCH_BYTES: usize = 4 << 10;

pub struct Batch {
    pub records: Records,
    /// It holds once these records, and all before them, are durable.
    checkpoint: Checkpoint,
    _room: OwnedSemaphorePermit,
}

impl Batch {
    /// Frees its room in the queue.
    pub fn into_checkpoint(self) -> Checkpoint {
        self.checkpoint
    }
}

pub struct Sender {
    batches: mpsc::Sender<Batch>,
    room: Arc<Semaphore>,
}

pub fn bounded() -> (Sender, mpsc::Receiver<Batch>) {
    let (batches, receiver) = mpsc::channel();
    (Sender { batches, room: Arc::new(Semaphore::new(CAPACITY_BYTES)) }, receiver)
}

impl Sender {
    /// Waits for room. A batch larger than the queue waits for all of it. If the sink has stopped this never
    /// returns: the sink's own error is what ends the attempt.
    pub async fn send(&self, records: Records, checkpoint: Checkpoint) {
        let bytes = records.bytes.capacity().clamp(MIN_BATCH_BYTES, CAPACITY_BYTES);
        let room = Arc::clone(&self.room).acquire_many_owned(bytes as u32).await;
        if !room.is_ok_and(|_room| self.batches.send(Batch { records, checkpoint, _room }).is_ok()) {
            std::future::pending().await
        }
    }
}
