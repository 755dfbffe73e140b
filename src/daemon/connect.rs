use std::sync::Arc;

use tokio::sync::mpsc;
use tracing::info;

use super::preflight::check_rules;
use crate::code::Code;
use crate::config::{KafkaSettings, Settings, Until};
use crate::event::Timestamp;
use crate::failure::Result;
use crate::kafka::{Brokers, KafkaOutput};
use crate::mongo::{Deployment, warn_of_idle_includes};
use crate::pipeline::{LocalCheckpoint, Pipeline, Request, Standalone};
use crate::pool::{PoolDaemon, PoolMember, check_record_key, daemon_name};
use crate::runtime::{Shutdown, blocking, retrying};
use crate::sink::{Output, StdoutOutput};
use crate::source::live::{Choice, LiveConnector, reach};
use crate::state::Checkpoint;
use crate::status::StatusSources;
use crate::telemetry::Progress;

/// A daemon that has reached MongoDB and its output, and whose settings fit what it has found there.
pub struct Daemon {
    settings: Arc<Settings>,
    connector: Arc<LiveConnector>,
    kafka: Option<Arc<Brokers>>,
    until: Option<Timestamp>,
    local: Arc<LocalCheckpoint>,
    progress: Arc<Progress>,
    sources: Arc<StatusSources>,
}

impl Daemon {
    /// At first start, silence most likely means a wrong address. A stream that has run before waits out an outage.
    pub async fn connect(
        mut settings: Settings,
        local: LocalCheckpoint,
        progress: Arc<Progress>,
        sources: Arc<StatusSources>,
    ) -> Result<Self> {
        let kafka_settings = settings.kafka.clone();
        let connect_kafka = || connect_kafka(kafka_settings.clone(), &progress);
        let mut has_run = local.load() != Ok(None);
        let has_read_shards = async || {
            let in_kafka = read_checkpoint(connect_kafka().await?).await?;
            Ok(Checkpoint::choose(local.load().ok().flatten(), in_kafka).is_some_and(|it| it.is_in_shards()))
        };
        let is_in_kafka =
            async || matches!(async { read_checkpoint(connect_kafka().await?).await }.await, Ok(Some(_)));
        let (deployment, choice) = match discover(&settings, has_run, has_read_shards).await {
            // On a new host, only Kafka knows that the stream has run before.
            Err(outage) if outage.is_transient() && is_in_kafka().await => {
                has_run = true;
                discover(&settings, has_run, has_read_shards).await?
            }
            discovered => discovered?,
        };
        sources.deployment.get_or_init(|| Arc::clone(&deployment));
        deployment.resolve_names(&mut settings, has_run).await?;

        let until = match settings.until {
            Some(Until::Now) => {
                let topology = retrying(true, || deployment.topology()).await?;
                Some(retrying(true, || topology.fresh_last_write()).await?)
            }
            Some(Until::At(ts)) => Some(ts),
            None => None,
        };
        let kafka = retrying(has_run, connect_kafka).await?;
        if let Some(kafka) = &kafka {
            sources.kafka.get_or_init(|| Arc::clone(kafka));
        }
        retrying(has_run, || check_rules(&settings, &deployment, kafka.as_ref())).await?;
        let settings = Arc::new(settings);
        let connect = || LiveConnector::new(Arc::clone(&settings), Arc::clone(&deployment), choice.clone());
        let connector = Arc::new(retrying(has_run, connect).await?);
        info!(code = %Code::SourceChosen, source = choice.kind.name(), reason = choice.reason.name(), "{choice}");
        sources.connector.get_or_init(|| Arc::clone(&connector));
        retrying(has_run, || check_record_key(&settings, deployment.collections_sharded_beyond_id())).await?;
        warn_of_idle_includes(&deployment, &settings.decoder.filter).await;
        Ok(Self { settings, connector, kafka, until, local: Arc::new(local), progress, sources })
    }

    /// Returns at `--until`, on request, or with a failure that is not transient.
    pub async fn run(self, requests: mpsc::Receiver<Request>, shutdown: &Shutdown) -> Result<()> {
        let Some(kafka) = self.kafka.clone() else {
            return self.run_alone(StdoutOutput, requests, shutdown).await;
        };
        let kafka_settings = Arc::clone(kafka.settings());
        let Some(pool) = kafka_settings.pool else {
            return self.run_alone(KafkaOutput::new(kafka, kafka_settings), requests, shutdown).await;
        };
        let Self { settings, connector, local, progress, sources, .. } = self;
        let (name, tasks) = (daemon_name(), Arc::clone(&sources.tasks));
        let daemon = PoolDaemon { name, settings, kafka_settings, connector, kafka, local, progress, tasks };
        let Some(member) = shutdown.unless_requested(PoolMember::enter(daemon)).await.transpose()? else {
            return Ok(());
        };
        sources.watcher.get_or_init(|| member.watcher().clone());
        member.run(pool.weight, requests, shutdown).await
    }

    async fn run_alone(
        self,
        output: impl Output,
        requests: mpsc::Receiver<Request>,
        shutdown: &Shutdown,
    ) -> Result<()> {
        let Self { settings, connector, until, local, progress, sources, .. } = self;
        let coordinator = Standalone::new(requests);
        let pipeline = Pipeline {
            settings,
            connector,
            output,
            coordinator,
            local,
            progress: Arc::clone(&progress),
            until,
        };
        sources.tasks.observe(None, progress, pipeline.run(shutdown)).await
    }
}

async fn discover(
    settings: &Settings,
    has_run: bool,
    has_read_shards: impl AsyncFn() -> Result<bool> + Copy,
) -> Result<(Arc<Deployment>, Choice)> {
    let (deployment, choice) = retrying(has_run, || reach(settings, has_read_shards)).await?;
    if !has_run {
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
