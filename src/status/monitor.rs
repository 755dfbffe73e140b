//! Samples a running daemon's status in the background.
//!
//! Without `--http` it asks MongoDB and Kafka nothing until `optail status` does.

use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::future::OptionFuture;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, timeout};

use super::describe::describe;
use super::model::{CollectionTotals, Daemon, Kind, Problem, Status, Totals};
use super::pool_members::PoolMembers;
use super::rates::RateWindow;
use super::readiness::{Readiness, TaskHealth};
use super::shards::{ShardSample, ShardSampler};
use super::sources::StatusSources;
use crate::config::{PoolMode, Settings};
use crate::kafka::TableWatcher;
use crate::pool::daemon_name;
use crate::source::live::LiveConnector;
use crate::state::{Checkpoint, CheckpointTable};
use crate::telemetry::{OPERATIONS, Progress, TaskProgress};

const INTERVAL: Duration = Duration::from_secs(2);
/// How long the connections that `optail status` needed are kept for the next.
const LINGER: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub struct StatusMonitor {
    latest: watch::Receiver<Arc<Status>>,
    requests: mpsc::Sender<oneshot::Sender<()>>,
}

impl StatusMonitor {
    pub const TIMEOUT: Duration = Duration::from_secs(12);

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
            shard_sampler: ShardSampler::new(settings),
            connector: Weak::new(),
            pool_members: PoolMembers::default(),
            task_count: 0,
        };
        let first = Status {
            daemon: Some(sampler.daemon.clone()),
            problems: Vec::from_iter(sampler.start_up(&[])),
            ..Status::of(&settings.name)
        };
        let ((sender, latest), (requests, waiters)) = (watch::channel(Arc::new(first)), mpsc::channel(16));
        tokio::spawn(sampler.run(settings.http.is_some(), sender, waiters));
        Self { latest, requests }
    }

    pub fn latest(&self) -> Arc<Status> {
        Arc::clone(&self.latest.borrow())
    }

    /// A status that was sampled after the call began, or the latest one if sampling takes too long.
    pub async fn fresh(&self) -> Arc<Status> {
        let (waiter, sampled) = oneshot::channel();
        let exchange = async {
            self.requests.send(waiter).await.ok()?;
            sampled.await.ok()
        };
        timeout(Self::TIMEOUT, exchange).await.ok();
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
    shard_sampler: ShardSampler,
    /// The one whose settings the shard sampler has.
    connector: Weak<LiveConnector>,
    pool_members: PoolMembers,
    task_count: usize,
}

impl Sampler {
    async fn run(
        mut self,
        is_scraped: bool,
        sender: watch::Sender<Arc<Status>>,
        mut requests: mpsc::Receiver<oneshot::Sender<()>>,
    ) {
        let (mut rate_window, mut sampled_at, mut waiters) =
            (RateWindow::default(), Instant::now(), Vec::new());
        loop {
            self.daemon.totals = totals(&self.progress);
            self.daemon.collections = collection_totals(&self.progress);
            self.daemon.reload_failure = self.sources.reload_failure.get();
            self.daemon.settings_pending = self.sources.awaited_settings.get().is_some();
            self.daemon.rates = rate_window.note(Instant::now(), self.daemon.totals);
            if is_scraped || !waiters.is_empty() {
                sender.send_replace(Arc::new(self.sample(!waiters.is_empty()).await));
                waiters.drain(..).for_each(|waiter: oneshot::Sender<()>| waiter.send(()).unwrap_or(()));
                sampled_at = Instant::now();
            } else if sampled_at.elapsed() >= LINGER {
                self.shard_sampler.disconnect();
            }
            if timeout(INTERVAL, requests.recv_many(&mut waiters, usize::MAX)).await == Ok(0) {
                return;
            }
        }
    }

    async fn sample(&mut self, is_asked: bool) -> Status {
        let sources = Arc::clone(&self.sources);
        let tasks = sources.tasks.list();
        let table = self.table(&tasks);
        let (connector, first_deployment) = (sources.connector.get(), sources.deployment.get());
        // A new connector comes with new settings, which may watch other collections.
        if let Some(new) = connector.as_ref().filter(|it| !self.connector.ptr_eq(&Arc::downgrade(it))) {
            (self.shard_sampler, self.connector) = (ShardSampler::new(new.settings()), Arc::downgrade(new));
        }
        let connector = connector.as_deref();
        let streamed = connector.map(|connector| connector.open_shards()).unwrap_or_default();
        let deployment = connector.map(|it| it.current_deployment()).or(first_deployment.as_deref());

        let work_has_moved = std::mem::replace(&mut self.task_count, tasks.len()) != tasks.len();
        let is_urgent = is_asked || work_has_moved || !self.pool_members.lists(&self.daemon.name);
        let kafka = sources.kafka.get().filter(|_| self.is_pooled);
        let (samples, _) = tokio::join!(
            self.shard_sampler.sample(&table, deployment, connector.map(|it| it.settings()), &streamed),
            OptionFuture::from(kafka.map(|kafka| self.pool_members.refresh(kafka, is_urgent))),
        );

        let runs = |task: &TaskProgress, shard_sample: &ShardSample| match &task.shard {
            Some(shard) => *shard == shard_sample.name,
            None => table.root_task().is_none() || shard_sample.identifies_deployment(),
        };
        let runs_here = |shard_sample: &ShardSample| tasks.iter().any(|task| runs(task, shard_sample));
        let pool_members = self.is_pooled.then_some(self.pool_members.members.as_slice());
        let own = |shard_sample: &ShardSample| runs_here(shard_sample).then(|| self.daemon.name.clone());
        let mut status = describe(&self.stream_name, &table, &samples, pool_members, own);

        status.source = connector.map(|connector| connector.choice().into());
        status.problems.extend(self.start_up(&tasks));
        let unapplied = sources.awaited_settings.get().into_iter().chain(self.daemon.reload_failure.clone());
        status.warnings.extend(unapplied.map(|why| Problem::new(Kind::Settings, why)));
        for shard_sample in &samples {
            let is_needed = shard_sample.identifies_deployment() || runs_here(shard_sample);
            if is_needed { &mut status.problems } else { &mut status.warnings }
                .extend(shard_sample.problem.clone());
        }
        // A daemon that is cut off from Kafka loses its tasks, and must not then look like a healthy standby.
        status
            .problems
            .extend(self.pool_members.failure.as_ref().map(|cause| Problem::new(Kind::Kafka, cause)));
        if self.pool_members.is_overdue() && self.pool_members.failure.is_none() {
            status
                .warnings
                .push(Problem::new(Kind::Kafka, "Kafka does not answer, so the owners may have changed"));
        }
        for task in &tasks {
            let lags = samples
                .iter()
                .filter(|shard_sample| runs(task, shard_sample))
                .filter_map(|shard_sample| shard_sample.reading.lag_seconds);
            match self.judge(task, lags.max().unwrap_or(0)) {
                Readiness::Ready => {}
                Readiness::Degraded(warning) => status.warnings.push(warning),
                Readiness::Stalled(problem) => status.problems.push(problem),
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
        // Another daemon's open transaction can hide this daemon's commits from the watcher, so a task's own checkpoint
        // counts if it is later.
        for task in tasks {
            let listed = match &task.shard {
                Some(shard) => table.shards.get_mut(shard),
                None => table.root.as_mut(),
            };
            let epoch = |checkpoint: &Checkpoint| checkpoint.task.as_ref().map(|task| task.epoch.clone());
            if let Some((listed, own)) = listed.zip(task.progress.checkpoint())
                && epoch(listed) == epoch(&own)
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
        } else if sources.awaited_settings.get().is_some() {
            // A rolling restart goes on to the next daemon only once this one is ready.
            return None;
        } else if self.is_pooled && tasks.is_empty() && !self.pool_members.lists(&self.daemon.name) {
            "it has not joined the pool yet"
        } else if !self.is_pooled && !self.progress.activity.has_streamed() {
            "it is not streaming yet"
        } else {
            return None;
        };
        Some(Problem::new(Kind::Starting, format!("starting: {step}")))
    }

    fn judge(&self, TaskProgress { shard, progress }: &TaskProgress, lag_seconds: u32) -> Readiness {
        let health = TaskHealth {
            lag: Duration::from_secs(lag_seconds.into()),
            has_pending_snapshot: progress
                .checkpoint()
                .is_some_and(|checkpoint| checkpoint.snapshots.is_busy()),
            time_since_progress: progress.activity.time_since_progress(),
            output_wait: progress.activity.output_wait(),
            failure: progress.activity.failure(),
        };
        let subject = shard.as_ref().map_or("the stream".to_owned(), |name| format!("shard {name:?}"));
        health.judge(&subject, self.to_kafka)
    }
}

fn totals(Progress { totals, .. }: &Progress) -> Totals {
    Totals {
        events: totals.events.get(),
        bytes: totals.bytes.get(),
        snapshot_events: totals.snapshot_events.get(),
        swept_keys: totals.swept_keys.get(),
        retries: totals.retries.get(),
        dead_letters: totals.dead_letters.get(),
        gaps: totals.gaps.get(),
        missing_images: totals.missing_images.get(),
        rest_values: totals.rest_values.get(),
        repaired_events: totals.repaired_events.get(),
        filtered_events: totals.filtered_events.get(),
    }
}

fn collection_totals(Progress { totals, .. }: &Progress) -> Vec<CollectionTotals> {
    let all = totals.collections.by_name().into_iter().map(|(name, counts)| CollectionTotals {
        name,
        events: OPERATIONS.map(str::to_owned).into_iter().zip(counts.events).collect(),
        last_event_time: Some(counts.last_change_seconds).filter(|&it| it > 0),
    });
    all.collect()
}
