//! The life of a pipeline: one session after another, each from the durable checkpoint.
//!
//! Starting and recovering are one path. After a transient failure the session is dropped, and the next one is built
//! as at a start. So no progress that was held only in memory can hide a gap.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tracing::{info, warn};

use super::collation::CollationCheck;
use super::coordinator::Coordinator;
use super::local_checkpoint::LocalCheckpoint;
use super::queue::bounded_queue;
use super::recovery::Recovery;
use super::resolve::SchemaResolver;
use super::stream_loop::{Exit, SessionStart, StreamLoop};
use super::writer::{Checkpoints, SinkWriter, WriterEnd};
use crate::code::Code;
use crate::config::{Format, Settings};
use crate::event::Timestamp;
use crate::failure::Result;
use crate::runtime::{Retries, Shutdown, blocking, named, on_own_thread, outcome_of};
use crate::schema::{SchemaCatalog, SessionSchemas};
use crate::sink::{Access, Output, Sink};
use crate::snapshot::Snapshotter;
use crate::source::{Connector, OpenedSource, Source, SourceOptions};
use crate::state::{Checkpoint, Task};
use crate::sweep::{CheckpointTopicAge, SweepContext, Sweeper, collections_to_refill};
use crate::telemetry::Progress;

/// A session that lasted this long, or delivered events, was healthy, so its failure starts a new series of retries.
const HEALTHY_SESSION: Duration = Duration::from_secs(60);

/// Runs a whole stream, or one task of a pool.
pub struct Pipeline<C, O, K> {
    pub settings: Arc<Settings>,
    pub connector: Arc<C>,
    pub output: O,
    pub coordinator: K,
    pub local: Arc<LocalCheckpoint>,
    pub progress: Arc<Progress>,
    pub until: Option<Timestamp>,
}

pub struct SessionEnd {
    pub outcome: Result<Exit>,
    has_delivered: bool,
}

impl<C: Connector, O: Output, K: Coordinator> Pipeline<C, O, K> {
    /// Returns at `--until`, on request, or with a failure that is not transient.
    pub async fn run(mut self, shutdown: &Shutdown) -> Result<()> {
        let (mut retries, mut is_first) = (Retries::default(), true);
        loop {
            let began = Instant::now();
            let SessionEnd { outcome, has_delivered } =
                match shutdown.unless_requested(self.recover(is_first)).await {
                    None => return Ok(()),
                    Some(Err(failure)) => SessionEnd { outcome: Err(failure), has_delivered: false },
                    Some(Ok((_, start))) if start.checkpoint.is_finished() => {
                        SessionEnd { outcome: Ok(Exit::ShardFinished), has_delivered: false }
                    }
                    Some(Ok((writer, start))) => {
                        is_first = false;
                        run_session(
                            &self.settings,
                            &self.progress,
                            &mut self.coordinator,
                            writer,
                            start,
                            shutdown,
                        )
                        .await
                    }
                };
            match outcome {
                Ok(Exit::Stopped) => return Ok(()),
                Ok(Exit::Restart) => {}
                // The pool stops this task as soon as it has read the final checkpoint.
                Ok(Exit::ShardFinished) => {
                    shutdown.requested().await;
                    return Ok(());
                }
                Err(failure) if failure.is_transient() && failure.code == Code::SourceChanged => {
                    warn!(code = %failure.code, "{}. {}", failure.cause, failure.fix)
                }
                Err(failure) if failure.is_transient() => {
                    self.progress.note_retry(&failure.cause);
                    if has_delivered || began.elapsed() >= HEALTHY_SESSION {
                        retries = Retries::default();
                    }
                    if shutdown.unless_requested(retries.pause_after(&failure)).await.is_none() {
                        return Ok(());
                    }
                }
                Err(failure) => return Err(failure),
            }
        }
    }

    /// Opens the sink and the source, and makes the start durable before any event is read.
    async fn recover(&mut self, is_first: bool) -> Result<(SinkWriter<O::Sink>, SessionStart<C::Source>)> {
        let Self { settings, progress, local, until, .. } = self;
        let recovery = Recovery::new(settings, &*self.connector, local, &progress.totals);
        let (sink, mut stored) = recovery.open_output(&mut self.output).await?;
        let spawned = self.coordinator.spawn_tasks(&mut stored.checkpoint).await?;
        let (overlap_ends, read_back) = (stored.overlap_ends, stored.read_back.clone());
        let (former_topic, reached) = (stored.former_topic, stored.checkpoint.reached());
        let mut checkpoint = recovery.find_start(stored, is_first && !K::IS_POOLED).await?;

        let options = SourceOptions { until: *until, faults: progress.activity.faults.clone() };
        let opened = self.connector.open(&checkpoint, options).await?;
        recovery.settle_start(&mut checkpoint, &opened)?;
        let OpenedSource { source, collections, description, .. } = opened;
        let faults = progress.activity.faults.clone();
        let runs_sweeps = checkpoint.task.as_ref().is_none_or(Task::is_root);
        let age = match read_back.clone().filter(|_| runs_sweeps) {
            Some(read_back) => CheckpointTopicAge::ask(Arc::clone(settings), read_back, former_topic).await?,
            None => CheckpointTopicAge::default(),
        };
        checkpoint.topic_existed_at = age.existed_at;
        let schemas = Arc::new(SchemaCatalog::new(settings, read_back.as_deref(), Access::ReadWrite));
        if settings.format == Format::Row {
            let schemas = Arc::clone(&schemas);
            blocking(move || schemas.open()).await?;
        }
        let resolver = SchemaResolver::new(SessionSchemas {
            settings: Arc::clone(settings),
            catalog: Arc::clone(&schemas),
            collections: Some(Arc::clone(&collections)),
            faults: faults.clone(),
        });
        let sweep_context = read_back.map(|read_back| SweepContext {
            schemas,
            settings: Arc::clone(settings),
            collections: Arc::clone(&collections),
            read_back,
            faults: faults.clone(),
            deployment: checkpoint.deployment(),
            overlap_ends,
            checkpoint_topic_existed_at: age.existed_at,
        });
        if let Some(context) = sweep_context.as_ref().filter(|_| age.was_deleted) {
            let names = collections_to_refill(context, checkpoint.snapshots.is_wanted(), reached).await?;
            if !names.is_empty() {
                self.coordinator.request_snapshot(&names, false, &mut checkpoint).await?;
            }
        }

        let destination = if K::IS_POOLED {
            Checkpoints::InSink
        } else {
            Checkpoints::InSinkAndDirectory(Arc::clone(local))
        };
        let (mut writer, first, local) =
            (SinkWriter::new(sink, destination, Arc::clone(progress)), checkpoint.clone(), Arc::clone(local));
        let committing = on_own_thread(move || async move {
            writer.commit_with(spawned, first).await.and_then(|()| local.sync()).map(|()| writer)
        });
        let writer = outcome_of(committing.await).await?;

        if !checkpoint.is_finished() {
            log_start(&description, &checkpoint, *until, collections.last_write());
            progress.activity.note_streaming();
            progress.totals.session_starts.send_replace(());
        }
        let sweeper = sweep_context.map(|context| Sweeper::new(context, runs_sweeps));
        let collations = CollationCheck::new(settings, &collections);
        let snapshotter = Snapshotter::new(
            Arc::clone(settings),
            collections,
            faults,
            checkpoint.task.is_some(),
            overlap_ends,
        );
        Ok((
            writer,
            SessionStart {
                source,
                snapshotter: Some(snapshotter),
                sweeper,
                resolver,
                collations,
                checkpoint,
                until: *until,
            },
        ))
    }
}

/// Runs the loop and the sink writer side by side. When the loop ends, the writer commits all that it has queued.
pub async fn run_session(
    settings: &Settings,
    progress: &Progress,
    coordinator: &mut impl Coordinator,
    writer: SinkWriter<impl Sink>,
    start: SessionStart<impl Source>,
    shutdown: &Shutdown,
) -> SessionEnd {
    let (sender, receiver) = bounded_queue(start.checkpoint.clone());
    let writing = on_own_thread(move || named("sink", writer.run(receiver)));
    let mut writing = pin!(async { outcome_of(writing.await).await });
    // The loop's future is large, and would otherwise be copied into that of each caller.
    let reading = Box::pin(async {
        StreamLoop::new(settings, progress, coordinator, sender, start).await?.run().await
    });
    let end = |WriterEnd { outcome, has_delivered }, read: Result<Exit>| SessionEnd {
        outcome: outcome.and_then(|written| if written.is_break() { Ok(Exit::Restart) } else { read }),
        has_delivered,
    };
    let read = tokio::select! {
        biased;
        written = &mut writing => return end(written, Ok(Exit::Restart)),
        read = shutdown.unless_requested(reading) => read.unwrap_or(Ok(Exit::Stopped)),
    };
    tokio::select! {
        biased;
        written = writing => end(written, read),
        () = shutdown.aborted() => {
            warn!(
                code = %Code::StopUnconfirmed,
                "stopping before the output has confirmed the last events; the next run takes up those that it has not"
            );
            SessionEnd { outcome: read, has_delivered: false }
        }
    }
}

fn log_start(source: &str, checkpoint: &Checkpoint, until: Option<Timestamp>, last_write: Timestamp) {
    let Some(start) = checkpoint.global_position().map(|it| it.position) else { return };
    info!(code = %Code::StreamStarted, "streaming {source} {start}");
    for snapshot in checkpoint.snapshots.running() {
        info!(
            code = %Code::SnapshotCollectionResumed,
            ns = snapshot.name,
            documents = snapshot.documents,
            "resuming the snapshot of {}; documents so far: {}",
            snapshot.namespace(),
            snapshot.documents
        );
    }
    if until.is_some_and(|until| start.reached() > until)
        && !checkpoint.snapshots.is_busy()
        && !checkpoint.sweeps.is_busy()
    {
        warn!(code = %Code::StartPastUntil, "that is already past --until, so there is nothing to deliver");
    }
    if start.ts().seconds > last_write.seconds.saturating_add(60) {
        warn!(
            code = %Code::StartInFuture,
            "that is later than the deployment's last write, {last_write}; nothing is published until then"
        );
    }
}
