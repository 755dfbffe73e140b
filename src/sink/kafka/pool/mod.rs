//! What a pool asks of Kafka. The group says who should run a unit, and fencing makes sure that nobody else does.
//!
//! A unit starts in three steps: fence, ask the group whether the slot is still ours, read the checkpoint. Whoever is
//! given the slot after the second step fences after the first. So a daemon that wakes from a freeze at any point
//! can at worst make its successor start again.

mod board;
mod group;
mod roll;

use std::sync::Arc;

pub use self::board::Board;
pub use self::group::{GroupEvent, Tenure};
pub use self::roll::PoolMember;
use super::KafkaOutput;
use super::claim::Claim;
use super::ledger::{Ledger, TERMS_KEY};
use super::sink::KafkaSink;
use crate::checkpoint::{Checkpoint, CopyRequest, Register};
use crate::code::Code;
use crate::config::{PoolMode, Terms};
use crate::failure::{Failure, Result, Severity};
use crate::sink::Sink;

/// A daemon's right to run one unit.
#[derive(Clone)]
pub struct Post {
    /// `None` for the root.
    pub shard: Option<String>,
    pub tenure: Arc<Tenure>,
    pub board: Board,
}

impl KafkaOutput {
    /// Fails if a pool runs on other terms. The first daemon of a pool sets them.
    pub fn enter_pool(&self, terms: Terms, slots: i32) -> Result<Board> {
        let (admin, ledger) = (self.admin()?, Ledger::new(&self.clients));
        admin.ensure_checkpoint_topic()?;
        admin.ensure_pool_topic(slots)?;
        let offset = match self.agreed_terms(&terms)? {
            Some(offset) => offset,
            None => ledger.append(TERMS_KEY, &terms.encode())?,
        };
        Board::follow(&self.clients, terms, offset)
    }

    /// Where the same terms are stored, if they are. Fails if a pool runs on others.
    pub fn agreed_terms(&self, terms: &Terms) -> Result<Option<i64>> {
        let Some((offset, stored)) = Ledger::new(&self.clients).last_value(TERMS_KEY)? else {
            return Ok(None);
        };
        match terms.check_against(&stored) {
            Ok(()) => Ok(Some(offset)),
            Err(_) if self.pool_members()?.is_empty() => Ok(None),
            Err(refusal) => Err(refusal),
        }
    }

    pub fn ensure_slots(&self, slots: i32) -> Result<()> {
        self.admin()?.ensure_pool_topic(slots)
    }

    pub fn post_request(&self, request: &CopyRequest) -> Result<()> {
        Ledger::new(&self.clients).append_request(request)
    }

    /// Each request has a key of its own, so compaction would otherwise keep them all for ever.
    pub fn remove_requests(&self, keys: &[String]) -> Result<()> {
        keys.iter().try_for_each(|key| Ledger::new(&self.clients).remove(key))
    }

    pub(in crate::sink) fn open_at(
        self: &Arc<Self>,
        post: &Post,
        vet: impl FnOnce(Option<Checkpoint>) -> Result<()>,
    ) -> Result<(KafkaSink, Option<Checkpoint>)> {
        let (ledger, visible) = (Ledger::new(&self.clients), post.board.register()?);
        vet(visible.root.clone())?;
        let (admin, topic) = (self.admin()?, &self.clients.settings.checkpoint_topic);
        admin.partitions(topic)?.ok_or_else(|| board::deleted(topic))?;
        let publisher = self.transactional_publisher(post.shard.as_deref())?;
        post.tenure.confirm()?;
        let wants_whole = |register: &Register| {
            let is_standby = self.clients.settings.pool.is_some_and(|pool| pool.mode == PoolMode::Standby);
            post.shard.is_none() && register.division().is_some_and(|root| root.closed || is_standby)
        };
        if post.shard.is_none() && !post.board.is_pooled() {
            // A daemon that has run the stream alone then stops for good.
            Claim::write(&ledger)?;
        }
        publisher.fence_others()?;
        if wants_whole(&visible) {
            self.fence_units(&visible)?;
        }
        post.tenure.confirm()?;

        let register = self.runtime.block_on(post.board.settled())?;
        let mut sink = KafkaSink::new(Arc::clone(self), publisher, admin);
        let checkpoint = match &post.shard {
            None if wants_whole(&register) => self.reunite(&mut sink, register)?,
            None => register.root,
            Some(shard) => {
                let open =
                    register.live_unit(shard).filter(|_| register.division().is_some_and(|it| !it.closed));
                let gone = || {
                    Failure::transient(
                        Code::TaskObsolete,
                        "the unit is no longer part of the stream",
                        "wait for it to stop",
                    )
                };
                Some(open.ok_or_else(gone)?.clone())
            }
        };
        Ok((sink, checkpoint))
    }

    /// Makes one checkpoint of all. `root` has fenced the root, and `register` was read after that.
    ///
    /// The division is closed first. A unit that starts after that sees it, and one that started before is fenced.
    pub(super) fn reunite(&self, root: &mut KafkaSink, register: Register) -> Result<Option<Checkpoint>> {
        let mut closed = register.root.clone();
        if let Some(Checkpoint { unit: Some(unit), .. }) = &mut closed {
            unit.closed = true;
        }
        root.commit(closed.as_slice())?;
        self.fence_units(&register)?;
        Ok(Ledger::new(&self.clients).settled_register()?.whole())
    }

    /// It also ends their open transactions, which would hide all later checkpoints until they timed out.
    pub(super) fn fence_units(&self, register: &Register) -> Result<()> {
        std::thread::scope(|scope| {
            let shards = register.units().filter(|(unit, _)| !unit.is_root()).map(|(unit, _)| &*unit.shard);
            let fence =
                |shard| scope.spawn(move || self.transactional_publisher(Some(shard))?.fence_others());
            let fencing = Vec::from_iter(shards.map(fence));
            fencing
                .into_iter()
                .try_for_each(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }

    /// For whatever would take the stream, or move its checkpoint, from outside a pool.
    pub fn check_pool_has_left(&self) -> Result<()> {
        match Ledger::new(&self.clients).visible_checkpoint() {
            Ok(latest) if latest.pooled => {}
            Err(failure) if failure.severity != Severity::Corrupt => return Err(failure),
            // A damaged checkpoint stops a pool too, and the caller reports or replaces it.
            _ => return Ok(()),
        }
        let mut daemons = Vec::from_iter(self.pool_members()?.into_iter().map(|member| member.daemon));
        daemons.sort_unstable();
        daemons.dedup();
        if daemons.is_empty() {
            return Ok(());
        }
        Err(Failure::fatal(
            Code::PoolRunning,
            format!("a pool is running the stream {:?}: {daemons:?}", self.clients.settings.stream_name()),
            "drain its daemons first (one that was killed counts until the group's timeout), or join it with --pool",
        ))
    }
}
