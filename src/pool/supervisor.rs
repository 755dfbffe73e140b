//! The tasks that this daemon runs. Each has a thread of its own, so one that waits or is busy holds up no other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tracing::{Span, error_span, info, warn};

use super::coordinator::PoolCoordinator;
use super::daemon::PoolDaemon;
use super::task_output::TaskOutput;
use crate::code::Code;
use crate::failure::Result;
use crate::kafka::{KafkaCluster, TableWatcher};
use crate::pipeline::{Pipeline, Request};
use crate::runtime::{Shutdown, ShutdownHandle, on_own_thread, outcome_of};
use crate::source::Connector;
use crate::state::ROOT_SLOT;

/// Other daemons wait for a task that moves, and they can do without its last commit.
const TIME_TO_FINISH: Duration = Duration::from_secs(3);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Assignment {
    slot: i32,
    /// `None` for the root task.
    shard: Option<String>,
}

pub struct TaskSupervisor<C, K: KafkaCluster> {
    daemon: Arc<PoolDaemon<C, K>>,
    watcher: K::Watcher,
    /// By slot.
    leases: BTreeMap<i32, K::Lease>,
    running: BTreeMap<Assignment, RunningTask>,
}

struct RunningTask {
    handle: ShutdownHandle,
    requests: mpsc::Sender<Request>,
    thread: JoinHandle<Result<()>>,
}

impl Assignment {
    const ROOT: Self = Self { slot: ROOT_SLOT, shard: None };
}

impl<C: Connector, K: KafkaCluster> TaskSupervisor<C, K> {
    pub fn new(daemon: Arc<PoolDaemon<C, K>>, watcher: K::Watcher) -> Self {
        Self { daemon, watcher, leases: BTreeMap::new(), running: BTreeMap::new() }
    }

    /// Where the root task takes requests, if it runs here.
    pub fn root_requests(&self) -> Option<mpsc::Sender<Request>> {
        self.running.get(&Assignment::ROOT).map(|task| task.requests.clone())
    }

    pub fn assign(&mut self, slot: i32, lease: K::Lease) {
        self.leases.insert(slot, lease);
    }

    pub async fn revoke(&mut self, slots: &[i32], are_lost: bool) -> Result<()> {
        self.leases.retain(|slot, _| !slots.contains(slot));
        if are_lost && !slots.is_empty() {
            warn!(
                code = %Code::TaskLost,
                "this daemon has lost its tasks, as Kafka's group did not hear from it in time or the pool's topic is \
                 gone; joining again"
            );
        }
        let time_to_finish = if are_lost { Duration::ZERO } else { TIME_TO_FINISH };
        self.stop(|assignment| slots.contains(&assignment.slot), sleep(time_to_finish)).await
    }

    pub async fn stop_all(&mut self, shutdown: &Shutdown) -> Result<()> {
        self.stop(|_| true, shutdown.aborted()).await
    }

    /// Starts what should run here and stops what should not. Fails if a task has failed.
    pub async fn reconcile(&mut self) -> Result<()> {
        let mut wanted = vec![Assignment::ROOT];
        self.watcher.look(|table| {
            let is_open = self.daemon.splits_by_shard() && table.root_task().is_some_and(|root| !root.closed);
            let shards = table.live_tasks().filter(|(task, _)| is_open && !task.is_root());
            wanted.extend(
                shards.map(|(task, _)| Assignment { slot: task.slot, shard: Some(task.shard.clone()) }),
            );
        })?;
        let ended = self.running.iter().filter(|(_, task)| task.thread.is_finished());
        let ended = Vec::from_iter(ended.map(|(assignment, _)| assignment.clone()));
        self.stop(|it| ended.contains(it) || !wanted.contains(it), sleep(TIME_TO_FINISH)).await?;

        for assignment in wanted {
            if let Some(lease) =
                self.leases.get(&assignment.slot).filter(|_| !self.running.contains_key(&assignment))
            {
                let task = self.start(assignment.shard.clone(), lease.clone());
                self.running.insert(assignment, task);
            }
        }
        Ok(())
    }

    fn start(&self, shard: Option<String>, lease: K::Lease) -> RunningTask {
        // At the highest level, so that it labels the lines of every `--log-level`.
        let _labelled = shard.as_ref().map_or_else(Span::none, |name| error_span!("shard", name)).entered();
        let ((requests, receiver), (handle, shutdown)) = (mpsc::channel(1), Shutdown::on_request());
        let (daemon, watcher) = (Arc::clone(&self.daemon), self.watcher.clone());
        let thread = on_own_thread(move || async move {
            let progress = Arc::new(daemon.progress.of_a_task());
            let pipeline = Pipeline {
                settings: Arc::clone(&daemon.settings),
                connector: Arc::clone(&daemon.connector),
                output: TaskOutput::new(Arc::clone(&daemon), watcher.clone(), shard.clone(), lease),
                coordinator: PoolCoordinator::new(Arc::clone(&daemon), watcher, receiver),
                local: Arc::clone(&daemon.local),
                progress: Arc::clone(&progress),
                until: None,
            };
            let task = if shard.is_some() { "this shard's task" } else { "the root task" };
            info!(code = %Code::TaskAssigned, "taking over {task}");
            let ended = daemon.tasks.observe(shard, progress, pipeline.run(&shutdown)).await;
            ended.inspect(|()| info!(code = %Code::TaskReleased, "released {task}"))
        });
        RunningTask { handle, requests, thread }
    }

    /// Each task may commit what it has in hand, until the `deadline`. It is cancel safe.
    async fn stop(
        &mut self,
        is_due: impl Fn(&Assignment) -> bool,
        deadline: impl Future<Output = ()>,
    ) -> Result<()> {
        let due = Vec::from_iter(self.running.keys().filter(|assignment| is_due(assignment)).cloned());
        let handles = Vec::from_iter(due.iter().map(|assignment| self.running[assignment].handle.clone()));
        handles.iter().for_each(ShutdownHandle::finish);
        let abort = async {
            deadline.await;
            handles.iter().for_each(ShutdownHandle::abort);
            std::future::pending().await
        };
        let ends = async {
            let mut outcome = Ok(());
            for assignment in &due {
                if let Some(task) = self.running.get_mut(assignment) {
                    let joined = (&mut task.thread).await;
                    self.running.remove(assignment);
                    outcome = outcome.and(outcome_of(joined).await);
                }
            }
            outcome
        };
        tokio::select! {
            biased;
            outcome = ends => outcome,
            never = abort => never,
        }
    }
}
