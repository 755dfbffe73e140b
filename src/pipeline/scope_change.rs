//! Decides where a daemon starts whose output or watched collections are not those of its checkpoint.

use tracing::{info, warn};

use super::attempt::Stream;
use crate::checkpoint::{Checkpoint, OutputName, Returning, Scope, ScopeChange};
use crate::config::{Settings, Start};
use crate::event::{Cut, Pattern, Timestamp};
use crate::failure::{Failure, Result, Severity};
use crate::snapshot::{Snapshots, Wanted};
use crate::source;

/// `cluster` is that of the Kafka output.
pub fn scope_of(settings: &Settings, cluster: Option<&str>) -> Scope {
    let output = cluster.map_or(OutputName::Stdout, |cluster| OutputName::Kafka {
        cluster: cluster.to_owned(),
        topic: settings.topics.template.to_string().replace("{name}", &settings.name),
    });
    Scope { output, filter: settings.decoder.filter.clone() }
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
        let wants_first_snapshot = settings.from == Some(Start::Snapshot) && !snapshots.is_wanted();
        if wants_first_snapshot || (change.misses_snapshots && snapshots.is_wanted()) {
            info!("this output has had no snapshot from the stream {:?}, so it gets one now", settings.name);
            snapshots.start_over(filter);
        }
        let Some(returning) = change.returning else { return Ok(None) };
        if was_own {
            warn!(
                "another daemon has used the name {:?} with other collections or topics; if that is a second \
                 stream, give it a --name of its own",
                settings.name
            );
        }
        self.follow_filter(snapshots);
        let shown = Vec::from_iter(returning.patterns.iter().map(Pattern::as_str));
        match self.start_of_missed_events(returning.since).await {
            Ok(start) => {
                info!("{shown:?} is watched again, and gets the events that it has missed");
                checkpoint.prepare_return(&returning);
                copy_anew(snapshots);
                if returning.was_copying {
                    owe(snapshots, &returning);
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
                    "{shown:?} is watched again, and is copied in place of the events that it has missed: {}",
                    loss.cause
                );
                owe(snapshots, &returning);
                Ok(None)
            }
            Err(failure) => Err(failure),
        }
    }

    pub(super) fn follow_filter(&self, snapshots: &mut Snapshots) {
        for copy in snapshots.watch(&self.settings.decoder.filter) {
            warn!("the copy of {} is given up, as it is no longer watched", copy.namespace());
        }
    }

    /// Fails with a gap if the stream cannot go back that far.
    async fn start_of_missed_events(&self, since: Option<Timestamp>) -> Result<Cut> {
        let gap = |cause: &str| {
            let fix = "copy the collections again with --on-history-lost snapshot, or go on without their \
                       changes with --on-history-lost skip";
            Failure::new(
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

fn owe(snapshots: &mut Snapshots, returning: &Returning) {
    if !returning.patterns.iter().all(|pattern| snapshots.owes(pattern.as_str())) {
        snapshots.add(Wanted::Matching(returning.patterns.clone()));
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
