use std::sync::{Arc, Mutex, PoisonError};

use tracing::info;

use crate::code::Code;
use crate::failure::Result;
use crate::state::{Checkpoint, Snapshots};
use crate::store::CheckpointStore;

/// The checkpoint of the whole stream, as this daemon's state directory has it.
pub struct LocalCheckpoint {
    store: Arc<dyn CheckpointStore>,
    name: String,
    /// Of the checkpoint that was last saved.
    snapshots: Mutex<Option<Snapshots>>,
}

impl LocalCheckpoint {
    pub fn new(store: Arc<dyn CheckpointStore>, name: &str) -> Self {
        let snapshots = store.load(name).ok().flatten().map(|checkpoint| checkpoint.snapshots);
        Self { store, name: name.to_owned(), snapshots: Mutex::new(snapshots) }
    }

    /// See [`CheckpointStore::load`].
    pub fn load(&self) -> Result<Option<Checkpoint>> {
        self.store.load(&self.name)
    }

    pub fn save(&self, checkpoint: &Checkpoint) -> Result<()> {
        self.store.save(&self.name, checkpoint)?;
        let earlier = self
            .snapshots
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .replace(checkpoint.snapshots.clone());
        if earlier.is_some_and(|earlier| checkpoint.snapshots.is_completed_since(&earlier)) {
            info!(code = %Code::SnapshotComplete, "the snapshot is complete");
        }
        Ok(())
    }

    /// It blocks.
    pub fn sync(&self) -> Result<()> {
        self.store.sync()
    }

    /// The other streams that have a checkpoint in the same directory.
    pub fn other_streams(&self) -> Vec<String> {
        self.store.names().into_iter().filter(|other| *other != self.name).collect()
    }
}
