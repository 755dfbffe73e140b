//! One life of the pipeline: from the durable checkpoint to the end, a signal or a failure.

use std::pin::pin;
use std::sync::Arc;

use tokio::sync::{Mutex, mpsc, oneshot};
use tracing::{info, warn};

use super::copier::Copier;
use super::follow::follow;
use super::membership::GapPolicy;
use super::outlet::Outlet;
use super::read::Reader;
use super::recovery::Recovered;
use super::shutdown::Shutdown;
use super::{blocking, deliver, queue};
use crate::admin::Progress;
use crate::checkpoint::{Checkpoint, Store};
use crate::code::Code;
use crate::config::{PoolMode, Settings};
use crate::event::{Pattern, Timestamp};
use crate::failure::Result;
use crate::overview::Overview;
use crate::sink::{Output, Post, Sink};
use crate::source::{Deployment, Feeds};

/// What lasts from one attempt to the next.
pub struct Stream {
    pub settings: Arc<Settings>,
    pub store: Arc<Store>,
    pub deployment: Arc<Deployment>,
    pub output: Output,
    pub until: Option<Timestamp>,
    pub progress: Arc<Progress>,
    pub overview: Arc<Overview>,
    pub requests: Mutex<mpsc::Receiver<SnapshotRequest>>,
    /// For a unit of a pool.
    pub post: Option<Post>,
}

pub struct SnapshotRequest {
    pub patterns: Vec<Pattern>,
    /// Takes the number of collections that will be copied.
    pub reply: oneshot::Sender<Result<usize>>,
}

impl Stream {
    pub(super) async fn attempt(self: &Arc<Self>, shutdown: &Shutdown) -> Result<()> {
        let Some(Recovered { sink, checkpoint, topology, standings }) =
            shutdown.unless_requested(self.recover()).await.transpose()?
        else {
            return Ok(());
        };
        self.progress.activity.note_streaming(&topology.shards);
        let (sender, receiver) = queue::bounded();
        let stream = Arc::clone(self);
        let mut delivery = pin!(blocking(move || deliver::deliver(
            sink,
            &receiver,
            &stream.progress,
            |sink, checkpoint| stream.commit(sink, Vec::new(), checkpoint)
        )));

        let (settings, topology) = (&*self.settings, Arc::new(topology));
        let feeds = Feeds::new(&topology, &standings, &settings.decoder, self.until, settings.follow);
        let outlet = Outlet::new(settings, &self.progress, sender, standings, checkpoint);
        // Dropping the reader at any await is safe: each queued batch carries its own checkpoint.
        let reader = Reader::new(settings, &self.progress, outlet, self.until);
        let reading = follow(self, feeds, reader, Copier::new(Arc::clone(self), Arc::clone(&topology)));
        let read = tokio::select! {
            read = shutdown.unless_requested(reading) => read.unwrap_or(Ok(())),
            delivered = &mut delivery => return delivered,
        };
        tokio::select! {
            delivered = delivery => delivered.and(read),
            () = shutdown.out_of_patience() => {
                warn!(
                    code = %Code::StopUnconfirmed,
                    "stopping before the output has confirmed the last events; the next run takes up those that it has not"
                );
                read
            }
        }
    }

    /// Commits `checkpoint` with all that was sent before it, and with the first checkpoints of any units that it has
    /// `founded`: in the sink first, then on disk.
    pub(super) fn commit(
        &self,
        sink: &mut dyn Sink,
        mut founded: Vec<Checkpoint>,
        checkpoint: Checkpoint,
    ) -> Result<()> {
        founded.push(checkpoint.clone());
        sink.commit(&founded)?;
        if self.post.is_none() {
            return self.save(checkpoint);
        }
        self.progress.set_checkpoint(Some(checkpoint));
        Ok(())
    }

    /// For a checkpoint of the whole stream.
    pub fn save(&self, checkpoint: Checkpoint) -> Result<()> {
        self.store.save(&self.settings.name, &checkpoint)?;
        if self
            .progress
            .checkpoint()
            .is_some_and(|earlier| checkpoint.snapshots.is_completed_since(&earlier.snapshots))
        {
            info!(code = %Code::SnapshotComplete, "the snapshot is complete");
        }
        self.progress.set_checkpoint(Some(checkpoint));
        Ok(())
    }

    pub fn is_shared_by_shard(&self) -> bool {
        self.settings.pool_mode() == PoolMode::Shards && self.deployment.is_cluster()
    }

    pub(super) fn gap_policy(&self) -> GapPolicy<'_> {
        GapPolicy { settings: &self.settings, progress: &self.progress }
    }
}
