//! `optail run` and `optail drain`.

use std::sync::Arc;
use std::time::Duration;

use clap::ArgMatches;
use tokio::signal::unix::SignalKind;
use tracing::{info, warn};

use super::logging::LogLevelHandle;
use crate::code::Code;
use crate::config::{self, GivenSettings, Settings};
use crate::control;
use crate::daemon::{Daemon, Reloader};
use crate::failure::{Failure, Result, Severity};
use crate::pipeline::LocalCheckpoint;
use crate::runtime::{Shutdown, blocking, listen_for};
use crate::status::{StatusMonitor, StatusSources, http};
use crate::store::{CheckpointStore, StateDirectory};
use crate::telemetry::{Progress, RunningTasks};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(60);
/// The most that a power cut, or a corrupt database, sets the checkpoint in the state directory back.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(
    settings: Settings,
    given: GivenSettings,
    command_line: ArgMatches,
    log_level: LogLevelHandle,
) -> Result<()> {
    let (shutdown_handle, shutdown) = Shutdown::on_signals()?;
    let reloader = Reloader {
        // Log rotation sends it too, and so does a terminal that closes. If the events went to that terminal, the next write
        // fails and stops the daemon before the checkpoint moves.
        hangups: listen_for(SignalKind::hangup())?,
        gather: Arc::new(move || config::gather(&command_line, |key| std::env::var_os(key))),
        check: |settings| Box::pin(super::check::before_reload(settings)),
        set_log_level: log_level,
    };
    let store = Arc::new(StateDirectory::open(&settings.state_dir)?);
    // Panics end the process only from here on, because opening the store catches sled's panic at a corrupt database
    // and recovers.
    let _exit_on_panic = super::logging::exit_on_panic();
    let progress = Arc::new(Progress::default());
    match store.load(&settings.name) {
        // The checkpoint in Kafka may be intact.
        Err(failure) if failure.severity == Severity::Corrupt && settings.kafka.is_some() => {}
        loaded => progress.set_checkpoint(loaded?),
    }
    let sources = Arc::new(StatusSources::new(RunningTasks::showing_snapshots(settings.framing())));
    let monitor = StatusMonitor::start(&settings, &progress, &sources);
    if let Some(address) = &settings.http {
        http::serve(address, monitor.clone()).await?;
    }
    let requests = control::serve(&settings.state_dir, &settings.name, &progress, monitor, move || {
        shutdown_handle.finish()
    });

    let streaming = async {
        let local = LocalCheckpoint::new(store.clone(), &settings.name);
        let connecting = Daemon::connect(settings, local, Arc::clone(&progress), sources);
        let Some(daemon) = shutdown.unless_requested(connecting).await.transpose()? else { return Ok(()) };
        tokio::spawn(log_progress(Arc::clone(&progress)));
        reloader
            .run(daemon, given, requests, &shutdown)
            .await
            .inspect(|()| info!(code = %Code::Stopped, "stopped; {progress}"))
    };
    let ended = tokio::select! {
        ended = streaming => ended,
        failure = keep_syncing(&store) => Err(failure),
    };
    let synced = store.sync();
    if let (Err(_), Some(global)) = (&synced, progress.checkpoint().and_then(|it| it.global_position())) {
        warn!(
            code = %Code::CheckpointNotSaved,
            "the checkpoint may be lost; `optail checkpoint set {}` restores its position",
            global.argument()
        );
    }
    ended.and(synced)
}

async fn keep_syncing(store: &Arc<StateDirectory>) -> Failure {
    loop {
        tokio::time::sleep(SYNC_INTERVAL).await;
        let store = Arc::clone(store);
        if let Err(failure) = blocking(move || store.sync()).await {
            return failure;
        }
    }
}

pub async fn drain(settings: &Settings) -> Result<()> {
    control::drain(&settings.state_dir)
        .await
        .map_err(|error| control::unanswered(&settings.state_dir, &error))?;
    info!(code = %Code::Stopped, "the daemon has stopped");
    Ok(())
}

async fn log_progress(progress: Arc<Progress>) {
    let mut reported = 0;
    loop {
        tokio::time::sleep(PROGRESS_INTERVAL).await;
        if std::mem::replace(&mut reported, progress.totals.events.get()) != reported {
            info!(code = %Code::StreamProgress, "{progress}");
        }
    }
}
