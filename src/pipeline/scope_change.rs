//! Decides where a daemon starts whose output or watched collections are not those of its checkpoint.

use tracing::{info, warn};

use super::gap::GapPolicy;
use crate::code::Code;
use crate::config::{Framing, Settings, Start};
use crate::event::{GlobalPosition, Pattern, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::source::Connector;
use crate::state::{Checkpoint, CollectionSelector, ScopeChange, Shapes, Snapshots, SweepCause};

/// The checkpoint to go on from, of the one in the state directory and the one in the output.
pub fn checkpoint_to_resume(
    settings: &Settings,
    local: Option<Checkpoint>,
    in_output: Option<Checkpoint>,
) -> Checkpoint {
    let Some(in_output) = in_output else {
        let mut local = local.unwrap_or_default();
        // It is of a release that kept no scope. Had that run gone to this output, the output would have a checkpoint.
        if local.scope().is_none() {
            local.enter_scope(settings.scope(None), None);
        }
        return local;
    };
    // A task's checkpoint is of a part of the stream, so the whole stream's on disk cannot take its place.
    Checkpoint::choose(local.filter(|_| in_output.task.is_none()), Some(in_output)).unwrap_or_default()
}

/// The `--from` that holds in spite of the checkpoint, as that has nothing to do with this daemon's events.
pub fn fresh_start(settings: &Settings, checkpoint: &Checkpoint, change: &ScopeChange) -> Option<Start> {
    settings.from.filter(|&from| change.is_unrelated && from != Start::Now && checkpoint.task.is_none())
}

pub fn follow_filter(settings: &Settings, snapshots: &mut Snapshots) {
    for snapshot in snapshots.watch(&settings.decoder.filter) {
        warn!(
            code = %Code::SnapshotAbandoned,
            ns = snapshot.name,
            "the snapshot of {} is abandoned, as it is no longer watched",
            snapshot.namespace()
        );
    }
}

/// Schedules a snapshot and a sweep of the collections whose `where` or `rename` has changed.
pub fn follow_shapes(settings: &Settings, checkpoint: &mut Checkpoint) {
    let earlier = std::mem::replace(&mut checkpoint.shapes, Shapes::new(settings.rules.shapes()));
    let changed = earlier.differences(&checkpoint.shapes);
    if !changed.is_empty() {
        info!(
            code = %Code::SnapshotScheduled,
            "the where or the rename of {:?} has changed, so a snapshot follows",
            shown(&changed)
        );
        let selector = CollectionSelector::Matching(changed);
        if settings.framing() == Framing::Keyed {
            checkpoint.sweeps.owe(selector.clone(), SweepCause::Reshape, checkpoint.reached());
        }
        checkpoint.snapshots.reshape(selector);
    }
}

/// Brings the consumers of the new scope up to date, by snapshots or by going back in the oplog.
pub struct ScopeCatchUp<'a, C> {
    pub settings: &'a Settings,
    pub connector: &'a C,
    pub gap_policy: GapPolicy<'a>,
}

impl<C: Connector> ScopeCatchUp<'_, C> {
    /// Schedules the snapshots that the change calls for. Returns where to read from, if that is before the checkpoint.
    /// `was_own` says that this state directory last ran with the same scope, so that the change was another daemon's.
    pub async fn apply(
        &self,
        checkpoint: &mut Checkpoint,
        change: ScopeChange,
        was_own: bool,
    ) -> Result<Option<GlobalPosition>> {
        let (settings, stream, snapshots) = (self.settings, &self.settings.name, &mut checkpoint.snapshots);
        if settings.from == Some(Start::Snapshot) && !snapshots.is_wanted() {
            info!(
                code = %Code::SnapshotScheduled,
                stream,
                "the stream {stream:?} has had no snapshot, so --from snapshot applies"
            );
            snapshots.start_over(&settings.decoder.filter);
        } else if snapshots.is_wanted() && !change.rerouted.is_empty() {
            info!(
                code = %Code::SnapshotScheduled,
                "{:?} goes to another output or topic now, and gets a snapshot there",
                shown(&change.rerouted)
            );
            snapshots.add(CollectionSelector::Matching(change.rerouted));
        }
        follow_filter(settings, snapshots);
        if !change.readmitted.is_empty() {
            info!(
                code = %Code::SnapshotScheduled,
                "{:?} is no longer excluded, and gets a snapshot",
                shown(&change.readmitted)
            );
            schedule(snapshots, &change.readmitted);
        }
        let Some(returning) = change.returning else { return Ok(None) };
        if was_own {
            warn!(
                code = %Code::StreamNameReused,
                stream,
                "another daemon has used the name {stream:?} with other collections or topics; if that is a second \
                 stream, give it a --name of its own"
            );
        }
        let shown = shown(&returning.patterns);
        match self.start_of_missed_events(returning.since).await {
            Ok(start) => {
                info!(code = %Code::CollectionCatchingUp, "{shown:?} is watched again, and gets the events that it has missed");
                restart_running(snapshots);
                if returning.had_pending_snapshots {
                    schedule(snapshots, &returning.patterns);
                }
                checkpoint.prepare_jump(Some(&returning));
                Ok(Some(start))
            }
            Err(loss) if loss.severity == Severity::Gap && was_own => {
                self.gap_policy.accept(loss, &format!("the changes that {shown:?} has missed"), snapshots)?;
                Ok(None)
            }
            Err(loss) if loss.severity == Severity::Gap => {
                warn!(
                    code = %loss.code,
                    "{shown:?} is watched again, and gets a snapshot in place of the events that it has missed: {}",
                    loss.cause
                );
                schedule(snapshots, &returning.patterns);
                Ok(None)
            }
            Err(failure) => Err(failure),
        }
    }

    /// Fails with a gap if the stream cannot go back that far.
    async fn start_of_missed_events(&self, since: Option<Timestamp>) -> Result<GlobalPosition> {
        let gap = |cause: &str| {
            Failure::new(
                Code::HistoryLost,
                Severity::Gap,
                format!("history is lost for collections that were left out: {cause}"),
                "take a new snapshot with --on-history-lost snapshot, or go on without their changes with \
                 --on-history-lost skip",
            )
        };
        let since = since.ok_or_else(|| gap("a stream that is split by shard cannot go back"))?;
        self.connector.check_history(GlobalPosition::before(since)).await?;
        match self.connector.last_shard_removal(since).await? {
            Some(removal) => Err(gap(&format!("a shard was removed at {removal}"))),
            None => Ok(GlobalPosition::before(since)),
        }
    }
}

fn shown(patterns: &[Pattern]) -> Vec<&str> {
    patterns.iter().map(Pattern::as_str).collect()
}

fn schedule(snapshots: &mut Snapshots, patterns: &[Pattern]) {
    if !patterns.iter().all(|pattern| snapshots.is_surely_pending(pattern.as_str())) {
        snapshots.add(CollectionSelector::Matching(patterns.to_vec()));
    }
}

/// A drop that is read for the second time would end the snapshot of a later collection of that name.
fn restart_running(snapshots: &mut Snapshots) {
    for snapshot in snapshots.running().to_vec() {
        snapshots.end(snapshot.number);
        // It would also end a job that names the collection. A name with a `*` only makes the pattern match more.
        let by_pattern = |name| CollectionSelector::Matching(vec![name]);
        snapshots.add(snapshot.name.parse().map_or(CollectionSelector::All, by_pattern));
    }
}
