//! One process of optail, which can be frozen, and can crash at any `await`.

use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::{JoinHandle, LocalSet};
use tokio::time::{Instant, sleep};
use tracing::{Instrument, debug, error_span};

use super::host::{SimStdout, SimStore};
use super::kafka::SimKafka;
use super::link::Link;
use super::mongo::{SimCollections, discover};
use super::scenario::{Mode, Scenario};
use super::world::{ProcessState, World};
use crate::config::Settings;
use crate::failure::{Failure, Result};
use crate::kafka::KafkaOutput;
use crate::pipeline::{LocalCheckpoint, Pipeline, Request, Standalone};
use crate::pool::{PoolDaemon, PoolMember};
use crate::runtime::{Shutdown, ShutdownHandle, outcome_of, retrying};
use crate::source::oplog::OplogConnector;
use crate::telemetry::Progress;

/// As for the real signals.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(20);

pub struct Process {
    pub id: usize,
    pub store: Arc<SimStore>,
    pub requests: mpsc::Sender<Request>,
    /// It gives `None` for a crash.
    pub exit: JoinHandle<Option<Result<()>>>,
    handle: ShutdownHandle,
}

impl Process {
    pub fn start(world: &World, settings: Arc<Settings>, store: Arc<SimStore>) -> Self {
        let id = world.with(|world| {
            world.processes.push(ProcessState::default());
            world.processes.len() - 1
        });
        let ((requests, received), (handle, shutdown)) = (mpsc::channel(4), Shutdown::on_request());
        let link = Link { world: world.clone(), process: id };
        let daemon = run_daemon(link.clone(), settings, Arc::clone(&store), received, shutdown);
        let exit = tokio::task::spawn_local(as_process(link, daemon.instrument(error_span!("process", id))));
        Self { id, store, requests, exit, handle }
    }

    pub fn terminate(&self) {
        self.handle.finish();
        let handle = self.handle.clone();
        tokio::spawn(async move {
            sleep(SHUTDOWN_GRACE).await;
            handle.abort();
        });
    }
}

/// All the daemon's threads are tasks of one `LocalSet`. Not to poll it freezes them, and to drop it kills them.
async fn as_process(link: Link, daemon: impl Future<Output = Result<()>>) -> Option<Result<()>> {
    let threads = LocalSet::new();
    let mut running = pin!(threads.run_until(daemon));
    let exit = std::future::poll_fn(|context| {
        let (crashes, is_frozen) = link.world.with(|world| {
            let process = &mut world.processes[link.process];
            process.waker = Some(context.waker().clone());
            let crashes = process.crashes_in == Some(0);
            process.crashes_in = process.crashes_in.map(|wakes| wakes.saturating_sub(1));
            (crashes, process.is_frozen)
        });
        match (crashes, is_frozen) {
            (true, _) => Poll::Ready(None),
            (_, true) => Poll::Pending,
            _ => running.as_mut().poll(context).map(Some),
        }
    });
    let exit = exit.await;
    link.world.with(|world| world.processes[link.process].is_dead = true);
    exit
}

/// What `optail run` does once it has checked its settings.
async fn run_daemon(
    link: Link,
    settings: Arc<Settings>,
    store: Arc<SimStore>,
    requests: mpsc::Receiver<Request>,
    shutdown: Shutdown,
) -> Result<()> {
    let (local, progress) =
        (Arc::new(LocalCheckpoint::new(store, &settings.name)), Arc::<Progress>::default());
    let synced = Arc::clone(&local);
    tokio::task::spawn_local(async move {
        while synced.sync().is_ok() {
            sleep(Duration::from_secs(1)).await;
        }
    });
    let discovered = shutdown.unless_requested(retrying(true, || discover(link.clone()))).await;
    let Some(deployment) = discovered.transpose()? else { return Ok(()) };
    let collections_of = |topology| Arc::new(SimCollections::new(topology)) as _;
    let mut connector = OplogConnector::new(Arc::clone(&settings), Arc::new(deployment), collections_of);
    connector.budget_bytes = link.world.with(|world| world.reply_budget_bytes);
    let connector = Arc::new(connector);

    let kafka = SimKafka { link: link.clone(), mode: settings.pool_mode() };
    match settings.kafka.clone().map(Arc::new) {
        Some(kafka_settings) if kafka_settings.pool.is_some() => {
            let (name, tasks) = (link.process.to_string(), Arc::default());
            let daemon =
                PoolDaemon { name, settings, kafka_settings, connector, kafka, local, progress, tasks };
            match shutdown.unless_requested(PoolMember::enter(daemon)).await.transpose()? {
                Some(member) => member.run(1, &mut { requests }, &shutdown).await,
                None => Ok(()),
            }
        }
        Some(kafka_settings) => {
            let (output, coordinator) = (KafkaOutput::new(kafka, kafka_settings), Standalone::new(requests));
            Pipeline { settings, connector, output, coordinator, local, progress, until: None }
                .run(&shutdown)
                .await
        }
        None => {
            let (output, coordinator) = (SimStdout(link), Standalone::new(requests));
            Pipeline { settings, connector, output, coordinator, local, progress, until: None }
                .run(&shutdown)
                .await
        }
    }
}

/// The daemons of a run, and what restarts them.
pub struct Fleet {
    world: World,
    pub processes: Vec<Process>,
    pub mode: Mode,
    settings: Arc<Settings>,
    /// The state directories of the daemons that have ended, each with the time of its restart.
    restarts: Vec<(Instant, Arc<SimStore>)>,
    /// Every failure that a daemon has exited with.
    pub failures: Vec<Failure>,
}

impl Fleet {
    pub fn new(world: World, scenario: &Scenario) -> Self {
        let (mode, settings) = (scenario.mode, Arc::new(scenario.settings(scenario.mode)));
        Self { world, processes: Vec::new(), mode, settings, restarts: Vec::new(), failures: Vec::new() }
    }

    pub fn start(&mut self, store: Arc<SimStore>) {
        self.processes.push(Process::start(&self.world, Arc::clone(&self.settings), store));
    }

    /// For the daemons that start from now on.
    pub fn change_mode(&mut self, scenario: &Scenario, mode: Mode) {
        (self.mode, self.settings) = (mode, Arc::new(scenario.settings(mode)));
    }

    /// Collects the daemons that have ended, and restarts them after a pause.
    pub async fn supervise(&mut self) {
        self.collect_ended().await;
        while self.processes.len() < self.mode.daemons() {
            match self.restarts.pop() {
                Some((due, store)) if due > Instant::now() => return self.restarts.push((due, store)),
                restart => self.start(restart.map(|(_, store)| store).unwrap_or_default()),
            }
        }
    }

    pub async fn collect_ended(&mut self) {
        for process in Vec::from_iter(self.processes.extract_if(.., |process| process.exit.is_finished())) {
            let exit = outcome_of(process.exit.await).await;
            debug!("process {} has ended with {exit:?}", process.id);
            self.failures.extend(exit.and_then(Result::err));
            self.restarts.push((Instant::now() + self.world.millis(0..1500), process.store));
        }
    }

    /// The state directory of a daemon that writes to stdout, whether or not it is running.
    pub fn only_store(&self) -> Option<&SimStore> {
        self.processes
            .iter()
            .map(|process| &*process.store)
            .chain(self.restarts.iter().map(|(_, store)| &**store))
            .next()
    }

    /// The daemons that have ended start again on new hosts.
    pub fn lose_state_directories(&mut self) -> bool {
        self.restarts.iter_mut().for_each(|(_, store)| *store = Arc::default());
        !self.restarts.is_empty()
    }
}
