//! Carries out the snapshots that the checkpoint owes.
//!
//! Only a round of reads holds the stream. Listing collections and planning scans go on beside it.

mod agenda;
mod effort;
mod errands;
pub(super) mod events;
mod lifecycle;
mod round;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tracing::{debug, warn};

use self::agenda::Agenda;
pub use self::agenda::vet_request;
pub use self::effort::{Effort, Pace};
use self::errands::Errands;
use self::round::Answer;
use super::attempt::Stream;
use super::read::Reader;
use crate::code::Code;
use crate::event::{Namespace, Timestamp};
use crate::failure::Result;
use crate::retry::LogThrottle;
use crate::snapshot::Snapshots;
use crate::source::Topology;
use crate::source::snapshot::{Chunk, Members, Miss, Plan};

/// How often a copy that waits, for the rate limit or for a member, looks again.
const TICK: Duration = Duration::from_millis(20);

/// Well within the five minutes of history that a server keeps by default.
const MAX_LAG_SECONDS: u32 = 30;

const MISSES_WORTH_A_WARNING: u32 = 3;

pub struct Copier {
    stream: Arc<Stream>,
    topology: Arc<Topology>,
    agenda: Agenda,
    members: Members,
    pace: Pace,
    /// By the number of the copy.
    efforts: HashMap<u32, Effort>,
    plans: Errands<Answer<Plan>>,
    /// Read as of where the stream stands, each with the number of its copy.
    chunks: Vec<(u32, Chunk)>,
    /// The last turn changed something, so the next may have more to do.
    is_restless: bool,
    waiting: LogThrottle,
}

impl Copier {
    pub fn new(stream: Arc<Stream>, topology: Arc<Topology>) -> Self {
        Self {
            agenda: Agenda::new(Arc::clone(&stream), Arc::clone(&topology)),
            members: Members::new(Arc::clone(&topology), stream.settings.follow),
            pace: Pace::new(stream.settings.snapshot.rate),
            efforts: HashMap::new(),
            plans: Errands::default(),
            chunks: Vec::new(),
            is_restless: true,
            waiting: LogThrottle::default(),
            stream,
            topology,
        }
    }

    /// Returns when it should have a turn. Nothing is lost if the call is dropped.
    pub async fn has_work(&mut self, is_busy: bool) {
        if self.chunks.is_empty() && !self.is_restless {
            tokio::select! {
                () = self.agenda.has_news() => {}
                () = self.plans.any_done() => {}
                () = tokio::time::sleep(TICK), if is_busy => {}
            }
        }
    }

    /// The time that the stream must reach before any copy goes on.
    pub fn horizon(&self) -> Option<Timestamp> {
        self.agenda.horizon()
    }

    pub async fn publish_and_tend(&mut self, reader: &mut Reader<'_>) -> Result<()> {
        let (time, oldest_prepared, outlet) = (reader.reached(), reader.oldest_prepared(), reader.outlet());
        self.publish_chunks(outlet, time).await?;
        lifecycle::give_up_unpublished(outlet);
        self.agenda.tend(&mut outlet.snapshots, time)?;
        self.take_plans(&mut outlet.snapshots)?;
        if self.agenda.allows_copies_at(time) {
            self.end_copies(outlet, time, oldest_prepared).await?;
            self.begin_copies(outlet, time).await?;
            self.start_plans(&mut outlet.snapshots, time);
        }
        self.efforts.retain(|&number, _| outlet.snapshots.copy(number).is_some());
        self.is_restless = outlet.flush().await;
        Ok(())
    }

    /// Changes come first, and a read as of a time long past would be refused.
    fn is_near_the_head(&mut self, time: Timestamp) -> bool {
        let lag = self.topology.last_write().seconds.saturating_sub(time.seconds);
        if lag > MAX_LAG_SECONDS && self.waiting.is_due() {
            warn!(
                code = %Code::SnapshotWaitsForStream,
                lag_seconds = lag,
                "the snapshot waits for the stream, which is {lag} s behind"
            );
        }
        lag <= MAX_LAG_SECONDS
    }

    /// What was missed is tried again at a later time, unless the failure is lasting.
    fn unless_missed<T>(
        &mut self,
        Answer { number, name, address, outcome }: Answer<T>,
        snapshots: &mut Snapshots,
    ) -> Result<Option<T>> {
        let namespace = Namespace::parse(name.as_bytes());
        let trouble = &mut self.efforts.entry(number).or_default().trouble;
        let (cause, is_the_members_fault) = match outcome {
            Ok(found) => return Ok(Some(found)),
            Err(Miss::Gone { by }) => {
                trouble.not_found(by);
                return Ok(None);
            }
            Err(Miss::Outdated) => {
                if let Some(copy) = snapshots.copy(number).filter(|copy| copy.scan.is_some()) {
                    warn!(
                        code = %Code::SnapshotRestarted,
                        ns = namespace.full_name(),
                        documents = copy.copied,
                        "{namespace} is sharded anew, so its copy starts again, which repeats {} documents",
                        copy.copied
                    );
                    snapshots.plan_again(number);
                }
                return Ok(None);
            }
            Err(Miss::Failed(failure) | Miss::NoRouting(failure)) if !failure.is_transient() => {
                return Err(failure);
            }
            Err(Miss::Failed(failure)) => (failure.cause, true),
            Err(Miss::NoRouting(failure)) => {
                (format!("its chunks cannot be looked up on the config server: {}", failure.cause), false)
            }
            Err(Miss::Expired) => (
                format!(
                    "{address} no longer has the data as of the stream's position (see minSnapshotHistoryWindowInSeconds)"
                ),
                false,
            ),
            Err(Miss::Unavailable | Miss::NoAnchor) => {
                (format!("{address} cannot read it as of the stream's position"), false)
            }
        };
        trouble.rest();
        if is_the_members_fault {
            self.members.blame(&address);
        } else {
            trouble.member_has_answered();
            if trouble.misses >= MISSES_WORTH_A_WARNING {
                self.members.avoid(&address);
            }
        }
        let is_held_up = trouble.misses >= MISSES_WORTH_A_WARNING;
        trouble.fault = is_held_up.then(|| self.stream.progress.activity.faults.report(&cause));
        if is_held_up && trouble.reminder.is_due_for(&cause) {
            warn!(
                code = %Code::SnapshotStalled,
                ns = namespace.full_name(),
                member = address,
                "the copy of {namespace} is held up: {cause}; will keep trying"
            );
        } else {
            debug!("a read of {namespace} will be tried again: {cause}");
        }
        Ok(None)
    }
}
