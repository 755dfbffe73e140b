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
    /// Another unit of a pool may be waiting for its commit.
    pub is_awaited: bool,
    _room: OwnedSemaphorePermit,
    spares: mpsc::SyncSender<Vec<u8>>,
}

impl Batch {
    /// Frees its room in the queue.
    pub fn into_checkpoint(self) -> Checkpoint {
        if self.records.copies > 0 && self.records.bytes.capacity() <= CAPACITY_BYTES {
            self.spares.try_send(self.records.bytes).ok();
        }
        self.checkpoint
    }
}

pub struct Sender {
    batches: mpsc::Sender<Batch>,
    room: Arc<Semaphore>,
    /// A chunk's buffer is large enough for the allocator to return it to the system, and new pages are slow.
    spares: (mpsc::SyncSender<Vec<u8>>, mpsc::Receiver<Vec<u8>>),
}

pub fn bounded() -> (Sender, mpsc::Receiver<Batch>) {
    let (batches, receiver) = mpsc::channel();
    (
        Sender { batches, room: Arc::new(Semaphore::new(CAPACITY_BYTES)), spares: mpsc::sync_channel(1) },
        receiver,
    )
}

impl Sender {
    /// An empty buffer for a chunk of about this size.
    pub fn buffer(&self, bytes: usize) -> Vec<u8> {
        let mut buffer = self.spares.1.try_recv().unwrap_or_default();
        buffer.clear();
        buffer.shrink_to(2 * bytes);
        buffer.reserve_exact(bytes.min(CAPACITY_BYTES));
        buffer
    }

    /// Waits for room. A batch larger than the queue waits for all of it. If the sink has stopped this never
    /// returns: the sink's own error is what ends the attempt.
    pub async fn send(&self, records: Records, checkpoint: Checkpoint, is_awaited: bool) {
        let bytes = records.bytes.capacity().clamp(MIN_BATCH_BYTES, CAPACITY_BYTES);
        let room = Arc::clone(&self.room).acquire_many_owned(bytes as u32).await;
        let spares = self.spares.0.clone();
        if !room.is_ok_and(|_room| {
            self.batches.send(Batch { records, checkpoint, is_awaited, _room, spares }).is_ok()
        }) {
            std::future::pending().await
        }
    }
}
