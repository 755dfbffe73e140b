use std::sync::Arc;

use tokio::time::Instant;

use super::published::ReadBack;
use super::records::Records;
use crate::event::EventId;
use crate::failure::{Failure, Result};
use crate::runtime::RoundTrip;
use crate::state::Checkpoint;

/// A destination for a stream. It lasts as long as the daemon, and opens one sink for each session.
pub trait Output {
    type Sink: Sink;

    /// Shuts out every earlier writer of the stream, and only then reads the checkpoint that the destination holds.
    /// In the other order, an earlier writer could commit after the read, and its records would be sent again.
    ///
    /// `check` sees the checkpoint before anyone is shut out. So a daemon that points at the wrong deployment stops
    /// itself, and not the daemon that points at the right one.
    async fn open(
        &mut self,
        check: impl FnOnce(Option<Checkpoint>) -> Result<()>,
    ) -> Result<OpenedOutput<Self::Sink>>;
}

pub struct OpenedOutput<S> {
    pub sink: S,
    /// `None` if the destination keeps no checkpoint, or has none yet.
    pub checkpoint: Option<Checkpoint>,
    /// What tells this destination from others of its kind. `None` for stdout.
    pub cluster: Option<String>,
    /// An earlier writer that cannot be shut out may yet deliver the changes that it reads until this time.
    pub overlap_ends: Option<Instant>,
    /// `None` if the destination cannot be read back, and so cannot be swept.
    pub read_back: Option<Arc<dyn ReadBack>>,
}

impl<S> OpenedOutput<S> {
    /// For a destination that can only be written to.
    pub fn without_state(sink: S) -> Self {
        Self { sink, checkpoint: None, cluster: None, overlap_ends: None, read_back: None }
    }
}

/// Takes the records of one session. After any error the sink is dropped, and the stream resumes from the last commit.
///
/// The methods run on the sink writer's own thread, so they may block within `block_in_place`.
pub trait Sink: Send + 'static {
    /// Shows records that are about to be sent, so that what they need can be set up for many at once.
    async fn prepare(&mut self, _upcoming: &[&Records]) -> Result<()> {
        Ok(())
    }

    /// Takes records, in order. They need not be durable on return. A slow destination makes this wait.
    async fn send(&mut self, records: &Records) -> Result<(), SendError>;

    /// Returns once all that was sent is durable, and `checkpoints` with it if the destination keeps them. There are
    /// several checkpoints only when a pool's root task spawns other tasks.
    async fn commit(&mut self, checkpoints: &[Checkpoint]) -> Result<()>;

    /// Returns once it is certain that whoever takes the stream over resumes from the last commit, or from a later one.
    /// That needs no work unless this sink can go on committing after it has been replaced.
    async fn confirm_commit(&mut self) -> Result<()> {
        Ok(())
    }

    /// Whether readers see nothing until the commit, so that a late commit means late events.
    fn is_transactional(&self) -> bool {
        false
    }

    /// To the destination. A commit takes a few of them.
    fn round_trip(&self) -> RoundTrip {
        RoundTrip::default()
    }
}

pub enum SendError {
    /// Nothing of this event was sent, and all before it were. The sink can still commit those.
    ///
    /// It is never a snapshot event: a page has one checkpoint, so a part of one must not be committed. A snapshot event
    /// that is rejected gives [`Failed`](Self::Failed).
    Rejected {
        event: EventId,
        failure: Failure,
    },
    /// The sink has learnt something of the destination that only a new sink can apply.
    Outdated,
    Failed(Failure),
}

impl From<Failure> for SendError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}
