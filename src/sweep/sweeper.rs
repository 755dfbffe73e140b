//! Takes each sweep and each repair from its beginning to its end.
//!
//! Invariant: a key is deleted only if a lookup as of a watermark has found no document for that place, and its delete is
//! published while the stream stands at that watermark. So the delete precedes any change that brings the key back. What
//! was read from the topic only chooses the keys to look up, and may be as old as it likes, unless others write to the
//! topic too: see `tail.rs`.
//!
//! The sweeper keeps no copy of the checkpoint. The pipeline lends it for each call, and publishes the page that a call
//! returns before it queues the checkpoint.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::oneshot;
use tokio::time::sleep;
use tracing::info;

use super::context::SweepContext;
use super::empty_topics::EmptyTopicsCheck;
use super::lookup::{Answer, FinishedLookup, Lookup, Lookups};
use super::page::{PageBuilder, SweepPage};
use super::progress::{Origin, RoundKind, RoundProgress};
use super::round::{Work, start_round};
use super::stale_keys::StaleKeys;
use super::topic_watch::{OutdatedPlacement, TopicWatch, remove_outdated_notes};
use super::triggers::waits_for_snapshots;
use crate::code::Code;
use crate::config::OnDrop;
use crate::event::{CatalogChange, Namespace, SourceEvent, Timestamp};
use crate::failure::Result;
use crate::runtime::{on_own_thread, outcome_of};
use crate::sink::Route;
use crate::snapshot::{FoundDocuments, PageSizer, RateLimiter};
use crate::state::{Checkpoint, Sweep, Sweeps};

/// How often a sweep that waits looks again.
const TICK: Duration = Duration::from_millis(20);

/// It is called once the checkpoint, as the sweeper has left it, is committed.
pub type AfterCommit = Box<dyn FnOnce() + Send>;

pub struct Sweeper {
    context: SweepContext,
    empty_topics: EmptyTopicsCheck,
    /// `None` in a task that hands its sweeps to the root task.
    topic_watch: Option<TopicWatch>,
    /// By [`RoundKind`].
    rounds: [Option<RoundProgress>; 2],
    /// By sweeps, since the last that was complete.
    deleted: u64,
    lookups: Lookups,
    sizer: PageSizer,
    sequence: u64,
    /// A page has just been published, so the next can follow at once.
    is_dirty: bool,
}

impl Sweeper {
    pub fn new(context: SweepContext, runs_sweeps: bool) -> Self {
        Self {
            empty_topics: EmptyTopicsCheck::default(),
            topic_watch: runs_sweeps.then(|| TopicWatch::start(context.clone())),
            rounds: [None, None],
            deleted: 0,
            lookups: Lookups::default(),
            sizer: PageSizer::default(),
            sequence: 0,
            is_dirty: true,
            context,
        }
    }

    pub fn runs_sweeps(&self) -> bool {
        self.topic_watch.is_some()
    }

    /// Afterwards, [`take_outdated_placements`](Self::take_outdated_placements) knows of all that came before the call.
    pub async fn look_at_topics(&mut self) {
        OptionFuture::from(self.topic_watch.as_mut().map(TopicWatch::look_again)).await;
    }

    /// Returns when [`poll`](Self::poll) may have something to do. It is cancel safe.
    pub async fn has_work(&mut self, sweeps: &Sweeps) {
        let is_busy = self.runs_sweeps() && (sweeps.is_busy() || self.rounds.iter().any(Option::is_some));
        if !self.is_dirty {
            tokio::select! {
                biased;
                Some(true) = OptionFuture::from(self.topic_watch.as_mut().map(TopicWatch::has_found)) => {}
                () = sleep(TICK), if is_busy => {}
                else => std::future::pending().await,
            }
        }
    }

    /// The watermark that the next lookup waits for.
    pub fn earliest_time(&self) -> Option<Timestamp> {
        self.next_keys().map(|(keys, _)| self.lookups.earliest(keys))
    }

    pub fn take_outdated_placements(&mut self) -> Result<Vec<OutdatedPlacement>> {
        self.topic_watch.as_mut().map_or(Ok(Vec::new()), TopicWatch::take_finding)
    }

    /// For findings whose snapshots are in a committed checkpoint.
    pub async fn remove_outdated_notes(&self, outdated: Vec<OutdatedPlacement>) -> Result<()> {
        let read_back = self.context.read_back.clone();
        let removal =
            on_own_thread(move || async move { remove_outdated_notes(&*read_back.reader()?, outdated) });
        outcome_of(removal.await).await
    }

    /// For each batch of changes, before any lookup that follows them.
    #[inline]
    pub fn note_changes(&mut self, events: &[SourceEvent<'_>], catalog_change: Option<&CatalogChange>) {
        let is_back = |absent| {
            matches!(catalog_change, Some(CatalogChange::Rename { to, .. }) if Namespace::parse(to.as_bytes()) == absent)
                || events.iter().any(|it| it.event.namespace == absent && it.event.change.key().is_some())
        };
        if self.lookups.absent().is_some_and(is_back) {
            self.lookups.forget_absent();
        }
    }

    /// Ends and begins rounds, with the stream at the watermark `time`. `may_begin` says whether the other tasks of a
    /// pool have published all that a sweep is to follow.
    pub fn poll(
        &mut self,
        checkpoint: &mut Checkpoint,
        time: Timestamp,
        may_begin: impl Fn(&Sweep) -> bool,
    ) -> Result<Vec<AfterCommit>> {
        self.is_dirty = false;
        self.empty_topics.poll(&self.context, &mut checkpoint.snapshots, time);
        let (Checkpoint { sweeps, snapshots, .. }, mut after_commit) =
            (checkpoint, Vec::<AfterCommit>::new());
        if !self.runs_sweeps() {
            return Ok(after_commit);
        }
        for (kind, slot) in RoundKind::ALL.into_iter().zip(&mut self.rounds) {
            slot.iter_mut().try_for_each(|round| round.receive(sweeps))?;
            if let Some(round) = slot.take_if(|it| it.is_finished()).filter(|it| !it.is_incomplete) {
                sweeps.finish(|number| round.numbers.contains(&number));
                if round.has_topics {
                    let deleted = std::mem::take(&mut self.deleted);
                    after_commit.push(Box::new(move || log_end(deleted)));
                }
            }
            if slot.is_some() {
                continue;
            }
            let (numbers, work): (Vec<_>, _) = if kind == RoundKind::Repairs {
                let repairs = Vec::from_iter(sweeps.repairs().iter().cloned());
                (repairs.iter().map(|it| it.number).collect(), Work::Repairs(repairs))
            } else {
                // A stream that was split may owe a sweep for a time that only one of its shards has reached.
                let is_due = |sweep: &&Sweep| {
                    sweep.since <= time
                        && !waits_for_snapshots(sweep, &self.context.settings, snapshots)
                        && may_begin(sweep)
                };
                let due = Vec::from_iter(sweeps.owed().iter().filter(is_due).cloned());
                (due.iter().map(|it| it.number).collect(), Work::Sweeps(due))
            };
            if !numbers.is_empty() {
                let (is_committed, committed) = oneshot::channel();
                *slot = Some(RoundProgress::new(numbers, start_round(self.context.clone(), work, committed)));
                after_commit.push(Box::new(move || _ = is_committed.send(())));
            }
        }
        Ok(after_commit)
    }

    /// The collection whose keys could be looked up as of `time`.
    pub fn next_collection(&self, time: Timestamp) -> Option<&str> {
        let (keys, _) = self.next_keys()?;
        self.lookups.is_ready(&self.context, keys, time).then_some(&keys.collection)
    }

    /// Starts to look up the next keys of [`next_collection`](Self::next_collection).
    pub fn start_lookup(&self, time: Timestamp, rate_limit: &RateLimiter) -> Option<Lookup> {
        let ((keys, origin), limit) = (self.next_keys()?, self.sizer.limit().min(rate_limit.allowance()));
        (limit > 0).then(|| Lookup::start(&self.context, keys, limit as usize, origin, time)).flatten()
    }

    /// The stream must stand at the lookup's time, and there must have been no [`poll`](Self::poll) since its start.
    /// For a lookup in a shared topic, all earlier records must be delivered. `unsettled` are the documents of the open
    /// cross-shard transactions.
    pub async fn finish_lookup(
        &mut self,
        finished: FinishedLookup,
        unsettled: &HashSet<u64>,
        rate_limit: &mut RateLimiter,
        sweeps: &mut Sweeps,
    ) -> Result<Option<SweepPage>> {
        let lookup = &finished.lookup;
        let (settings, time, asked, Origin { round: kind, are_moved }) =
            (&*self.context.settings, lookup.time(), lookup.keys, lookup.origin);
        let Some(round) = &mut self.rounds[kind as usize] else { return Ok(None) };
        let Some(stale) = round.keys_mut(are_moved) else { return Ok(None) };
        let (found, took, count) = match self.lookups.judge(&self.context, finished)? {
            Answer::Later => return Ok(None),
            Answer::Absent if settings.on_drop == OnDrop::Keep => {
                stale.keys.clear();
                self.note_progress(sweeps);
                return Ok(None);
            }
            Answer::Absent => (FoundDocuments::default(), Duration::ZERO, asked),
            Answer::Found(found, took) => {
                let with_ids = stale.keys.iter().take(asked).enumerate().filter(|(_, key)| key.id.is_some());
                let count = with_ids.map(|(place, _)| place).nth(found.ids).unwrap_or(asked);
                (found, took, count)
            }
        };
        let route = Route::new(settings, Namespace::parse(stale.collection.as_bytes()));
        let may_be_rewritten = match &stale.tail {
            Some(tail) => {
                let keys = stale.keys.iter().take(count);
                tail.may_have(keys.map(|key| (&key.record_key[..], &key.partitions[..]))).await
            }
            None => Vec::new(),
        };
        let (sequence, schemas) = (&mut self.sequence, &*stale.schemas);
        let mut builder = PageBuilder {
            settings,
            route: &route,
            schemas,
            time,
            sequence,
            may_be_rewritten,
            has_spared_key: false,
        };
        let Some((page, moved)) = builder.build(stale, count, &found, unsettled)? else { return Ok(None) };
        let has_spared_key = builder.has_spared_key;

        stale.keys.drain(..count);
        let (collection, schemas) = (stale.collection.clone(), Arc::clone(&stale.schemas));
        let like = StaleKeys { collection, schemas, keys: VecDeque::new(), tail: None, ..*stale };
        if !moved.is_empty() && !are_moved {
            round.add_moved(like, moved);
        }
        // A repair is not made again, as its finding is out of date. `verify` compares once more anyway.
        if kind == RoundKind::Sweeps {
            round.is_incomplete |= has_spared_key;
            self.deleted += page.deletes.swept_keys;
        }
        rate_limit.spend(count as u32);
        let bytes = page.deletes.bytes.len() + found.documents.iter().map(|it| it.len()).sum::<usize>();
        self.sizer.learn(count as u32, bytes, took);
        self.note_progress(sweeps);
        Ok(Some(page))
    }

    /// A repair stays in the checkpoint, with its keys, until its documents have been published. So only a sweep's moves
    /// need a note there.
    fn note_progress(&mut self, sweeps: &mut Sweeps) {
        if let Some(round) = &self.rounds[RoundKind::Sweeps as usize] {
            sweeps.moving = round.moving().cloned().collect();
        }
        self.is_dirty = true;
    }

    fn next_keys(&self) -> Option<(&StaleKeys, Origin)> {
        RoundKind::ALL.into_iter().zip(&self.rounds).find_map(|(round, progress)| {
            let (keys, are_moved) = progress.as_ref()?.next_keys()?;
            Some((keys, Origin { round, are_moved }))
        })
    }
}

fn log_end(deleted: u64) {
    info!(code = %Code::SweepComplete, deleted, "the sweep is complete, and delivered; keys deleted: {deleted}");
}
