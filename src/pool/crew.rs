//! The units that this daemon runs. Each has a thread of its own, so one that waits or is busy holds up no other.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tracing::{Instrument, Span, error_span, info, warn};

use crate::checkpoint::ROOT_SLOT;
use crate::code::Code;
use crate::failure::Result;
use crate::pipeline::{Shutdown, SnapshotRequest, Stopper, Stream};
use crate::sink::{Board, Post, Tenure};

/// Other daemons wait for a unit that moves, and they can do without its last commit.
const PATIENCE_WITH_A_MOVE: Duration = Duration::from_secs(3);

/// A slot, and a shard or else the root.
type Assignment = (i32, Option<String>);

pub struct Crew {
    daemon: Arc<Stream>,
    board: Board,
    tenures: BTreeMap<i32, Arc<Tenure>>,
    workers: BTreeMap<Assignment, Worker>,
}

struct Worker {
    stopper: Stopper,
    requests: mpsc::Sender<SnapshotRequest>,
    thread: JoinHandle<Result<()>>,
}

impl Crew {
    pub fn new(daemon: Arc<Stream>, board: Board) -> Self {
        Self { daemon, board, tenures: BTreeMap::new(), workers: BTreeMap::new() }
    }

    /// Where the root takes requests for snapshots, if it runs here.
    pub fn root(&self) -> Option<mpsc::Sender<SnapshotRequest>> {
        self.workers.get(&(ROOT_SLOT, None)).map(|worker| worker.requests.clone())
    }

    pub fn grant(&mut self, tenure: Arc<Tenure>) {
        self.tenures.insert(tenure.slot, tenure);
    }

    pub async fn revoke(&mut self, slots: &[i32], are_lost: bool) -> Result<()> {
        self.tenures.retain(|slot, _| !slots.contains(slot));
        if are_lost && !slots.is_empty() {
            warn!(
                code = %Code::TaskLost,
                "this daemon has lost its work, as Kafka's group did not hear from it in time or the pool's topic is gone; joining again"
            );
        }
        let patience = if are_lost { Duration::ZERO } else { PATIENCE_WITH_A_MOVE };
        self.dismiss(|(slot, _)| slots.contains(slot), tokio::time::sleep(patience)).await
    }

    pub async fn dismiss_all(&mut self, shutdown: &Shutdown) -> Result<()> {
        self.dismiss(|_| true, shutdown.out_of_patience()).await
    }

    /// Starts what should run here and stops what should not. Fails if a unit has failed.
    pub async fn muster(&mut self) -> Result<()> {
        let mut assignments = vec![(ROOT_SLOT, None)];
        self.board.look(|register| {
            let is_open =
                self.daemon.is_shared_by_shard() && register.division().is_some_and(|root| !root.closed);
            let shards = register.live_units().filter(|(unit, _)| is_open && !unit.is_root());
            assignments.extend(shards.map(|(unit, _)| (unit.slot, Some(unit.shard.clone()))));
        })?;
        let ended = Vec::from_iter(
            self.workers
                .iter()
                .filter(|(_, it)| it.thread.is_finished())
                .map(|(assignment, _)| assignment.clone()),
        );
        self.dismiss(
            |assignment| ended.contains(assignment) || !assignments.contains(assignment),
            tokio::time::sleep(PATIENCE_WITH_A_MOVE),
        )
        .await?;

        for (slot, shard) in assignments {
            if let Some(tenure) = self.tenures.get(&slot) {
                let post =
                    || Post { shard: shard.clone(), tenure: Arc::clone(tenure), board: self.board.clone() };
                self.workers
                    .entry((slot, shard.clone()))
                    .or_insert_with(|| Worker::start(&self.daemon, post()));
            }
        }
        Ok(())
    }

    /// Each may commit what it has in hand, until `patience` ends. Nothing is lost if the call is dropped.
    async fn dismiss(
        &mut self,
        is_due: impl Fn(&Assignment) -> bool,
        patience: impl Future<Output = ()>,
    ) -> Result<()> {
        let due = Vec::from_iter(self.workers.keys().filter(|assignment| is_due(assignment)).cloned());
        let stoppers = Vec::from_iter(due.iter().map(|assignment| self.workers[assignment].stopper.clone()));
        stoppers.iter().for_each(Stopper::finish);
        let hurry = async {
            patience.await;
            stoppers.iter().for_each(Stopper::cut_short);
            std::future::pending().await
        };
        let ends = async {
            let mut outcome = Ok(());
            for assignment in &due {
                if let Some(worker) = self.workers.get_mut(assignment) {
                    let ended = (&mut worker.thread).await;
                    self.workers.remove(assignment);
                    outcome = outcome
                        .and(ended.unwrap_or_else(|ended| std::panic::resume_unwind(ended.into_panic())));
                }
            }
            outcome
        };
        tokio::select! { outcome = ends => outcome, never = hurry => never }
    }
}

impl Worker {
    fn start(daemon: &Stream, post: Post) -> Self {
        // At the highest level, so that it labels the lines of every `--log-level`.
        let span = post.shard.as_ref().map_or_else(Span::none, |name| error_span!("shard", name));
        let (requests, receiver) = mpsc::channel(1);
        let (stream, (stopper, shutdown)) =
            (Arc::new(daemon.unit_at(post, receiver)), Shutdown::on_request());
        let run = move || {
            let unit = async {
                info!(code = %Code::TaskAssigned, "taking over");
                stream.run(&shutdown).await.inspect(|()| info!(code = %Code::TaskReleased, "released"))
            };
            Handle::current().block_on(unit.instrument(span))
        };
        Self { stopper, requests, thread: tokio::task::spawn_blocking(run) }
    }
}
