use std::sync::Arc;

use tokio::sync::{mpsc, watch};
use tracing::info;

use super::preflight::check_rules;
use super::rolling::run_in_pool;
use crate::code::Code;
use crate::config::{KafkaSettings, Settings, Until};
use crate::event::Timestamp;
use crate::failure::Result;
use crate::kafka::{Brokers, KafkaOutput};
use crate::mongo::{Deployment, warn_of_idle_includes};
use crate::pipeline::{LocalCheckpoint, Pipeline, Request, Standalone};
use crate::pool::{PoolDaemon, check_record_key, daemon_name};
use crate::runtime::{Shutdown, blocking, retrying};
use crate::sink::{Output, StdoutOutput};
use crate::source::live::{Choice, LiveConnector, reach};
use crate::state::Checkpoint;
use crate::status::StatusSources;
use crate::telemetry::Progress;

/// A daemon that has reached MongoDB and its output, and whose settings fit what it has found there.
pub struct Daemon {
    pub(super) settings: Arc<Settings>,
    deployment: Arc<Deployment>,
    connector: Arc<LiveConnector>,
    kafka: Option<Arc<Brokers>>,
    until: Option<Timestamp>,
    local: Arc<LocalCheckpoint>,
    progress: Arc<Progress>,
    pub(super) sources: Arc<StatusSources>,
}

impl Daemon {
    /// At first start, silence most likely means a wrong address. A stream that has run before waits out an outage.
    pub async fn connect(
        settings: Settings,
        local: LocalCheckpoint,
        progress: Arc<Progress>,
        sources: Arc<StatusSources>,
    ) -> Result<Self> {
        Self::reach(settings, Arc::new(local), progress, sources, true).await
    }

    /// The same daemon with other settings. It waits out no outage, and changes nothing until it is run.
    pub(super) async fn with_settings(&self, mut settings: Settings) -> Result<Self> {
        settings.until = self.until.map(Until::At);
        let (local, progress) = (Arc::clone(&self.local), Arc::clone(&self.progress));
        let connected = Self::reach(settings, local, progress, Arc::default(), false).await?;
        Ok(Self { sources: Arc::clone(&self.sources), ..connected })
    }

    /// It changes when the next session of this process begins to stream.
    pub(super) fn session_starts(&self) -> watch::Receiver<()> {
        self.progress.totals.session_starts.subscribe()
    }

    async fn reach(
        mut settings: Settings,
        local: Arc<LocalCheckpoint>,
        progress: Arc<Progress>,
        sources: Arc<StatusSources>,
        may_wait: bool,
    ) -> Result<Self> {
        let kafka_settings = settings.kafka.clone();
        let connect_kafka = || connect_kafka(kafka_settings.clone(), &progress);
        let mut waits = may_wait && local.load() != Ok(None);
        let has_read_shards = async || {
            let in_kafka = read_checkpoint(connect_kafka().await?).await?;
            Ok(Checkpoint::choose(local.load().ok().flatten(), in_kafka).is_some_and(|it| it.is_in_shards()))
        };
        let is_in_kafka =
            async || matches!(async { read_checkpoint(connect_kafka().await?).await }.await, Ok(Some(_)));
        let (deployment, choice) = match discover(&settings, waits, has_read_shards).await {
            // On a new host, only Kafka knows that the stream has run before.
            Err(outage) if outage.is_transient() && may_wait && is_in_kafka().await => {
                waits = true;
                discover(&settings, waits, has_read_shards).await?
            }
            discovered => discovered?,
        };
        sources.deployment.set(Arc::clone(&deployment));
        deployment.resolve_names(&mut settings, waits).await?;

        let until = match settings.until {
            Some(Until::Now) => {
                let topology = retrying(true, || deployment.topology()).await?;
                Some(retrying(true, || topology.fresh_last_write()).await?)
            }
            Some(Until::At(ts)) => Some(ts),
            None => None,
        };
        let kafka = retrying(waits, connect_kafka).await?;
        sources.kafka.set(kafka.clone());
        retrying(waits, || check_rules(&settings, &deployment, kafka.as_ref())).await?;
        let settings = Arc::new(settings);
        let connect = || LiveConnector::new(Arc::clone(&settings), Arc::clone(&deployment), choice.clone());
        let connector = Arc::new(retrying(waits, connect).await?);
        info!(code = %Code::SourceChosen, source = choice.kind.name(), reason = choice.reason.name(), "{choice}");
        sources.connector.set(Arc::clone(&connector));
        retrying(waits, || check_record_key(&settings, deployment.collections_sharded_beyond_id())).await?;
        warn_of_idle_includes(&deployment, &settings.decoder.filter).await;
        Ok(Self { settings, deployment, connector, kafka, until, local, progress, sources })
    }

    /// Returns at `--until`, on request, or with a failure that is not transient.
    pub(super) async fn run(&self, requests: mpsc::Receiver<Request>, shutdown: &Shutdown) -> Result<()> {
        self.sources.deployment.set(Arc::clone(&self.deployment));
        self.sources.connector.set(Arc::clone(&self.connector));
        self.sources.kafka.set(self.kafka.clone());
        let Some(kafka) = &self.kafka else { return self.run_alone(StdoutOutput, requests, shutdown).await };
        let Some(pool) = kafka.settings().pool else {
            let output = KafkaOutput::new(Arc::clone(kafka), Arc::clone(kafka.settings()));
            return self.run_alone(output, requests, shutdown).await;
        };
        let daemon = || PoolDaemon {
            name: daemon_name(),
            settings: Arc::clone(&self.settings),
            kafka_settings: Arc::clone(kafka.settings()),
            connector: Arc::clone(&self.connector),
            kafka: Arc::clone(kafka),
            local: Arc::clone(&self.local),
            progress: Arc::clone(&self.progress),
            tasks: Arc::clone(&self.sources.tasks),
        };
        run_in_pool(daemon, pool.weight, &self.sources, requests, shutdown).await
    }

    async fn run_alone(
        &self,
        output: impl Output,
        requests: mpsc::Receiver<Request>,
        shutdown: &Shutdown,
    ) -> Result<()> {
        let pipeline = Pipeline {
            settings: Arc::clone(&self.settings),
            connector: Arc::clone(&self.connector),
            output,
            coordinator: Standalone::new(requests),
            local: Arc::clone(&self.local),
            progress: Arc::clone(&self.progress),
            until: self.until,
        };
        self.sources.tasks.observe(None, Arc::clone(&self.progress), pipeline.run(shutdown)).await
    }
}

async fn discover(
    settings: &Settings,
    waits: bool,
    has_read_shards: impl AsyncFn() -> Result<bool> + Copy,
) -> Result<(Arc<Deployment>, Choice)> {
    let (deployment, choice) = retrying(waits, || reach(settings, has_read_shards)).await?;
    if !waits {
        retrying(false, || deployment.topology()).await?;
    }
    Ok((Arc::new(deployment), choice))
}

async fn read_checkpoint(kafka: Option<Arc<Brokers>>) -> Result<Option<Checkpoint>> {
    let Some(kafka) = kafka else { return Ok(None) };
    blocking(move || kafka.read_checkpoint()).await
}

/// `None` for stdout.
pub fn connect_kafka(
    settings: Option<KafkaSettings>,
    progress: &Progress,
) -> impl Future<Output = Result<Option<Arc<Brokers>>>> + use<> {
    let totals = Arc::clone(&progress.totals);
    blocking(move || settings.map(|settings| Brokers::connect(settings, totals)).transpose())
}
