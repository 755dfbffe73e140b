use crate::failure::Result;
use crate::state::Checkpoint;

/// Checkpoints by the name of their stream. The methods may block on the disk.
pub trait CheckpointStore: Send + Sync {
    /// `None` only if the stream has never had a checkpoint here. If one has been lost, it fails as corrupt.
    fn load(&self, name: &str) -> Result<Option<Checkpoint>>;

    /// The checkpoint outlasts a kill at once, and a power cut after the next [`sync`](Self::sync).
    fn save(&self, name: &str, checkpoint: &Checkpoint) -> Result<()>;

    fn sync(&self) -> Result<()>;

    /// The streams that have a checkpoint here.
    fn names(&self) -> Vec<String>;
}
