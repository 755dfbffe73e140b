//! Samples a running daemon's status in the background.
//!
//! Without `--http` it asks MongoDB and Kafka nothing until `optail status` does.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, timeout};

use super::model::{Daemon, Kind, Problem, Status, Totals};
use super::rates::History;
use super::readiness::{Verdict, Vitals};
use super::roll::Roll;
use super::sources::StatusSources;
use super::survey::{self, Part, Surveyor};
use crate::config::{PoolMode, Settings};
use crate::kafka::TableWatcher;
use crate::pool::daemon_name;
use crate::state::{Checkpoint, CheckpointTable};
use crate::telemetry::{Progress, TaskProgress};

const INTERVAL: Duration = Duration::from_secs(2);
/// How long the connections that `optail status` needed are kept for the next.
const LINGER: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct StatusMonitor {
    latest: watch::Receiver<Arc<Status>>,
    requests: mpsc::Sender<oneshot::Sender<()>>,
}

impl StatusMonitor {
    pub const PATIENCE: Duration = Duration::from_secs(12);

    pub fn start(settings: &Settings, progress: &Arc<Progress>, sources: &Arc<StatusSources>) -> Self {
        let sampler = Sampler {
            stream_name: settings.name.clone(),
            daemon: Daemon {
                name: daemon_name(),
                version: env!("CARGO_PKG_VERSION").to_owned(),
                ..Daemon::default()
            },
            to_kafka: settings.kafka.is_some(),
            is_pooled: settings.pool_mode() != PoolMode::Off,
            progress: Arc::clone(progress),
            sources: Arc::clone(sources),
            surveyor: Surveyor::new(settings),
            roll: Roll::default(),
            task_count: 0,
        };
        let first = Status {
            daemon: Some(sampler.daemon.clone()),
            problems: Vec::from_iter(sampler.start_up(&[])),
            ..Status::of(&settings.name)
        };
        let ((producer, latest), (requests, askers)) = (watch::channel(Arc::new(first)), mpsc::channel(16));
        tokio::spawn(sampler.run(settings.http.is_some(), producer, askers));
        Self { latest, requests }
    }

    pub fn latest(&self) -> Arc<Status> {
        Arc::clone(&self.latest.borrow())
    }

    /// Sampled after the call began, unless that takes too long.
    pub async fn fresh(&self) -> Arc<Status> {
        let (asker, sampled) = oneshot::channel();
        let exchange = async {
            self.requests.send(asker).await.ok()?;
            sampled.await.ok()
        };
        timeout(Self::PATIENCE, exchange).await.ok();
        self.latest()
    }
}

struct Sampler {
    stream_name: String,
    daemon: Daemon,
    to_kafka: bool,
    is_pooled: bool,
    progress: Arc<Progress>,
    sources: Arc<StatusSources>,
    surveyor: Surveyor,
    roll: Roll,
    task_count: usize,
}

impl Sampler {
    async fn run(
        mut self,
        is_scraped: bool,
        producer: watch::Sender<Arc<Status>>,
        mut requests: mpsc::Receiver<oneshot::Sender<()>>,
    ) {
        let (mut history, mut sampled_at, mut askers) = (History::default(), Instant::now(), Vec::new());
        loop {
            self.daemon.totals = totals(&self.progress);
            self.daemon.rates = history.note(Instant::now(), self.daemon.totals);
            if is_scraped || !askers.is_empty() {
                producer.send_replace(Arc::new(self.sample(!askers.is_empty()).await));
                askers.drain(..).for_each(|asker: oneshot::Sender<()>| asker.send(()).unwrap_or(()));
                sampled_at = Instant::now();
            } else if sampled_at.elapsed() >= LINGER {
                self.surveyor.disconnect();
            }
            if timeout(INTERVAL, requests.recv_many(&mut askers, usize::MAX)).await == Ok(0) {
                return;
            }
        }
    }

    async fn sample(&mut self, is_asked: bool) -> Status {
        let sources = Arc::clone(&self.sources);
        let tasks = sources.tasks.list();
        let table = self.table(&tasks);
        let streamed = sources.connector.get().map(|connector| connector.open_shards()).unwrap_or_default();

        let work_has_moved = std::mem::replace(&mut self.task_count, tasks.len()) != tasks.len();
        let is_urgent = is_asked || work_has_moved || !self.roll.lists(&self.daemon.name);
        let kafka = sources.kafka.get().filter(|_| self.is_pooled).cloned();
        let (parts, _) = tokio::join!(
            self.surveyor.survey(&table, sources.deployment.get().map(Arc::as_ref), &streamed),
            OptionFuture::from(kafka.map(|kafka| self.roll.refresh(kafka, is_urgent))),
        );

        let runs = |task: &TaskProgress, part: &Part| match &task.shard {
            Some(shard) => *shard == part.name,
            None => table.root_task().is_none() || part.identifies_deployment(),
        };
        let runs_here = |part: &Part| tasks.iter().any(|task| runs(task, part));
        let roll = self.is_pooled.then_some(self.roll.members.as_slice());
        let own = |part: &Part| runs_here(part).then(|| self.daemon.name.clone());
        let mut status = survey::describe(&self.stream_name, &table, &parts, roll, own);

        status.problems.extend(self.start_up(&tasks));
        for part in &parts {
            let is_needed = part.identifies_deployment() || runs_here(part);
            if is_needed { &mut status.problems } else { &mut status.warnings }.extend(part.trouble.clone());
        }
        // A daemon that is cut off from Kafka loses its units, and must not then pass for a healthy standby.
        status.problems.extend(self.roll.failure.as_ref().map(|cause| Problem::new(Kind::Kafka, cause)));
        if self.roll.is_overdue() && self.roll.failure.is_none() {
            status
                .warnings
                .push(Problem::new(Kind::Kafka, "Kafka does not answer, so the owners may have changed"));
        }
        for task in &tasks {
            let lags =
                parts.iter().filter(|part| runs(task, part)).filter_map(|part| part.reading.lag_seconds);
            match self.judge(task, lags.max().unwrap_or(0)) {
                Verdict::Well => {}
                Verdict::Hindered(warning) => status.warnings.push(warning),
                Verdict::Stalled(problem) => status.problems.push(problem),
            }
        }
        Status { daemon: Some(self.daemon.clone()), ready: status.problems.is_empty(), ..status }
    }

    fn table(&self, tasks: &[TaskProgress]) -> CheckpointTable {
        let Some(mut table) =
            self.sources.watcher.get().and_then(|watcher| watcher.look(CheckpointTable::clone).ok())
        else {
            return CheckpointTable { root: self.progress.checkpoint(), ..CheckpointTable::default() };
        };
        // Another daemon's open transaction can hide this one's commits from the board.
        for task in tasks {
            let listed = match &task.shard {
                Some(shard) => table.shards.get_mut(shard),
                None => table.root.as_mut(),
            };
            let division = |checkpoint: &Checkpoint| checkpoint.task.as_ref().map(|task| task.epoch.clone());
            if let Some((listed, own)) = listed.zip(task.progress.checkpoint())
                && division(listed) == division(&own)
                && own.reached() > listed.reached()
            {
                *listed = own;
            }
        }
        table
    }

    fn start_up(&self, tasks: &[TaskProgress]) -> Option<Problem> {
        let sources = &self.sources;
        let step = if sources.deployment.get().is_none() {
            "MongoDB has not been reached yet"
        } else if self.to_kafka && sources.kafka.get().is_none() {
            "Kafka has not been reached yet"
        } else if self.is_pooled && tasks.is_empty() && !self.roll.lists(&self.daemon.name) {
            "it has not joined the pool yet"
        } else if !self.is_pooled && !self.progress.activity.has_streamed() {
            "it is not streaming yet"
        } else {
            return None;
        };
        Some(Problem::new(Kind::Starting, format!("starting: {step}")))
    }

    fn judge(&self, TaskProgress { shard, progress }: &TaskProgress, lag_seconds: u32) -> Verdict {
        let vitals = Vitals {
            lag: Duration::from_secs(lag_seconds.into()),
            is_copying: progress.checkpoint().is_some_and(|checkpoint| checkpoint.snapshots.is_busy()),
            time_since_progress: progress.activity.time_since_progress(),
            output_wait: progress.activity.output_wait(),
            failure: progress.activity.failure(),
        };
        let subject = shard.as_ref().map_or("the stream".to_owned(), |name| format!("shard {name:?}"));
        vitals.judge(&subject, self.to_kafka)
    }
}

fn totals(Progress { totals, .. }: &Progress) -> Totals {
    Totals {
        events: totals.events.get(),
        bytes: totals.bytes.get(),
        copies: totals.snapshot_events.get(),
        retries: totals.retries.get(),
        dead_letters: totals.dead_letters.get(),
        gaps: totals.gaps.get(),
        missing_images: totals.missing_images.get(),
        repaired_events: totals.repaired_events.get(),
    }
}
