//! Where events go.

mod kafka;
mod records;
mod stdout;

use std::sync::Arc;

pub use kafka::reader::{Consumed, Extent, TopicReader};
pub use kafka::{Board, GroupEvent, KafkaOutput, PoolMember, Post, Rehearsal, Tenure, TopicFacts};
pub use records::{Destination, Record, Records};

use crate::admin::Progress;
use crate::checkpoint::Checkpoint;
use crate::config::KafkaSettings;
use crate::event::EventId;
use crate::failure::{Failure, Result};

/// A destination for records. Its methods block, and run on a thread of their own.
///
/// After any error the sink is dropped, and the stream starts again from the last commit.
pub trait Sink: Send {
    /// Takes records, in order. They may not be durable yet. A slow destination makes this wait.
    fn send(&mut self, records: &Records) -> Result<(), Unsent>;

    /// Returns once all that was sent is durable, and `checkpoints` with it if the sink keeps a copy. There are several
    /// only when a pool's root founds other units.
    fn commit(&mut self, checkpoints: &[Checkpoint]) -> Result<()>;

    /// Whether readers see nothing until the commit, so that a late commit means late events.
    fn hides_until_commit(&self) -> bool {
        false
    }
}

pub struct Unsent {
    pub failure: Failure,
    /// Nothing of this event was sent, and all before it were. Those may still be committed.
    pub from: Option<EventId>,
}

impl From<Failure> for Unsent {
    fn from(failure: Failure) -> Self {
        Self { failure, from: None }
    }
}

/// What outlives a sink, and opens the next one.
#[derive(Clone)]
pub enum Output {
    Stdout,
    Kafka(Arc<KafkaOutput>),
}

impl Output {
    /// Fails within seconds if the destination cannot be reached.
    pub fn reach(kafka: Option<KafkaSettings>, progress: Arc<Progress>) -> Result<Self> {
        Ok(match kafka {
            Some(settings) => Self::Kafka(Arc::new(KafkaOutput::reach(settings, progress)?)),
            None => Self::Stdout,
        })
    }

    /// See [`KafkaOutput::cluster`]. It waits for Kafka only before the first sink has been opened.
    pub fn cluster(&self) -> Result<Option<&str>> {
        match self {
            Self::Stdout => Ok(None),
            Self::Kafka(output) => output.cluster().map(Some),
        }
    }

    /// For a replay, which must not disturb a daemon of the same name.
    pub fn open_without_checkpoint(&self) -> Result<Box<dyn Sink>> {
        Ok(match self {
            Self::Stdout => Box::new(stdout::StdoutSink::open()?),
            Self::Kafka(output) => Box::new(output.open_without_checkpoint()?),
        })
    }

    /// A sink, and its copy of the checkpoint. `vet` sees that copy before any other daemon is fenced, so that a
    /// daemon pointed at the wrong deployment stops itself and not the right one.
    pub fn open(
        &self,
        post: Option<&Post>,
        vet: impl FnOnce(Option<Checkpoint>) -> Result<()>,
    ) -> Result<(Box<dyn Sink>, Option<Checkpoint>)> {
        Ok(match self {
            Self::Stdout => (Box::new(stdout::StdoutSink::open()?), None),
            Self::Kafka(output) => {
                let (sink, copy) = match post {
                    Some(post) => {
                        output.open_at(post, vet).map(|(sink, copy)| (Box::new(sink) as _, copy))?
                    }
                    None => output.open(vet)?,
                };
                let cluster = output.cluster()?;
                (sink, copy.map(|copy| copy.found_in(cluster)))
            }
        })
    }
}
