//! Works out the checkpoint that a session starts from. Nothing here is durable until the session has committed it.

use std::sync::Arc;

use tokio::time::Instant;
use tracing::{info, warn};

use super::added_shards::note_added_shards;
use super::gap::GapPolicy;
use super::local_checkpoint::LocalCheckpoint;
use super::scope_change::{ScopeCatchUp, checkpoint_to_resume, follow_filter, follow_shapes, fresh_start};
use crate::code::Code;
use crate::config::{OnHistoryLost, Settings, Start};
use crate::failure::{Failure, Result, Severity};
use crate::runtime::{on_own_thread, outcome_of, unix_millis};
use crate::sink::{OpenedOutput, Output, ReadBack};
use crate::source::{Connector, Located, OpenedSource};
use crate::state::{Checkpoint, PrintedCollections, Resumption, Scope, Shapes, Snapshots, Sweeps};
use crate::sweep::{FormerTopic, find_lost_checkpoint, seems_first_start};
use crate::telemetry::Totals;

pub struct Recovery<'a, C> {
    settings: &'a Arc<Settings>,
    connector: &'a C,
    local: &'a LocalCheckpoint,
    gap_policy: GapPolicy<'a>,
}

/// What earlier runs have left.
pub struct Stored {
    /// The one to go on from.
    pub checkpoint: Checkpoint,
    /// The one in the state directory, which also tells with which scope this daemon last ran.
    local: Option<Checkpoint>,
    /// That of this session.
    scope: Scope,
    pub former_topic: FormerTopic,
    seems_first_start: bool,
    /// See [`OpenedOutput::overlap_ends`].
    pub overlap_ends: Option<Instant>,
    pub read_back: Option<Arc<dyn ReadBack>>,
}

impl<'a, C: Connector> Recovery<'a, C> {
    pub fn new(
        settings: &'a Arc<Settings>,
        connector: &'a C,
        local: &'a LocalCheckpoint,
        totals: &'a Totals,
    ) -> Self {
        Self { settings, connector, local, gap_policy: GapPolicy::new(settings, totals) }
    }

    pub async fn open_output<O: Output>(&self, output: &mut O) -> Result<(O::Sink, Stored)> {
        let (loaded, policy) = (self.local.load(), self.settings.on_history_lost);
        // Corruption is judged once the output's checkpoint is known, but no other failure need wait for that.
        let mut local =
            loaded.clone().or_else(|it| if it.severity == Severity::Corrupt { Ok(None) } else { Err(it) })?;
        let check = |in_output| {
            let chosen = Checkpoint::choose(local.clone(), in_output).unwrap_or_default();
            self.connector.deployment().check_identity_or_restore(&chosen, policy).map(drop)
        };
        let OpenedOutput { sink, checkpoint: in_output, cluster, overlap_ends, read_back } =
            output.open(check).await?;
        let former_topic = former_topic(local.as_ref(), in_output.as_ref(), cluster.as_deref());
        let seems_first_start = seems_first_start(local.as_ref(), in_output.as_ref());
        let in_output = in_output.map(|found| cluster.iter().fold(found, |found, it| found.found_in(it)));
        unless_corrupt(loaded, in_output.as_ref())?;

        let has_run =
            local.iter().chain(&in_output).any(|it| it.scope().is_some() || !it.positions().is_empty());
        let mut checkpoint = checkpoint_to_resume(self.settings, local.clone(), in_output);
        if !has_run {
            checkpoint.shapes = Shapes::new(self.settings.rules.shapes());
        }
        if let Some(loss) = self.connector.deployment().check_identity_or_restore(&checkpoint, policy)? {
            (checkpoint, local) = (self.move_to_restored_deployment(checkpoint, loss).await?, None);
        }
        // Each of the two is of use to one kind of output, and the checkpoint may have been another's.
        match read_back {
            Some(_) => checkpoint.printed = PrintedCollections::default(),
            None => checkpoint.sweeps = Sweeps::default(),
        }
        let scope = self.settings.scope(cluster.as_deref());
        Ok((
            sink,
            Stored { checkpoint, local, scope, former_topic, seems_first_start, overlap_ends, read_back },
        ))
    }

    /// Returns a checkpoint with a position in each shard, and with the snapshots that its start calls for.
    pub async fn find_start(&self, stored: Stored, is_first: bool) -> Result<Checkpoint> {
        let read_back = stored.read_back.clone().filter(|_| stored.seems_first_start);
        // The topics are read afterwards, so that `--from now` misses no change that is made meanwhile.
        let mut checkpoint = self.position_to_start_from(stored, is_first).await?;
        if let Some(read_back) = read_back {
            self.check_stream_is_new(read_back, &mut checkpoint.snapshots).await?;
        }
        Ok(checkpoint)
    }

    async fn position_to_start_from(
        &self,
        Stored { mut checkpoint, local, scope, .. }: Stored,
        is_first: bool,
    ) -> Result<Checkpoint> {
        let was_own = local.as_ref().is_some_and(|local| local.scope() == Some(&scope));
        let change = checkpoint.enter_scope(scope, local.as_ref());
        if let Some(from) = change.as_ref().and_then(|change| fresh_start(self.settings, &checkpoint, change))
        {
            info!(
                code = %Code::CheckpointNotApplicable,
                "the checkpoint was reached with another output or other collections, so --from applies"
            );
            checkpoint.snapshots = from.snapshots();
            checkpoint.prepare_jump(None);
            return self.begin(checkpoint, from, true).await;
        }
        let mut resumption = checkpoint.resumption();
        if self.settings.from.is_some() && resumption != Resumption::Unset && is_first {
            info!(
                code = %Code::FromIgnored,
                "--from is ignored because there is a checkpoint; `optail checkpoint set` moves it"
            );
        }
        let catch_up =
            ScopeCatchUp { settings: self.settings, connector: self.connector, gap_policy: self.gap_policy };
        if let Some(change) = change
            && let Some(earlier) = catch_up.apply(&mut checkpoint, change, was_own).await?
        {
            resumption = Resumption::At(earlier);
        }
        match resumption {
            Resumption::From(_) => Ok(checkpoint),
            Resumption::At(start) => self.begin(checkpoint, Start::At(start), false).await,
            Resumption::Unset => {
                self.warn_of_other_streams();
                let from = self.settings.from.unwrap_or(Start::Now);
                checkpoint.snapshots = from.snapshots();
                self.begin(checkpoint, from, true).await
            }
        }
    }

    /// Takes in what the source has found when it connected to the shards.
    pub fn settle_start<S>(&self, checkpoint: &mut Checkpoint, opened: &OpenedSource<S>) -> Result<()> {
        let OpenedSource { start, vanished, shards_behind_mongos, collections, .. } = opened;
        for (shard, position) in vanished.iter().filter_map(|it| Some((it.shard.as_ref()?, it.position))) {
            self.gap_policy.accept_removed_shard(&shard.to_string(), position, &mut checkpoint.snapshots)?;
        }
        follow_filter(self.settings, &mut checkpoint.snapshots);
        follow_shapes(self.settings, checkpoint);
        let known = checkpoint.shard_names();
        checkpoint.move_to(start);
        checkpoint.shards_behind_mongos.clone_from(shards_behind_mongos);
        if let Some(known) = known {
            note_added_shards(checkpoint, &known, collections.last_write());
        }
        checkpoint.prune_scopes();
        Ok(())
    }

    /// No position in the former replica set means anything in the new one, so this does what `checkpoint set` would.
    async fn move_to_restored_deployment(&self, mut stored: Checkpoint, loss: Failure) -> Result<Checkpoint> {
        let takes_snapshot = self.settings.on_history_lost == OnHistoryLost::Snapshot;
        let start =
            self.connector.locate(if takes_snapshot { Start::Now } else { Start::Earliest }).await?.start;
        warn!(code = %loss.code, "{}", loss.cause);
        let (from, to) = (stored.reached(), start.position.ts());
        let skipped = format!("all changes from {from} to {to}, in a replica set that was restored");
        self.gap_policy.accept(loss, &skipped, &mut stored.snapshots)?;
        Ok(stored.moved_by_hand(Some(start), unix_millis()))
    }

    /// A `--from` that is out of reach must not be saved, or the corrected one would be ignored.
    async fn begin(&self, mut checkpoint: Checkpoint, from: Start, is_flag: bool) -> Result<Checkpoint> {
        let Located { start, shards, shard_added_by } = self.connector.locate(from).await?;
        checkpoint.shard_added_by = checkpoint.shard_added_by.max(shard_added_by);
        if matches!(from, Start::At(_)) {
            if is_flag && self.settings.on_history_lost == OnHistoryLost::Stop {
                self.connector.check_history(start).await?;
            }
            if let Some(removal) = self.connector.last_shard_removal(start.position.ts()).await? {
                let shard = format!("a shard that was removed at {removal}");
                self.gap_policy.accept_removed_shard(&shard, start.position, &mut checkpoint.snapshots)?;
            }
        }
        Ok(checkpoint.at(&shards))
    }

    async fn check_stream_is_new(
        &self,
        read_back: Arc<dyn ReadBack>,
        snapshots: &mut Snapshots,
    ) -> Result<()> {
        let settings = Arc::clone(self.settings);
        let searching =
            on_own_thread(move || async move { find_lost_checkpoint(&settings, &*read_back.reader()?) });
        let Some(loss) = outcome_of(searching.await).await? else { return Ok(()) };
        self.gap_policy.accept(
            loss,
            "the changes since the stream last ran, as its checkpoint is gone",
            snapshots,
        )
    }

    fn warn_of_other_streams(&self) {
        let (name, others) = (&self.settings.name, self.local.other_streams());
        if !others.is_empty() {
            warn!(
                code = %Code::StateDirectoryShared,
                stream = name,
                "starting the new stream {name:?} in a state directory that has checkpoints for {others:?}"
            );
        }
    }
}

/// A checkpoint that was reached in another Kafka cluster says nothing of the topic in this one, even if that is a copy.
fn former_topic(
    local: Option<&Checkpoint>,
    in_output: Option<&Checkpoint>,
    cluster: Option<&str>,
) -> FormerTopic {
    let is_of_cluster = |checkpoint: &Checkpoint| {
        cluster.is_some() && checkpoint.scope().and_then(|scope| scope.output.cluster()) == cluster
    };
    match (in_output, local) {
        (Some(found), _) if is_of_cluster(found) => {
            found.topic_existed_at.map_or(FormerTopic::Unknown, FormerTopic::ExistedAt)
        }
        (None, Some(local)) if is_of_cluster(local) && local.resumption() != Resumption::Unset => {
            FormerTopic::Lost
        }
        _ => FormerTopic::Unknown,
    }
}

/// What was loaded from the state directory. Corruption there does no harm if the output has a checkpoint.
pub fn unless_corrupt(
    local: Result<Option<Checkpoint>>,
    in_output: Option<&Checkpoint>,
) -> Result<Option<Checkpoint>> {
    match local {
        Err(failure) if failure.severity == Severity::Corrupt && in_output.is_some() => {
            warn!(code = %Code::CheckpointRestored, "{}; the one in the checkpoint topic takes its place", failure.cause);
            Ok(None)
        }
        local => local,
    }
}
