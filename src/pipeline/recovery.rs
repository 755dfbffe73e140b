//! Finds where an attempt starts, and in which shards.

use std::sync::Arc;

use tracing::{info, warn};

use super::attempt::Stream;
use super::{blocking, checkpoint_to_resume, fresh_start, scope_of};
use crate::checkpoint::{Checkpoint, Resumption, ScopeChange, Standing};
use crate::code::Code;
use crate::config::{OnHistoryLost, Start};
use crate::failure::{Failure, Result, Severity};
use crate::sink::{Output, Sink};
use crate::snapshot::Snapshots;
use crate::source::{self, Shard, Topology};

pub struct Recovered {
    pub sink: Box<dyn Sink>,
    pub checkpoint: Checkpoint,
    pub topology: Topology,
    /// One for each of its shards.
    pub standings: Vec<Standing>,
}

impl Stream {
    /// Opens the sink, and makes the start position durable before any event is read.
    pub(super) async fn recover(self: &Arc<Self>) -> Result<Recovered> {
        let (sink, mut stored, mut local) = self.open_sink().await?;
        if let Some(loss) = self.deployment.vet_for_run(&stored, self.settings.on_history_lost)? {
            (stored, local) = (self.move_to_restored_set(stored, loss).await?, None);
        }
        let scope = scope_of(&self.settings, self.output.cluster()?);
        let was_own = local.as_ref().is_some_and(|local| local.scope() == Some(&scope));
        let founded = self.shed(&mut stored).await?;
        let change = stored.enter_scope(scope, local.as_ref());
        let mut snapshots = stored.snapshots.clone();
        let (mut topology, standings) = self.find_start(&mut stored, change, was_own, &mut snapshots).await?;
        topology.unit = stored.unit.as_ref().map(|unit| unit.shard.clone());
        self.follow_filter(&mut snapshots);
        let checkpoint = stored.at(&standings).owing(snapshots).with_scopes_pruned();
        let sink = self.commit_start(sink, founded, checkpoint.clone()).await?;
        if checkpoint.is_retired() {
            return Err(Failure::new(Code::Restart, Severity::Routine, "the shard is gone", "stop"));
        }
        self.announce(&topology, &checkpoint);
        Ok(Recovered { sink, checkpoint, topology, standings })
    }

    /// Also returns the checkpoint to go on from, and the one in the state folder.
    async fn open_sink(self: &Arc<Self>) -> Result<(Box<dyn Sink>, Checkpoint, Option<Checkpoint>)> {
        let (stream, loaded) = (Arc::clone(self), self.store.load(&self.settings.name));
        // Damage is judged once Kafka's copy is known, but no other failure need wait for that.
        let local =
            loaded.clone().or_else(|it| if it.severity == Severity::Corrupt { Ok(None) } else { Err(it) })?;
        let vetted = local.clone();
        let open = move || {
            stream.output.open(stream.post.as_ref(), |copy| {
                let chosen = Checkpoint::choose(vetted, copy).unwrap_or_default();
                stream.deployment.vet_for_run(&chosen, stream.settings.on_history_lost).map(drop)
            })
        };
        let (sink, copy) = blocking(open).await?;
        Checkpoint::unless_damaged(loaded, copy.as_ref())?;
        Ok((sink, checkpoint_to_resume(&self.settings, local.clone(), copy), local))
    }

    /// No position in the former set means anything in the new one, so this does what `checkpoint set` would.
    async fn move_to_restored_set(&self, mut stored: Checkpoint, loss: Failure) -> Result<Checkpoint> {
        let copies = self.settings.on_history_lost == OnHistoryLost::Snapshot;
        let start = if copies { Start::Now } else { Start::Earliest };
        let cut = source::resolve_start(&self.deployment.topology().await?, start).await?;
        warn!(code = %loss.code, "{}", loss.cause);
        let what = format!(
            "all changes from {} to {}, in a set that was restored",
            stored.reached(),
            cut.position.ts()
        );
        self.gap_policy().accept(loss, &what, &mut stored.snapshots)?;
        Ok(stored.moved_by_hand(Some(cut)))
    }

    async fn find_start(
        &self,
        stored: &mut Checkpoint,
        change: Option<ScopeChange>,
        was_own: bool,
        snapshots: &mut Snapshots,
    ) -> Result<(Topology, Vec<Standing>)> {
        if let Some(from) = change.as_ref().and_then(|change| fresh_start(&self.settings, stored, change)) {
            info!(
                code = %Code::CheckpointNotApplicable,
                "the checkpoint was reached with another output or other collections, so --from applies"
            );
            *snapshots = from.snapshots();
            stored.prepare_jump(None);
            return self.begin(from, true, snapshots).await;
        }
        let mut resumption = stored.resumption();
        if self.settings.from.is_some()
            && resumption != Resumption::Nowhere
            && self.progress.attempts.get() == 0
            && self.post.is_none()
        {
            info!(
                code = %Code::FromIgnored,
                "--from is ignored because there is a checkpoint; `optail checkpoint set` moves it"
            );
        }
        if let Some(change) = change
            && let Some(earlier) = self.make_good(stored, change, was_own, snapshots).await?
        {
            resumption = Resumption::At(earlier);
        }
        match resumption {
            Resumption::From(standings) => self.resume(&standings, snapshots).await,
            Resumption::At(cut) => self.begin(Start::At(cut), false, snapshots).await,
            Resumption::Nowhere => {
                self.warn_of_other_streams();
                let from = self.settings.from.unwrap_or(Start::Now);
                *snapshots = from.snapshots();
                self.begin(from, true, snapshots).await
            }
        }
    }

    async fn commit_start(
        self: &Arc<Self>,
        mut sink: Box<dyn Sink>,
        founded: Vec<Checkpoint>,
        checkpoint: Checkpoint,
    ) -> Result<Box<dyn Sink>> {
        let stream = Arc::clone(self);
        blocking(move || {
            stream.commit(&mut *sink, founded, checkpoint)?;
            stream.store.sync().map(|()| sink)
        })
        .await
    }

    /// For the root of a divided stream. Returns the first checkpoints of new units, whose slots then exist.
    async fn shed(&self, root: &mut Checkpoint) -> Result<Vec<Checkpoint>> {
        let (Some(post), Output::Kafka(kafka)) =
            (self.post.as_ref().filter(|it| it.shard.is_none()), &self.output)
        else {
            return Ok(Vec::new());
        };
        let (founded, slots) = post.board.look(|register| (register.shed(root), register.slots()))?;
        let slots = founded.iter().flat_map(|it| &it.unit).map(|unit| unit.slot + 1).fold(slots, i32::max);
        let kafka = Arc::clone(kafka);
        blocking(move || kafka.ensure_slots(slots)).await.map(|()| founded)
    }

    async fn resume(
        &self,
        stored: &[Standing],
        snapshots: &mut Snapshots,
    ) -> Result<(Topology, Vec<Standing>)> {
        let (topology, vanished) = self.deployment.topology_of(stored).await?;
        for (shard, position) in vanished.iter().filter_map(|it| Some((it.shard.as_ref()?, it.position))) {
            self.gap_policy().give_up(&shard.to_string(), position, snapshots)?;
        }
        let standing = |shard: &Shard| {
            let stored = stored.iter().find(|standing| standing.number == shard.number)?;
            Some(shard.resume(stored))
        };
        let standings = topology.shards.iter().filter_map(standing).collect::<Result<_>>()?;
        Ok((topology, standings))
    }

    /// A `--from` that is out of reach is not saved, or the corrected one would be ignored.
    async fn begin(
        &self,
        from: Start,
        is_flag: bool,
        snapshots: &mut Snapshots,
    ) -> Result<(Topology, Vec<Standing>)> {
        let topology = self.deployment.topology().await?;
        let cut = source::resolve_start(&topology, from).await?;
        if matches!(from, Start::At(_)) {
            if is_flag && self.settings.on_history_lost == OnHistoryLost::Stop {
                source::check_history(&topology, cut).await?;
            }
            if let Some(removal) = source::last_removal(&topology, cut.position.ts()).await? {
                self.gap_policy().give_up(
                    &format!("a shard that was removed at {removal}"),
                    cut.position,
                    snapshots,
                )?;
            }
        }
        let standings = topology.standings_at(cut);
        Ok((topology, standings))
    }

    fn warn_of_other_streams(&self) {
        let name = &self.settings.name;
        let others: Vec<_> = self.store.names().into_iter().filter(|other| other != name).collect();
        if !others.is_empty() {
            warn!(
                code = %Code::StateDirectoryShared,
                stream = name,
                "starting the new stream {name:?} in a state folder that has checkpoints for {others:?}"
            );
        }
    }

    fn announce(&self, topology: &Topology, checkpoint: &Checkpoint) {
        let Some(start) = checkpoint.cut().map(|cut| cut.position) else { return };
        info!(code = %Code::StreamStarted, "streaming {topology} {start}");
        self.progress.attempts.add(1);
        for copy in checkpoint.snapshots.copies() {
            info!(
                code = %Code::SnapshotCollectionResumed,
                ns = copy.namespace().full_name(),
                documents = copy.copied,
                "resuming the copy of {}; documents so far: {}",
                copy.namespace(),
                copy.copied
            );
        }
        if self.until.is_some_and(|until| start.reached() > until) && !checkpoint.snapshots.is_busy() {
            warn!(
                code = %Code::StartPastUntil,
                "that is already past --until, so there is nothing to deliver"
            );
        }
        let last_write = topology.last_write();
        if start.ts().seconds > last_write.seconds.saturating_add(60) {
            warn!(
                code = %Code::StartInFuture,
                "that is later than the set's last write, {last_write}; nothing is published until then"
            );
        }
    }
}
