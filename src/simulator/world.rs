//! All that exists outside the daemons' memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Waker;
use std::time::Duration;

use fastrand::Rng;
use tokio::sync::Notify;
use tokio::time::Instant;
use tracing::debug;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::host::StdoutModel;
use super::kafka::KafkaModel;
use super::mongo::MongoModel;
use crate::event::EventId;
use crate::order::BUDGET_BYTES;
use crate::sink::Destination;

/// The lock is never contended. It is there because the traits ask for `Send`.
#[derive(Clone)]
pub struct World(Arc<Mutex<WorldState>>);

pub struct WorldState {
    pub rng: Rng,
    pub mongo: MongoModel,
    pub kafka: KafkaModel,
    pub stdout: StdoutModel,
    /// Every process that has been started, by its id.
    pub processes: Vec<ProcessState>,
    pub planted_bug: Option<PlantedBug>,
    /// How many faults of each kind have been injected.
    pub faults: BTreeMap<&'static str, u64>,
    /// For the replies of all shards to one daemon.
    pub reply_budget_bytes: usize,
    /// How many spans of a backlog have been read ahead.
    pub spans_read: u64,
    began: Instant,
    trace: u64,
}

/// A mistake in a model that has the effect of one in the product. The checker must catch each.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PlantedBug {
    /// A commit returns, and the checkpoint is saved, before the records are durable.
    EarlyCheckpoint,
    /// A new producer does not shut out the earlier one.
    MissedFence,
    /// Every other task seems to have arrived at every migration barrier.
    SkippedBarrier,
    /// A page lacks each document that has been updated since it was inserted.
    IncompletePage,
    /// A page holds the documents as they are now, and not as of its time.
    PageAheadOfStream,
    /// A sweep's lookup finds nothing, as if the sweep went by the topic alone.
    SweepWithoutLookup,
    /// A sweep finds each topic without the older half of its records.
    IncompleteReadBack,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    Mongo,
    Kafka,
}

#[derive(Default)]
pub struct ProcessState {
    pub is_frozen: bool,
    pub is_dead: bool,
    /// It crashes when it has been woken this many more times.
    pub crashes_in: Option<u32>,
    pub waker: Option<Waker>,
    pub thawed: Arc<Notify>,
    /// What each message takes at most, beyond the usual.
    pub extra_delay_ms: u64,
    pub cut_off_from: Option<Service>,
    /// The next reply from this service is lost, after the request has taken effect.
    pub loses_reply_from: Option<Service>,
}

/// An event as a consumer finds it.
#[derive(Clone)]
pub struct Published {
    /// Empty for stdout.
    pub topic: String,
    /// Empty for a tombstone.
    pub json: Vec<u8>,
    /// `None` for stdout.
    pub record: Option<KeyedRecord>,
    pub visible_at: Instant,
}

#[derive(Clone)]
pub struct KeyedRecord {
    pub key: Vec<u8>,
    /// `None` for every partition.
    pub partition: Option<i32>,
    pub id: EventId,
    pub operation: &'static str,
    pub destination: Arc<Destination>,
}

impl World {
    pub fn new(rng: Rng, mongo: MongoModel, planted_bug: Option<PlantedBug>) -> Self {
        let (kafka, stdout, processes, faults) = Default::default();
        let began = Instant::now();
        Self(Arc::new(Mutex::new(WorldState {
            rng,
            mongo,
            kafka,
            stdout,
            processes,
            planted_bug,
            faults,
            reply_budget_bytes: BUDGET_BYTES,
            spans_read: 0,
            began,
            trace: 0,
        })))
    }

    pub fn with<T>(&self, act: impl FnOnce(&mut WorldState) -> T) -> T {
        act(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn millis(&self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(self.with(|world| world.rng.u64(range)))
    }
}

impl WorldState {
    pub fn count_fault(&mut self, kind: &'static str) {
        debug!("FAULT: {kind}");
        *self.faults.entry(kind).or_default() += 1;
    }

    /// Adds a step of a process, with its time, to the trace.
    pub fn note_step(&mut self, process: usize) {
        let step = [process as u64, self.began.elapsed().as_millis() as u64].map(u64::to_le_bytes);
        self.trace = xxh3_64_with_seed(step.as_flattened(), self.trace);
    }

    /// A hash of when each process has reached a server. Two runs that differ in any step differ in this.
    pub fn trace(&self) -> u64 {
        self.trace
    }
}
