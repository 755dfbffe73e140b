//! The life of a stream: it connects once, and then makes one attempt after another.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;

use super::{Shutdown, SnapshotRequest, Stream, blocking, preflight};
use crate::admin::{Progress, meter};
use crate::checkpoint::Store;
use crate::config::{Settings, Until};
use crate::failure::{Result, Severity};
use crate::overview::{Duty, Overview};
use crate::retry::{Retries, retrying};
use crate::sink::{Output, Post};
use crate::source::{Deployment, warn_of_idle_includes};

/// An attempt that lasted this long, or delivered events, was healthy, so its failure starts a new series.
const HEALTHY_RUN: Duration = Duration::from_secs(60);

impl Stream {
    /// At first start, silence most likely means a wrong address. A stream that has run before waits out an outage.
    pub async fn connect(
        mut settings: Settings,
        store: Arc<Store>,
        progress: Arc<Progress>,
        overview: Arc<Overview>,
        requests: mpsc::Receiver<SnapshotRequest>,
    ) -> Result<Self> {
        let kafka = settings.kafka.clone();
        let reach_output = || {
            let (kafka, progress) = (kafka.clone(), Arc::clone(&progress));
            blocking(move || Output::reach(kafka, progress))
        };
        let mut patient = store.load(&settings.name) != Ok(None);
        let deployment = match discover(&settings, patient).await {
            // On a new host, only Kafka knows that the stream has run before.
            Err(outage) if outage.is_transient() && has_copy(reach_output().await).await => {
                patient = true;
                discover(&settings, patient).await?
            }
            discovered => discovered?,
        };
        overview.deployment.get_or_init(|| Arc::clone(&deployment));
        deployment.resolve_names(&mut settings, patient).await?;

        let until = match settings.until {
            Some(Until::Now) => {
                let topology = retrying(true, || deployment.topology()).await?;
                Some(retrying(true, || topology.fresh_last_write()).await?)
            }
            Some(Until::At(ts)) => Some(ts),
            None => None,
        };
        let output = retrying(patient, reach_output).await?;
        if let Output::Kafka(kafka) = &output {
            overview.kafka.get_or_init(|| Arc::clone(kafka));
        }
        retrying(patient, || preflight::check_rules(&settings, &deployment, &output)).await?;
        retrying(patient, || preflight::check_key(&settings, &deployment)).await?;
        warn_of_idle_includes(&deployment, &settings.decoder.filter).await;
        Ok(Self {
            output,
            settings: settings.into(),
            store,
            deployment,
            until,
            progress,
            overview,
            requests: requests.into(),
            post: None,
        })
    }

    /// One unit of this stream, in a pool.
    pub fn unit_at(&self, post: Post, requests: mpsc::Receiver<SnapshotRequest>) -> Self {
        Self {
            settings: Arc::clone(&self.settings),
            store: Arc::clone(&self.store),
            deployment: Arc::clone(&self.deployment),
            output: self.output.clone(),
            until: None,
            progress: Arc::new(self.progress.of_a_unit()),
            overview: Arc::clone(&self.overview),
            requests: requests.into(),
            post: Some(post),
        }
    }

    /// Returns at `--until`, on request, or with a failure that will not pass.
    pub async fn run(self: &Arc<Self>, shutdown: &Shutdown) -> Result<()> {
        let shard = self.post.as_ref().and_then(|post| post.shard.clone());
        let _listed = self.overview.take_on(Duty { shard, progress: Arc::clone(&self.progress) });
        tokio::select! {
            ended = self.keep_trying(shutdown) => ended,
            never = meter::show_snapshots(&self.progress, self.settings.kafka.is_none()) => match never {},
        }
    }

    async fn keep_trying(self: &Arc<Self>, shutdown: &Shutdown) -> Result<()> {
        let mut retries = Retries::default();
        loop {
            let (began, delivered) = (Instant::now(), self.progress.delivered.get());
            match self.attempt(shutdown).await {
                // Its pool stops it as soon as that hears of the final checkpoint.
                Err(_) if self.progress.checkpoint().is_some_and(|it| it.is_retired()) => {
                    shutdown.unless_requested(std::future::pending::<()>()).await;
                    return Ok(());
                }
                Err(failure) if failure.severity == Severity::Routine => {}
                Err(failure) if failure.is_transient() => {
                    self.progress.note_retry(&failure.cause);
                    if began.elapsed() >= HEALTHY_RUN || self.progress.delivered.get() > delivered {
                        retries = Retries::default();
                    }
                    if shutdown.unless_requested(retries.pause_after(&failure)).await.is_none() {
                        return Ok(());
                    }
                }
                ended => return ended,
            }
        }
    }
}

async fn discover(settings: &Settings, patient: bool) -> Result<Arc<Deployment>> {
    let deployment = retrying(patient, || Deployment::discover(&settings.login)).await?;
    if !patient {
        retrying(false, || deployment.topology()).await?;
    }
    Ok(Arc::new(deployment))
}

async fn has_copy(output: Result<Output>) -> bool {
    let Ok(Output::Kafka(kafka)) = output else { return false };
    blocking(move || kafka.read_copy()).await.is_ok_and(|copy| copy.is_some())
}
