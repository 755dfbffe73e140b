//! Decides when a plan or a read that has failed is tried again, and when a scan has to start again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::{debug, warn};

use super::collections::{Collections, ScanError, Scanner, Unavailable};
use crate::code::Code;
use crate::event::{Namespace, Timestamp};
use crate::failure::Result;
use crate::runtime::{Backoff, Fault, Faults, LogThrottle};
use crate::state::{CollectionSnapshot, Scan, Snapshots};

/// A snapshot waits while the stream is further behind. It is well within the five minutes of history that a server
/// keeps by default.
pub const MAX_LAG_SECONDS: u32 = 30;

const FAILURES_WORTH_A_WARNING: u32 = 3;

/// To start a scan again takes about this long for each document so far, so its member is worth as long a wait.
const TIME_A_DOCUMENT: Duration = Duration::from_micros(5);
const SHORTEST_WAIT_FOR_A_MEMBER: Duration = Duration::from_secs(10);
/// A member that lags is unavailable on and off. After this long without that, an outage is a new one.
const TIME_BETWEEN_OUTAGES: Duration = Duration::from_secs(60);

/// What a server answered to a plan or a read.
pub struct Attempt<T> {
    pub number: u32,
    pub name: String,
    pub address: String,
    outcome: Result<T, ScanError>,
}

impl<T> Attempt<T> {
    pub fn new(snapshot: CollectionSnapshot, scanner: &dyn Scanner, outcome: Result<T, ScanError>) -> Self {
        Self { number: snapshot.number, name: snapshot.name, address: scanner.address().to_owned(), outcome }
    }

    pub fn found(&self) -> Option<&T> {
        self.outcome.as_ref().ok()
    }
}

pub struct ScanRetries {
    collections: Arc<dyn Collections>,
    faults: Faults,
    /// By the number of the snapshot.
    states: BTreeMap<u32, RetryState>,
    throttle: LogThrottle,
}

/// Of one snapshot, since its last read that went well.
#[derive(Default)]
struct RetryState {
    failures: u32,
    throttle: LogThrottle,
    /// It keeps the daemon from being ready.
    fault: Option<Fault>,
    backoff: Backoff,
    rests_until: Option<Instant>,
    /// When the member of a natural scan was first and last found unavailable.
    outage: Option<(Instant, Instant)>,
    /// For each time that the collection was not found, the member's last write.
    not_found_at: Vec<Timestamp>,
}

impl ScanRetries {
    pub fn new(collections: Arc<dyn Collections>, faults: Faults) -> Self {
        Self { collections, faults, states: BTreeMap::new(), throttle: LogThrottle::default() }
    }

    pub fn forget(&mut self, number: u32) {
        self.states.remove(&number);
    }

    pub fn retain(&mut self, snapshots: &Snapshots) {
        self.states.retain(|&number, _| snapshots.snapshot(number).is_some());
    }

    /// Changes come first, and the server would refuse a read as of a time long past.
    pub fn is_near_the_head(&mut self, time: Timestamp) -> bool {
        let lag = self.collections.last_write().seconds.saturating_sub(time.seconds);
        if lag > MAX_LAG_SECONDS && self.throttle.is_due() {
            warn!(
                code = %Code::SnapshotWaitsForStream,
                lag_seconds = lag,
                "the snapshot waits for the stream, which is {lag} s behind"
            );
        }
        lag <= MAX_LAG_SECONDS
    }

    pub fn is_ready_at(&self, number: u32, time: Timestamp) -> bool {
        self.states.get(&number).is_none_or(|state| {
            state.rests_until.is_none_or(|until| until <= Instant::now())
                && state.not_found_at.last().is_none_or(|&by| by <= time)
        })
    }

    /// Usually the stream brings the drop or the rename first. The second look is for a drop that was rolled back.
    pub fn is_gone_at(&self, number: u32, time: Timestamp) -> bool {
        self.states
            .get(&number)
            .is_some_and(|state| matches!(state.not_found_at[..], [_, .., by] if by <= time))
    }

    pub fn has_lost_its_member(&mut self, snapshot: &CollectionSnapshot) -> bool {
        let state = self.states.entry(snapshot.number).or_default();
        snapshot.scan.iter().flat_map(Scan::naturals).any(|natural| {
            match self.collections.scanner_of(&natural.process) {
                Ok(_) => false,
                Err(Unavailable::ForNow) => {
                    state.has_waited_enough_for_member(snapshot.documents, Instant::now())
                }
                Err(Unavailable::ForGood) => true,
            }
        })
    }

    /// `None` if the attempt is to be made again, at a later time. It fails only for a fatal failure.
    pub fn unless_failed<T>(
        &mut self,
        Attempt { number, name, address, outcome }: Attempt<T>,
        snapshots: &mut Snapshots,
    ) -> Result<Option<T>> {
        let (namespace, state) = (Namespace::parse(name.as_bytes()), self.states.entry(number).or_default());
        let (cause, has_member_failed) = match outcome {
            Ok(found) => return Ok(Some(found)),
            Err(ScanError::Gone { by }) => {
                state.not_found_at.push(by);
                return Ok(None);
            }
            Err(ScanError::Outdated) => {
                if let Some(snapshot) = snapshots.snapshot(number).filter(|snapshot| snapshot.scan.is_some())
                {
                    warn!(
                        code = %Code::SnapshotRestarted,
                        ns = name,
                        documents = snapshot.documents,
                        "{namespace} is sharded anew, or the source has changed, so its snapshot starts again, which \
                         repeats {} documents",
                        snapshot.documents
                    );
                    snapshots.plan_again(number);
                }
                return Ok(None);
            }
            Err(ScanError::Failed(failure) | ScanError::NoRouting(failure)) if !failure.is_transient() => {
                return Err(failure);
            }
            Err(ScanError::Failed(failure)) => (failure.cause, true),
            Err(ScanError::NoRouting(failure)) => {
                (format!("its chunks cannot be looked up on the config server: {}", failure.cause), false)
            }
            Err(ScanError::Expired) => {
                let setting = "minSnapshotHistoryWindowInSeconds";
                (
                    format!("{address} no longer has the data as of the stream's position (see {setting})"),
                    false,
                )
            }
            Err(ScanError::Unavailable | ScanError::RecordDeleted) => {
                (format!("{address} cannot read it as of the stream's position"), false)
            }
        };
        state.failures += 1;
        state.rests_until = Some(Instant::now() + state.backoff.next_pause());
        let is_stalled = state.failures >= FAILURES_WORTH_A_WARNING;
        if !has_member_failed {
            state.outage = None;
        }
        if has_member_failed || is_stalled {
            self.collections.avoid(&address, has_member_failed);
        }
        state.fault = is_stalled.then(|| self.faults.report(&cause));
        if is_stalled && state.throttle.is_due_for(&cause) {
            warn!(
                code = %Code::SnapshotStalled,
                ns = name,
                member = address,
                "the snapshot of {namespace} is held up: {cause}; will keep trying"
            );
        } else {
            debug!("a read of {namespace} will be tried again: {cause}");
        }
        Ok(None)
    }
}

impl RetryState {
    fn has_waited_enough_for_member(&mut self, documents: u64, now: Instant) -> bool {
        let worth = SHORTEST_WAIT_FOR_A_MEMBER + TIME_A_DOCUMENT.mul_f64(documents as f64);
        let ongoing = self.outage.filter(|&(_, last)| now - last < TIME_BETWEEN_OUTAGES);
        let first = ongoing.map_or(now, |(first, _)| first);
        self.outage = Some((first, now));
        now - first > worth
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_for_a_member_starts_again_once_it_has_been_back_for_long() {
        let (mut state, start) = (RetryState::default(), Instant::now());
        let gives_up = [0, 9, 100, 109, 111]
            .map(|second| state.has_waited_enough_for_member(0, start + Duration::from_secs(second)));
        assert_eq!(gives_up, [false, false, false, false, true]);
    }
}
