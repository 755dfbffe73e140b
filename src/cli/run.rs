//! `optail run` and `optail drain`.

use std::sync::Arc;
use std::time::Duration;

use tracing::info;

use crate::admin::Progress;
use crate::checkpoint::Store;
use crate::config::Settings;
use crate::failure::Result;
use crate::overview::Overview;
use crate::pipeline::{Shutdown, Stream};
use crate::sink::Output;
use crate::status::{Monitor, http};
use crate::{control, pool};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(60);

pub async fn run(settings: Settings) -> Result<()> {
    let (stopper, shutdown) = Shutdown::on_signals()?;
    let store = Store::open(&settings.state_dir)?;
    let progress = Arc::new(Progress::default());
    progress.set_checkpoint(store.load(&settings.name)?);
    let overview = Arc::new(Overview::default());
    let monitor = Monitor::start(&settings, &progress, &overview);
    if let Some(address) = &settings.http {
        http::serve(address, monitor.clone()).await?;
    }
    let requests =
        control::serve(&settings.state_dir, &settings.name, &progress, monitor, move || stopper.finish());

    let connecting = Stream::connect(settings, store, Arc::clone(&progress), overview, requests);
    let Some(stream) = shutdown.unless_requested(connecting).await.transpose()?.map(Arc::new) else {
        return Ok(());
    };
    tokio::spawn(log_progress(Arc::clone(&progress)));
    match (&stream.output, stream.settings.kafka.as_ref().and_then(|kafka| kafka.pool)) {
        (Output::Kafka(kafka), Some(pool)) => {
            pool::serve(Arc::clone(&stream), Arc::clone(kafka), pool.weight, &shutdown).await?
        }
        _ => stream.run(&shutdown).await?,
    }
    info!("stopped; {progress}");
    Ok(())
}

pub async fn drain(settings: &Settings) -> Result<()> {
    control::drain(&settings.state_dir)
        .await
        .map_err(|error| control::unanswered(&settings.state_dir, &error))?;
    info!("the daemon has stopped");
    Ok(())
}

async fn log_progress(progress: Arc<Progress>) {
    let mut reported = 0;
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        if std::mem::replace(&mut reported, progress.totals.events.get()) != reported {
            info!("{progress}");
        }
    }
}
