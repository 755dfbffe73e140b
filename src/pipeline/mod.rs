//! One stream, wired together: tail, decode, format, queue, sink, checkpoint.
//!
//! Starting and recovering are one path. Whatever fails in a way that may pass, the whole pipeline is dropped and
//! built again from the durable checkpoint, so no progress held only in memory can hide a gap.

mod attempt;
mod copier;
mod deliver;
mod encode;
mod follow;
mod images;
mod membership;
mod outlet;
mod preflight;
mod queue;
mod read;
mod recovery;
mod replay;
mod routes;
mod shutdown;
mod stop;

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::mpsc;
use tracing::info;

use self::attempt::Stream;
pub use self::replay::replay;
use self::shutdown::Shutdown;
use crate::admin::control::{self, SnapshotRequest};
use crate::admin::{Progress, meter};
use crate::checkpoint::Store;
use crate::config::{Settings, Until};
use crate::failure::{Result, Severity};
use crate::retry::{Retries, retrying};
use crate::sink::Output;
use crate::source::Deployment;

const PROGRESS_INTERVAL: Duration = Duration::from_secs(60);

/// An attempt that lasted this long, or delivered events, was healthy, so its failure starts a new series.
const HEALTHY_RUN: Duration = Duration::from_secs(60);

pub async fn run(settings: Settings) -> Result<()> {
    let shutdown = Shutdown::on_signals()?;
    let store = Store::open(&settings.state_dir)?;
    let progress = Arc::new(Progress::default());
    progress.set_checkpoint(store.load(&settings.name)?);
    let requests = control::serve(&settings.state_dir, &settings.name, &progress);

    let Some(stream) =
        shutdown.unless_requested(connect(settings, store, &progress, requests)).await.transpose()?
    else {
        return Ok(());
    };
    tokio::spawn(log_progress(Arc::clone(&progress)));
    tokio::spawn(meter::show_snapshots(Arc::clone(&progress), stream.settings.kafka.is_none()));
    let stream = Arc::new(stream);
    let mut retries = Retries::default();
    loop {
        let (began, delivered) = (Instant::now(), progress.events.get());
        match stream.attempt(&shutdown).await {
            Ok(()) => break,
            Err(failure) if failure.severity == Severity::Routine => {}
            Err(failure) if failure.may_pass() => {
                if began.elapsed() >= HEALTHY_RUN || progress.events.get() > delivered {
                    retries = Retries::default();
                }
                if shutdown.unless_requested(retries.pause_after(&failure)).await.is_none() {
                    break;
                }
            }
            Err(failure) => return Err(failure),
        }
    }
    info!("stopped; {progress}");
    Ok(())
}

/// At first start, silence most likely means a wrong address. A stream that has run before waits out an outage.
async fn connect(
    settings: Settings,
    store: Store,
    progress: &Arc<Progress>,
    requests: mpsc::Receiver<SnapshotRequest>,
) -> Result<Stream> {
    let patient = progress.checkpoint().is_some();
    let deployment = retrying(patient, || Deployment::discover(&settings.login)).await?;
    if !patient {
        retrying(false, || deployment.topology()).await?;
    }

    let until = match settings.until {
        Some(Until::Now) => {
            let topology = retrying(true, || deployment.topology()).await?;
            Some(retrying(true, || topology.fresh_last_write()).await?)
        }
        Some(Until::At(ts)) => Some(ts),
        None => None,
    };
    let output = retrying(patient, || {
        let (kafka, progress) = (settings.kafka.clone(), Arc::clone(progress));
        blocking(move || Output::reach(kafka, progress))
    });
    let output = output.await?;
    retrying(patient, || preflight::check_rules(&settings, &deployment, &output)).await?;
    Ok(Stream {
        output,
        settings,
        store,
        deployment,
        until,
        progress: Arc::clone(progress),
        requests: requests.into(),
    })
}

/// Starts `work` on a thread of its own at once. A panic there is a panic here.
pub fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = T> {
    let thread = tokio::task::spawn_blocking(work);
    async { thread.await.unwrap_or_else(|ended| std::panic::resume_unwind(ended.into_panic())) }
}

async fn log_progress(progress: Arc<Progress>) {
    let mut reported = 0;
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        if std::mem::replace(&mut reported, progress.events.get()) != reported {
            info!("{progress}");
        }
    }
}
