//! The one queue of the pipeline, between formatting and the sink. It is bounded in bytes.

use std::sync::{Arc, mpsc};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::checkpoint::Checkpoint;
use crate::sink::{Record, Records};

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
    pub async fn send(&self, parts: Vec<Records>, mut checkpoint: Checkpoint, is_awaited: bool) {
        let bytes = parts.iter().map(records_bytes).sum::<usize>() + checkpoint_bytes(&mut checkpoint);
        let bytes = bytes.clamp(MIN_BATCH_BYTES, CAPACITY_BYTES);
        let room = Arc::clone(&self.room).acquire_many_owned(bytes as u32).await;
        if !room.is_ok_and(|_room| self.batches.send(Batch { parts, checkpoint, is_awaited, _room }).is_ok())
        {
            std::future::pending().await
        }
    }
}

fn records_bytes(records: &Records) -> usize {
    records.bytes.capacity() + records.index.capacity() * size_of::<Record>()
}

/// Its snapshots are measured apart, because their encoded form is bounded and the one in memory can be larger.
fn checkpoint_bytes(checkpoint: &mut Checkpoint) -> usize {
    let snapshots = std::mem::take(&mut checkpoint.snapshots);
    let bytes = checkpoint.encode().len() + snapshots.unbounded_bytes();
    checkpoint.snapshots = snapshots;
    bytes
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::raw::DocumentBuf;
    use crate::snapshot::{Id, Scan};

    #[test]
    fn checkpoints_take_room_even_for_what_is_not_stored_of_them() {
        let (mut id, mut checkpoint) = (DocumentBuf::default(), Checkpoint::default());
        id.push_text(b"_id", &vec![b'x'; 1 << 20]);
        let scan = Scan::by_ranges(Vec::from_iter(Id::of(id.view())), 1, true);
        let copy = checkpoint.snapshots.begin("a.b".to_owned());
        checkpoint.snapshots.plan(copy.number, scan, 1);

        let (sender, _blocked) = bounded();
        let sent = (0..100).map_while(|_| sender.send(Vec::new(), checkpoint.clone(), false).now_or_never());
        // The id ends one range and begins the next, and base64 adds a third.
        assert_eq!(sent.count(), 2);
    }
}
