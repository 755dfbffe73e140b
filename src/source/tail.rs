//! The oplog of a replica set as one unbroken stream, whichever members are up.
//!
//! Each cursor has exactly one fetch under way, started when its last reply was taken. So the next reply
//! arrives while this one is formatted, and a caller that stops asking holds at most one reply per member.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use tracing::{debug, info, warn};

use super::cursor::{Cursor, Setback};
use super::lane::Lane;
use super::restore::initiated_anew;
use super::span::Span;
use super::{LostHistory, OplogQuery, RolledBack, Roster};
use crate::checkpoint::WAYS_OUT_OF_ANOTHER_DEPLOYMENT;
use crate::code::Code;
use crate::event::Position;
use crate::failure::{Failure, Severity};
use crate::order::{self, Follow, Race, Ration, Role};
use crate::retry::{Fault, Faults, LogThrottle};

/// How long the stream waits for the one member that ships a backlog before it asks the others.
const SHIPPER_PATIENCE: Duration = Duration::from_millis(300);
const SILENCE_WORTH_A_WARNING: Duration = Duration::from_secs(5);

type Address = Arc<str>;

/// Why no member can go on from the frontier.
pub enum DeadEnd {
    Lost(LostHistory),
    RolledBack(RolledBack),
    Failed(Failure),
}

struct Fetched {
    address: Address,
    number: u64,
    took: Duration,
    outcome: Result<(Option<Cursor>, Span), Setback>,
}

pub struct Tail {
    roster: Roster,
    query: Arc<OplogQuery>,
    follow: Follow,
    ration: Ration,
    race: Race<Address>,
    lanes: BTreeMap<Address, Lane>,
    fetches: JoinSet<Fetched>,
    fetches_begun: u64,
    last_supplier: Option<Address>,
    /// When the next span was first asked for.
    asked: Option<Instant>,
    reminder: LogThrottle,
    /// Held while no member can be read.
    fault: Option<Fault>,
}

impl Tail {
    pub fn new(
        roster: Roster,
        query: Arc<OplogQuery>,
        follow: Follow,
        start: Position,
        ration: Ration,
    ) -> Self {
        Self {
            roster,
            query,
            follow,
            ration,
            race: Race::new(start),
            lanes: BTreeMap::new(),
            fetches: JoinSet::new(),
            fetches_begun: 0,
            last_supplier: None,
            asked: None,
            reminder: LogThrottle::default(),
            fault: None,
        }
    }

    /// The member that gave the latest span.
    pub fn supplier(&self) -> Option<Address> {
        self.last_supplier.clone()
    }

    /// The next span that reaches beyond all before it. It may begin with entries that were already given.
    /// Nothing is lost if the call is dropped.
    pub async fn next(&mut self, faults: &Faults) -> Result<Span, DeadEnd> {
        let asked = *self.asked.get_or_insert_with(Instant::now);
        loop {
            self.open_cursors();
            self.check_for_dead_end(asked)?;
            self.fault = self.trouble().map(|failure| faults.report(&failure.cause));
            let now = Instant::now();
            let rested = self.lanes.values().map(|lane| lane.rests_until).filter(|&until| until > now).min();
            tokio::select! {
                biased;
                Some(Ok(fetched)) = self.fetches.join_next() => {
                    if let Some(span) = self.take(fetched) {
                        (self.asked, self.fault) = (None, None);
                        return Ok(span);
                    }
                }
                () = sleep_until(asked + SHIPPER_PATIENCE), if self.race.has_shipper() => self.race.reopen(),
                () = sleep_until(rested.unwrap_or(now)), if rested.is_some() => {}
                () = self.roster.changed() => {}
            }
        }
    }

    fn take(&mut self, Fetched { address, number, took, outcome }: Fetched) -> Option<Span> {
        let lane = self.lanes.get_mut(&address).filter(|lane| lane.fetch == Some(number))?;
        let (cursor, span) = match outcome {
            Ok(reply) => reply,
            Err(setback) => {
                lane.failed(setback, took);
                self.race.withdraw(&address);
                return None;
            }
        };
        lane.succeeded(took);
        let limit = lane.reply_limit;
        let verdict = self.race.offer(&address, span.offer, span.lineage);
        match cursor {
            Some(cursor) if verdict.keep_cursor => self.begin_fetch(&address, cursor.next(limit)),
            Some(_) => {}
            None => self.ration = span.ration,
        }
        verdict.fresh.then(|| {
            self.reminder.clear();
            if self.follow != Follow::All && self.last_supplier.as_ref() != Some(&address) {
                info!(code = %Code::MemberFollowed, member = %address, "following {address}");
            }
            self.last_supplier = Some(address);
            span
        })
    }

    fn begin_fetch(
        &mut self,
        address: &Address,
        fetch: impl Future<Output = Result<(Option<Cursor>, Span), Setback>> + Send + 'static,
    ) {
        self.fetches_begun += 1;
        let (address, number) = (Arc::clone(address), self.fetches_begun);
        if let Some(lane) = self.lanes.get_mut(&address) {
            lane.fetch = Some(number);
        }
        self.fetches.spawn(async move {
            let began = Instant::now();
            let outcome = fetch.await;
            Fetched { address, number, took: began.elapsed(), outcome }
        });
    }

    /// Brings the lanes in line with the roster, and gives a cursor to each that should have one.
    fn open_cursors(&mut self) {
        let frontier = self.race.frontier();
        let mut former = std::mem::take(&mut self.lanes);
        for seat in self.roster.seats().iter() {
            let (address, mut lane) = former
                .remove_entry(seat.member.address())
                .unwrap_or_else(|| (seat.member.address().into(), Lane::new(seat.clone())));
            lane.seat = seat.clone();
            lane.forgive_short_oplog(frontier);
            self.lanes.insert(address, lane);
        }
        former.keys().for_each(|address| self.race.withdraw(address));

        let chosen = self
            .wanted_role()
            .map(|role| order::choose(role, &self.lanes.values().map(Lane::candidate).collect::<Vec<_>>()));
        let mut to_open = Vec::new();
        for (index, (address, lane)) in self.lanes.iter_mut().enumerate() {
            if chosen.is_some_and(|chosen| chosen != Some(index)) {
                lane.fetch = None;
                self.race.withdraw(address);
            } else if lane.fetch.is_none()
                && lane.rests_until <= Instant::now()
                && self.race.may_open(address)
            {
                to_open.push((Arc::clone(address), lane.seat.member.clone(), lane.reply_limit));
            }
        }
        for (address, member, limit) in to_open {
            debug!("opening a cursor on {address} {frontier}");
            let (set, query, ration) = (self.roster.identity.clone(), Arc::clone(&self.query), self.ration);
            self.begin_fetch(&address, async move {
                Cursor::open(member, &set, &query, frontier, ration, limit).await?.next(limit).await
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

    /// History is lost only when every member has said that it lacks it: one that is down may still have it.
    fn check_for_dead_end(&mut self, asked: Instant) -> Result<(), DeadEnd> {
        if self.roster.is_of_a_replaced_set() {
            return Err(DeadEnd::Failed(initiated_anew(&self.roster.latest_identity())));
        }
        let lanes = || self.lanes.values();
        let frontier = self.race.frontier();
        let all_have_answered = lanes().all(|lane| lane.lacks_history() || lane.refusal().is_some());
        let role = self.wanted_role();
        let deciding =
            lanes().filter(|lane| all_have_answered || lane.role() == role.unwrap_or(Role::Primary));
        if let Some(refusal) =
            deciding.filter_map(Lane::refusal).next().cloned().or_else(|| self.roster.denial())
        {
            return Err(DeadEnd::Failed(refusal));
        }
        let oldest = lanes().filter_map(|lane| match lane.setback {
            Some(Setback::Lacks { oldest }) => Some(oldest),
            _ => None,
        });
        let foreign = lanes().find_map(|lane| match &lane.setback {
            Some(Setback::Foreign(reason)) => Some(format!("{} {reason}", lane.address())),
            _ => None,
        });
        let rolled_back = lanes().filter_map(|lane| match lane.setback {
            Some(Setback::RolledBack(rolled_back)) => Some(rolled_back),
            _ => None,
        });
        match (oldest.min(), rolled_back.min_by_key(|it| it.next), foreign) {
            (_, Some(rolled_back), None) if all_have_answered => Err(DeadEnd::RolledBack(rolled_back)),
            (Some(oldest), None, None) if all_have_answered => {
                Err(DeadEnd::Lost(LostHistory { needed: frontier.ts(), oldest }))
            }
            (_, _, Some(foreign)) if all_have_answered => Err(DeadEnd::Failed(Failure::new(
                Code::DeploymentMismatch,
                Severity::Gap,
                format!(
                    "the checkpoint belongs to another deployment, or the set was rebuilt: it stands {frontier}, but {foreign}"
                ),
                WAYS_OUT_OF_ANOTHER_DEPLOYMENT,
            ))),
            _ if asked.elapsed() >= SILENCE_WORTH_A_WARNING => {
                self.explain_silence();
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn is_being_served(&self) -> bool {
        self.lanes.values().any(|lane| lane.fetch.is_some() && lane.setback.is_none())
    }

    /// What keeps the stream waiting, if that is a failure.
    fn trouble(&self) -> Option<&Failure> {
        self.lanes.values().find_map(Lane::trouble).filter(|_| !self.is_being_served())
    }

    fn explain_silence(&mut self) {
        if self.is_being_served() {
            return;
        }
        let lanes = || self.lanes.values();
        if lanes().any(Lane::lacks_history) && self.reminder.is_due() {
            let unheard: Vec<_> = lanes().filter(|lane| !lane.lacks_history()).map(Lane::address).collect();
            warn!(
                code = %Code::OplogUnavailable,
                "no member that answers has the oplog from {}; waiting for {unheard:?}, which may. If they will not \
                 come back, remove them from the set, or name one member in --uri with directConnection=true",
                self.race.frontier().ts()
            );
        } else if let Some(role) = self.wanted_role().filter(|&role| lanes().all(|lane| lane.role() != role))
            && self.reminder.is_due()
        {
            let troubles = lanes().filter_map(|lane| lane.seat.trouble.as_deref());
            let why = String::from_iter(troubles.flat_map(|failure| ["; ", &failure.cause]));
            warn!(
                code = %Code::NoEligibleMember,
                "waiting for a member in the role {role:?}, as --follow asks; --follow all reads any member{why}"
            );
        }
    }
}
