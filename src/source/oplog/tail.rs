//! Reads the oplog of a replica set as one stream without gaps, whichever members are up. [`Dedup`] explains why no
//! entry is skipped or repeated.
//!
//! Each cursor has exactly one fetch under way, started when its last reply was taken. So the next reply arrives while
//! this one is encoded, and a caller that stops reading holds at most one reply for each member, or the
//! spans that its catch-up source has read ahead.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, info, warn};

use super::batch::OplogBatch;
use super::cursor::{Cursor, CursorError};
use super::gap::Loss;
use super::member::OplogMember;
use super::member_state::MemberState;
use super::query::OplogQuery;
use crate::code::Code;
use crate::event::Position;
use crate::failure::{Failure, Severity};
use crate::mongo::{ReplicaSet, reinitiated};
use crate::order::{self, BatchBudget, Dedup, Follow, Role};
use crate::runtime::{Fault, Faults, LogThrottle};
use crate::source::lost::LostHistory;
use crate::state::WAYS_OUT_OF_ANOTHER_DEPLOYMENT;

/// How long the stream waits for the catch-up source before it opens cursors on the other members.
const CATCH_UP_SOURCE_WAIT: Duration = Duration::from_millis(300);
const SILENCE_BEFORE_WARNING: Duration = Duration::from_secs(5);

type Address = Arc<str>;

/// Why no member can go on from the frontier.
pub enum TailEnd {
    Lost(Loss),
    Failed(Failure),
}

struct Fetched<M: OplogMember> {
    address: Address,
    number: u64,
    took: Duration,
    outcome: Result<(Option<Cursor<M>>, OplogBatch), CursorError>,
}

pub struct Tail<M: OplogMember> {
    replica_set: ReplicaSet<M>,
    query: Arc<OplogQuery>,
    follow: Follow,
    budget: BatchBudget,
    dedup: Dedup<Address>,
    states: BTreeMap<Address, MemberState<M>>,
    fetches: JoinSet<Fetched<M>>,
    fetches_begun: u64,
    last_source: Option<Address>,
    /// When the caller began to wait for the next batch.
    asked: Option<Instant>,
    throttle: LogThrottle,
    /// Held while no member can be read.
    fault: Option<Fault>,
}

impl<M: OplogMember> Tail<M> {
    pub fn new(
        replica_set: ReplicaSet<M>,
        query: Arc<OplogQuery>,
        follow: Follow,
        start: Position,
        budget: BatchBudget,
    ) -> Self {
        Self {
            replica_set,
            query,
            follow,
            budget,
            dedup: Dedup::new(start),
            states: BTreeMap::new(),
            fetches: JoinSet::new(),
            fetches_begun: 0,
            last_source: None,
            asked: None,
            throttle: LogThrottle::default(),
            fault: None,
        }
    }

    /// The member that supplied the latest batch.
    pub fn last_source(&self) -> Option<Address> {
        self.last_source.clone()
    }

    /// The next batch that reaches beyond the frontier. It may begin with entries that were already returned. Nothing
    /// is lost if the call is dropped.
    pub async fn next(&mut self, faults: &Faults) -> Result<OplogBatch, TailEnd> {
        let asked = *self.asked.get_or_insert_with(Instant::now);
        loop {
            let members_changed = self.replica_set.changed();
            self.open_cursors();
            self.check_for_end(asked)?;
            self.fault = self.persistent_failure().map(|failure| faults.report(&failure.cause));
            let now = Instant::now();
            let next_retry =
                self.states.values().map(|state| state.retry_at).filter(|&until| until > now).min();
            tokio::select! {
                biased;
                Some(Ok(fetched)) = self.fetches.join_next() => {
                    if let Some(batch) = self.take(fetched) {
                        (self.asked, self.fault) = (None, None);
                        return Ok(batch);
                    }
                }
                () = sleep_until(asked + CATCH_UP_SOURCE_WAIT), if self.dedup.has_catch_up_source() => self.dedup.release_catch_up_source(),
                () = sleep_until(next_retry.unwrap_or(now)), if next_retry.is_some() => {}
                () = members_changed => {}
            }
        }
    }

    fn take(&mut self, Fetched { address, number, took, outcome }: Fetched<M>) -> Option<OplogBatch> {
        let state = self.states.get_mut(&address).filter(|state| state.fetch == Some(number))?;
        let (cursor, batch) = match outcome {
            Ok(reply) => reply,
            Err(error) => {
                state.failed(error, took);
                self.dedup.cursor_closed(&address);
                return None;
            }
        };
        state.succeeded(took);
        let limits = state.limits();
        let decision = self.dedup.record(&address, batch.bounds, batch.lineage);
        match cursor {
            Some(cursor) if decision.keep_cursor => self.begin_fetch(&address, cursor.next(limits)),
            Some(_) => {}
            None => self.budget = batch.budget,
        }
        decision.is_new.then(|| {
            self.throttle.clear();
            if self.follow != Follow::All && self.last_source.as_ref() != Some(&address) {
                info!(code = %Code::MemberFollowed, member = %address, "following {address}");
            }
            self.last_source = Some(address);
            batch
        })
    }

    fn begin_fetch(
        &mut self,
        address: &Address,
        fetch: impl Future<Output = Result<(Option<Cursor<M>>, OplogBatch), CursorError>> + Send + 'static,
    ) {
        self.fetches_begun += 1;
        let (address, number) = (Arc::clone(address), self.fetches_begun);
        if let Some(state) = self.states.get_mut(&address) {
            state.fetch = Some(number);
        }
        self.fetches.spawn(async move {
            let began = Instant::now();
            let outcome = fetch.await;
            Fetched { address, number, took: began.elapsed(), outcome }
        });
    }

    /// Updates the member states from the replica set's monitor, and opens a cursor on each member that should have
    /// one.
    fn open_cursors(&mut self) {
        let frontier = self.dedup.frontier();
        let mut former = std::mem::take(&mut self.states);
        for description in self.replica_set.members().iter() {
            let (address, mut state) =
                former.remove_entry(description.member.address()).unwrap_or_else(|| {
                    (description.member.address().into(), MemberState::new(description.clone()))
                });
            state.description = description.clone();
            state.clear_outdated_expiry(frontier);
            self.states.insert(address, state);
        }
        former.keys().for_each(|address| self.dedup.cursor_closed(address));

        let chosen = self.wanted_role().map(|role| {
            order::choose(role, &self.states.values().map(MemberState::candidate).collect::<Vec<_>>())
        });
        let mut to_open = Vec::new();
        for (index, (address, state)) in self.states.iter_mut().enumerate() {
            if chosen.is_some_and(|chosen| chosen != Some(index)) {
                state.fetch = None;
                self.dedup.cursor_closed(address);
            } else if state.fetch.is_none()
                && state.retry_at <= Instant::now()
                && self.dedup.may_open(address)
            {
                to_open.push((Arc::clone(address), state.description.member.clone(), state.limits()));
            }
        }
        for (address, member, limits) in to_open {
            debug!("opening a cursor on {address} {frontier}");
            let (identity, query, budget) =
                (self.replica_set.identity.clone(), Arc::clone(&self.query), self.budget);
            self.begin_fetch(&address, async move {
                Cursor::open(member, &identity, query, frontier, budget, limits.wait)
                    .await?
                    .next(limits)
                    .await
            });
        }
    }

    fn wanted_role(&self) -> Option<Role> {
        match self.follow {
            Follow::All => None,
            Follow::Primary => Some(Role::Primary),
            Follow::Secondary => Some(Role::Secondary),
        }
    }

    /// Fails if no member can continue. History counts as lost only when every member has said that it lacks it,
    /// because a member that is down may still have it.
    fn check_for_end(&mut self, asked: Instant) -> Result<(), TailEnd> {
        if self.replica_set.is_replaced() {
            return Err(TailEnd::Failed(reinitiated(&self.replica_set.latest_identity())));
        }
        let states = || self.states.values();
        let frontier = self.dedup.frontier();
        let all_have_answered = states().all(|state| state.lacks_history() || state.refusal().is_some());
        let role = self.wanted_role();
        let deciding =
            states().filter(|state| all_have_answered || state.role() == role.unwrap_or(Role::Primary));
        if let Some(refusal) =
            deciding.filter_map(MemberState::refusal).next().cloned().or_else(|| self.replica_set.denial())
        {
            return Err(TailEnd::Failed(refusal));
        }
        let oldest = states().filter_map(|state| match state.error {
            Some(CursorError::Expired { oldest }) => Some(oldest),
            _ => None,
        });
        let foreign = states().find_map(|state| match &state.error {
            Some(CursorError::Foreign(reason)) => Some(format!("{} {reason}", state.address())),
            _ => None,
        });
        let rolled_back = states().filter_map(|state| match state.error {
            Some(CursorError::RolledBack(rolled_back)) => Some(rolled_back),
            _ => None,
        });
        match (oldest.min(), rolled_back.min_by_key(|it| it.next), foreign) {
            (_, Some(rolled_back), None) if all_have_answered => {
                Err(TailEnd::Lost(Loss::RolledBack(rolled_back)))
            }
            (Some(oldest), None, None) if all_have_answered => {
                Err(TailEnd::Lost(Loss::Expired(LostHistory { needed: frontier.ts(), oldest })))
            }
            (_, _, Some(foreign)) if all_have_answered => Err(TailEnd::Failed(Failure::new(
                Code::DeploymentMismatch,
                Severity::Gap,
                format!(
                    "the checkpoint belongs to another deployment, or the replica set was rebuilt: it is {frontier}, \
                     but {foreign}"
                ),
                WAYS_OUT_OF_ANOTHER_DEPLOYMENT,
            ))),
            _ if asked.elapsed() >= SILENCE_BEFORE_WARNING => {
                self.explain_silence();
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn is_being_served(&self) -> bool {
        self.states.values().any(|state| state.fetch.is_some() && state.error.is_none())
    }

    /// What keeps the stream waiting, if that is a failure.
    fn persistent_failure(&self) -> Option<&Failure> {
        self.states.values().find_map(MemberState::persistent_failure).filter(|_| !self.is_being_served())
    }

    fn explain_silence(&mut self) {
        if self.is_being_served() {
            return;
        }
        let states = || self.states.values();
        if states().any(MemberState::lacks_history) && self.throttle.is_due() {
            let unanswered: Vec<_> =
                states().filter(|state| !state.lacks_history()).map(MemberState::address).collect();
            warn!(
                code = %Code::OplogUnavailable,
                "no member that answers has the oplog from {}; waiting for {unanswered:?}, which may. If they will not \
                 come back, remove them from the replica set, or name one member in --uri with directConnection=true",
                self.dedup.frontier().ts()
            );
        } else if let Some(role) =
            self.wanted_role().filter(|&role| states().all(|state| state.role() != role))
            && self.throttle.is_due()
        {
            let failures = states().filter_map(|state| state.description.failure.as_deref());
            let why = String::from_iter(failures.flat_map(|failure| ["; ", &failure.cause]));
            warn!(
                code = %Code::NoEligibleMember,
                "waiting for a member in the role {role:?}, as --follow asks; --follow all reads any member{why}"
            );
        }
    }
}
