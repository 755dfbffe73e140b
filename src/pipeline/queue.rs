//! The one queue of the pipeline, between the loop and the sink writer. It is bounded in bytes.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use crate::event::EventId;
use crate::format::metadata::Metadata;
use crate::sink::{Record, Records};
use crate::state::{Checkpoint, ResumePoint};

const CAPACITY_BYTES: usize = 8 << 20;

/// An empty batch takes room too, or a blocked sink would let them pile up.
const MIN_BATCH_BYTES: usize = 4 << 10;

pub struct RecordBatch {
    /// No commit may come between them.
    pub parts: Vec<Records>,
    /// It holds once these records, and all before them, are durable.
    pub checkpoint: Checkpoint,
    /// For changes, a point before all of them, from which the point before any one of them follows.
    start: Option<Arc<ResumePoint>>,
    /// Set if someone waits for the commit, which is then made at once. It is called afterwards.
    pub on_commit: Option<Box<dyn FnOnce() + Send>>,
    /// It ends within a MongoDB transaction, so no commit may come before the next batch either.
    pub holds_commit: bool,
}

/// A batch holds its room in the queue until this is dropped.
pub type Queued = (RecordBatch, OwnedSemaphorePermit);

pub struct QueueSender {
    batches: mpsc::UnboundedSender<Queued>,
    room: Arc<Semaphore>,
    last: Checkpoint,
    /// For the batches from now on. See [`RecordBatch::holds_commit`].
    pub holds_commit: bool,
}

/// `start` is the checkpoint that is durable already.
pub fn bounded_queue(start: Checkpoint) -> (QueueSender, mpsc::UnboundedReceiver<Queued>) {
    let (batches, receiver) = mpsc::unbounded_channel();
    (
        QueueSender {
            batches,
            room: Arc::new(Semaphore::new(CAPACITY_BYTES)),
            last: start,
            holds_commit: false,
        },
        receiver,
    )
}

impl RecordBatch {
    fn new(parts: Vec<Records>, checkpoint: &Checkpoint) -> Self {
        Self { parts, checkpoint: checkpoint.clone(), start: None, on_commit: None, holds_commit: false }
    }

    /// Whether it has a record of a transaction, with `--transactions`. Its checkpoint's counts then hold only at its end.
    pub fn has_transactions(&self) -> bool {
        let mut records = self.parts.iter().flat_map(|part| &part.index);
        !self.checkpoint.transactions.is_empty() || records.any(|it| it.operation == Metadata::END_OPERATION)
    }

    /// The checkpoint that holds if only the events before this one are delivered. `None` if it is the first, or has
    /// no resume point of its own.
    pub fn checkpoint_before(mut self, event: EventId) -> Option<Checkpoint> {
        let start = self.start.filter(|_| self.parts.first().and_then(|part| part.first) != Some(event))?;
        self.checkpoint.move_to(&start.advanced_to(event.before()));
        Some(self.checkpoint)
    }
}

/// Each method waits for room. A batch that is larger than the queue waits for all of it.
impl QueueSender {
    /// Sends nothing if there are no records, and the checkpoint is the last one sent.
    pub async fn send_if_new(&mut self, parts: Vec<Records>, checkpoint: &Checkpoint) {
        if !parts.is_empty() || *checkpoint != self.last {
            self.send(RecordBatch::new(parts, checkpoint)).await;
        }
    }

    pub async fn send_changes(
        &mut self,
        part: Option<Records>,
        checkpoint: &Checkpoint,
        start: &Arc<ResumePoint>,
    ) {
        let Some(part) = part else { return self.send_if_new(Vec::new(), checkpoint).await };
        self.send(RecordBatch { start: Some(Arc::clone(start)), ..RecordBatch::new(vec![part], checkpoint) })
            .await;
    }

    /// For a checkpoint that others wait for. It returns before the commit, which `on_commit` is told of.
    pub async fn send_and_commit(
        &mut self,
        checkpoint: &Checkpoint,
        on_commit: impl FnOnce() + Send + 'static,
    ) {
        self.send(RecordBatch {
            on_commit: Some(Box::new(on_commit)),
            ..RecordBatch::new(Vec::new(), checkpoint)
        })
        .await;
    }

    /// Waits for the commit. Returns false if the writer has failed, which ends the session.
    pub async fn commit(&mut self, checkpoint: &Checkpoint) -> bool {
        let (is_committed, committed) = oneshot::channel();
        self.send_and_commit(checkpoint, move || _ = is_committed.send(())).await;
        committed.await.is_ok()
    }

    /// If the writer has stopped this never returns: the writer's own failure is what ends the session.
    async fn send(&mut self, mut batch: RecordBatch) {
        self.last.clone_from(&batch.checkpoint);
        // The loop waits for a commit only between two windows, where no transaction is open. Holding one back even so
        // could only make the loop and the writer wait for each other.
        batch.holds_commit = self.holds_commit && batch.on_commit.is_none();
        let bytes =
            batch.parts.iter().map(records_bytes).sum::<usize>() + checkpoint_bytes(&mut batch.checkpoint);
        let bytes = bytes.clamp(MIN_BATCH_BYTES, CAPACITY_BYTES);
        let room = Arc::clone(&self.room).acquire_many_owned(bytes as u32).await;
        if !room.is_ok_and(|room| self.batches.send((batch, room)).is_ok()) {
            std::future::pending().await
        }
    }
}

fn records_bytes(records: &Records) -> usize {
    records.bytes.capacity() + records.index.capacity() * size_of::<Record>()
}

/// Its snapshots are measured apart, because their encoded form is bounded and the one in memory can be larger.
fn checkpoint_bytes(checkpoint: &mut Checkpoint) -> usize {
    // The printed collections are shared between checkpoints.
    let (snapshots, printed) =
        (std::mem::take(&mut checkpoint.snapshots), std::mem::take(&mut checkpoint.printed));
    let bytes = checkpoint.encode().len() + snapshots.unbounded_bytes();
    (checkpoint.snapshots, checkpoint.printed) = (snapshots, printed);
    bytes
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::raw::DocumentBuf;
    use crate::state::{Id, Scan};

    #[test]
    fn checkpoints_take_room_even_for_what_is_not_stored_of_them() {
        let (mut id, mut checkpoint) = (DocumentBuf::default(), Checkpoint::default());
        id.push_text(b"_id", &vec![b'x'; 1 << 20]);
        let scan = Scan::by_ranges(Vec::from_iter(Id::of(id.view())), 1, true);
        let snapshot = checkpoint.snapshots.begin("a.b".to_owned());
        checkpoint.snapshots.plan(snapshot.number, scan, 1);

        let (mut sender, _blocked) = bounded_queue(Checkpoint::default());
        let sent = (0..100).map_while(|_| sender.send_and_commit(&checkpoint, || ()).now_or_never());
        // The id ends one range and begins the next, and base64 adds a third.
        assert_eq!(sent.count(), 2);
    }
}
