//! Decides where a daemon starts whose output or watched collections are not those of its checkpoint.

use tracing::{info, warn};

use super::attempt::Stream;
use crate::checkpoint::{Checkpoint, OutputName, Scope, ScopeChange};
use crate::code::Code;
use crate::config::{Settings, Start};
use crate::event::{Cut, Pattern, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::route::{Rule, TopicTemplate};
use crate::snapshot::{Snapshots, Wanted};
use crate::source;

/// `cluster` is that of the Kafka output. The order of the patterns makes no difference.
pub fn scope_of(settings: &Settings, cluster: Option<&str>) -> Scope {
    let spelt = |template: &TopicTemplate| template.to_string().replace("{name}", &settings.name);
    let routed = |rule: &Rule| Some((rule.collections.clone(), spelt(rule.topic.as_ref()?)));
    let output = cluster.map_or(OutputName::Stdout, |cluster| OutputName::Kafka {
        cluster: cluster.to_owned(),
        topic: spelt(&settings.topics.template),
        rules: settings.rules.list.iter().filter_map(routed).collect(),
    });
    let mut filter = settings.decoder.filter.clone();
    for patterns in [&mut filter.include, &mut filter.exclude] {
        patterns.sort_by(|one, another| one.as_str().cmp(another.as_str()));
        patterns.dedup();
    }
    Scope { output, filter }
}

/// The checkpoint to go on from, of the one in the state folder and Kafka's `copy`.
pub fn checkpoint_to_resume(
    settings: &Settings,
    local: Option<Checkpoint>,
    copy: Option<Checkpoint>,
) -> Checkpoint {
    let Some(copy) = copy else {
        let mut local = local.unwrap_or_default();
        // It is of a release that kept no scope. Had that run gone to this Kafka, there would be a copy.
        if local.scope().is_none() {
            local.enter_scope(scope_of(settings, None), None);
        }
        return local;
    };
    // A unit's checkpoint is of a part of the stream, so none on disk can take its place.
    Checkpoint::choose(local.filter(|_| copy.unit.is_none()), Some(copy)).unwrap_or_default()
}

/// The `--from` that holds in spite of the checkpoint, as that has nothing to do with this daemon's events.
pub fn fresh_start(settings: &Settings, checkpoint: &Checkpoint, change: &ScopeChange) -> Option<Start> {
    settings.from.filter(|&from| change.is_unrelated && from != Start::Now && checkpoint.unit.is_none())
}

impl Stream {
    /// Owes the snapshots that the change calls for. Returns where to read from, if that is before the checkpoint.
    /// `was_own` says that this state folder last ran with the same scope, so that the change was another daemon's.
    pub(super) async fn make_good(
        &self,
        checkpoint: &mut Checkpoint,
        change: ScopeChange,
        was_own: bool,
        snapshots: &mut Snapshots,
    ) -> Result<Option<Cut>> {
        let (settings, filter) = (&self.settings, &self.settings.decoder.filter);
        if settings.from == Some(Start::Snapshot) && !snapshots.is_wanted() {
            info!(
                code = %Code::SnapshotScheduled,
                stream = settings.name,
                "the stream {:?} has had no snapshot, so --from snapshot applies",
                settings.name
            );
            snapshots.start_over(filter);
        } else if snapshots.is_wanted() && !change.rerouted.is_empty() {
            info!(
                code = %Code::SnapshotScheduled,
                "{:?} goes to another output or topic now, and is copied there",
                shown(&change.rerouted)
            );
            snapshots.add(Wanted::Matching(change.rerouted));
        }
        self.follow_filter(snapshots);
        if !change.readmitted.is_empty() {
            info!(
                code = %Code::SnapshotScheduled,
                "{:?} is no longer excluded, and is copied",
                shown(&change.readmitted)
            );
            owe(snapshots, &change.readmitted);
        }
        let Some(returning) = change.returning else { return Ok(None) };
        if was_own {
            warn!(
                code = %Code::StreamNameReused,
                stream = settings.name,
                "another daemon has used the name {:?} with other collections or topics; if that is a second \
                 stream, give it a --name of its own",
                settings.name
            );
        }
        let shown = shown(&returning.patterns);
        match self.start_of_missed_events(returning.since).await {
            Ok(start) => {
                info!(
                    code = %Code::CollectionCatchingUp,
                    "{shown:?} is watched again, and gets the events that it has missed"
                );
                checkpoint.prepare_jump(Some(&returning));
                copy_anew(snapshots);
                if returning.was_copying {
                    owe(snapshots, &returning.patterns);
                }
                Ok(Some(start))
            }
            Err(loss) if loss.severity == Severity::Gap && was_own => {
                self.gap_policy().accept(
                    loss,
                    &format!("the changes that {shown:?} has missed"),
                    snapshots,
                )?;
                Ok(None)
            }
            Err(loss) if loss.severity == Severity::Gap => {
                warn!(
                    code = %loss.code,
                    "{shown:?} is watched again, and is copied in place of the events that it has missed: {}",
                    loss.cause
                );
                owe(snapshots, &returning.patterns);
                Ok(None)
            }
            Err(failure) => Err(failure),
        }
    }

    pub(super) fn follow_filter(&self, snapshots: &mut Snapshots) {
        for copy in snapshots.watch(&self.settings.decoder.filter) {
            warn!(
                code = %Code::SnapshotAbandoned,
                ns = copy.namespace().full_name(),
                "the copy of {} is given up, as it is no longer watched",
                copy.namespace()
            );
        }
    }

    /// Fails with a gap if the stream cannot go back that far.
    async fn start_of_missed_events(&self, since: Option<Timestamp>) -> Result<Cut> {
        let gap = |cause: &str| {
            let fix = "copy the collections again with --on-history-lost snapshot, or go on without their \
                       changes with --on-history-lost skip";
            Failure::new(
                Code::HistoryLost,
                Severity::Gap,
                format!("history is lost for collections that were left out: {cause}"),
                fix,
            )
        };
        let since = since.ok_or_else(|| gap("a stream that is divided by shard cannot go back"))?;
        let (topology, start) = (self.deployment.topology().await?, Cut::before(since));
        source::check_history(&topology, start).await?;
        match source::last_removal(&topology, since).await? {
            Some(removal) => Err(gap(&format!("a shard was removed at {removal}"))),
            None => Ok(start),
        }
    }
}

fn shown(patterns: &[Pattern]) -> Vec<&str> {
    patterns.iter().map(Pattern::as_str).collect()
}

fn owe(snapshots: &mut Snapshots, patterns: &[Pattern]) {
    if !patterns.iter().all(|pattern| snapshots.owes(pattern.as_str())) {
        snapshots.add(Wanted::Matching(patterns.to_vec()));
    }
}

/// A drop that is read for the second time would end the copy of a later collection of that name.
fn copy_anew(snapshots: &mut Snapshots) {
    for copy in snapshots.copies().to_vec() {
        snapshots.end(copy.number);
        // It would also end a job that names the collection. A name with a `*` only makes the pattern match more.
        snapshots.add(copy.name.parse().map_or(Wanted::All, |name| Wanted::Matching(vec![name])));
    }
}
