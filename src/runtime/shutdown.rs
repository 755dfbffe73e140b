use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::watch;
use tracing::info;

use crate::code::Code;
use crate::failure::{Failure, Result};

/// How long a stop may take. It is within the 30 seconds that Kubernetes allows by default.
const GRACE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Running,
    Finishing,
    Aborted,
}

/// SIGTERM or Ctrl-C finishes what is in flight. A second signal, or an output that stays blocked, aborts instead.
pub struct Shutdown(watch::Receiver<Stage>);

/// Requests a shutdown as a signal does.
#[derive(Clone)]
pub struct ShutdownHandle(watch::Sender<Stage>);

impl ShutdownHandle {
    pub fn finish(&self) {
        self.0.send_modify(|stage| *stage = Stage::Finishing.max(*stage));
    }

    /// Also aborts, if the stop takes as long as one by a signal may.
    pub async fn finish_in_time(&self) {
        self.finish();
        tokio::time::sleep(GRACE).await;
        self.abort();
    }

    pub fn abort(&self) {
        self.0.send_replace(Stage::Aborted);
    }
}

impl Shutdown {
    pub fn on_request() -> (ShutdownHandle, Self) {
        let (stage, receiver) = watch::channel(Stage::Running);
        (ShutdownHandle(stage), Self(receiver))
    }

    pub fn on_signals() -> Result<(ShutdownHandle, Self)> {
        let (mut terminate, mut interrupt) =
            (listen_for(SignalKind::terminate())?, listen_for(SignalKind::interrupt())?);
        let (handle, shutdown) = Self::on_request();
        let (stages, own) = (handle.clone(), Self(shutdown.0.clone()));
        tokio::spawn(async move {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {}, () = own.reached(Stage::Finishing) => {} }
            info!(code = %Code::Stopping, "stopping: finishing what is in flight");
            stages.finish();
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {}, () = tokio::time::sleep(GRACE) => {} }
            stages.abort();
        });
        Ok((handle, shutdown))
    }

    /// Runs `work` unless, or until, a stop is requested.
    pub async fn unless_requested<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.reached(Stage::Finishing) => None,
            outcome = work => Some(outcome),
        }
    }

    pub async fn requested(&self) {
        self.reached(Stage::Finishing).await;
    }

    pub fn is_requested(&self) -> bool {
        *self.0.borrow() >= Stage::Finishing
    }

    /// Has another shutdown go through each stage with this one.
    pub async fn pass_on_to(&self, other: &ShutdownHandle) {
        self.requested().await;
        other.finish();
        self.aborted().await;
        other.abort();
    }

    pub async fn aborted(&self) {
        self.reached(Stage::Aborted).await;
    }

    async fn reached(&self, stage: Stage) {
        drop(self.0.clone().wait_for(|&current| current >= stage).await);
    }
}

/// From now on the signal no longer ends the process.
pub fn listen_for(kind: SignalKind) -> Result<Signal> {
    signal(kind).map_err(|error| {
        Failure::fatal(Code::StartupFailed, format!("cannot listen for signals: {error}"), "try again")
    })
}
