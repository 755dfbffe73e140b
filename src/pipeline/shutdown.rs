use std::time::Duration;

use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;
use tracing::info;

use crate::code::Code;
use crate::failure::{Failure, Result};

/// Within the 30 seconds that Kubernetes allows by default.
const GRACE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Running,
    Finishing,
    OutOfPatience,
}

/// SIGTERM or Ctrl-C finishes what is in flight. A second one, or an output that stays blocked, cuts that short.
/// SIGHUP stops nothing.
pub struct Shutdown(watch::Receiver<Stage>);

/// Asks for what the signals ask for.
#[derive(Clone)]
pub struct Stopper(watch::Sender<Stage>);

impl Stopper {
    pub fn finish(&self) {
        self.0.send_modify(|stage| *stage = Stage::Finishing.max(*stage));
    }

    pub fn cut_short(&self) {
        self.0.send_replace(Stage::OutOfPatience);
    }
}

impl Shutdown {
    pub fn on_request() -> (Stopper, Self) {
        let (stage, receiver) = watch::channel(Stage::Running);
        (Stopper(stage), Self(receiver))
    }

    pub fn on_signals() -> Result<(Stopper, Self)> {
        let listen = |kind| {
            signal(kind).map_err(|error| {
                Failure::fatal(
                    Code::StartupFailed,
                    format!("cannot listen for signals: {error}"),
                    "try again",
                )
            })
        };
        let (mut terminate, mut interrupt) =
            (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
        let mut hangup = listen(SignalKind::hangup())?;
        // Log rotation and `systemctl reload` send it, and so does a terminal that closes. If the events went to that
        // terminal, the next write fails and stops the daemon before the checkpoint moves.
        tokio::spawn(async move {
            while hangup.recv().await.is_some() {
                info!(
                    code = %Code::SighupIgnored,
                    "SIGHUP is ignored: settings are read only at start, and SIGTERM stops the daemon"
                );
            }
        });
        let (stopper, shutdown) = Self::on_request();
        let (stages, own) = (stopper.clone(), Self(shutdown.0.clone()));
        tokio::spawn(async move {
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {}, () = own.reached(Stage::Finishing) => {} }
            info!(code = %Code::Stopping, "stopping: finishing what is in flight");
            stages.finish();
            tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {}, () = tokio::time::sleep(GRACE) => {} }
            stages.cut_short();
        });
        Ok((stopper, shutdown))
    }

    /// Runs `work` unless, or until, a stop is requested.
    pub async fn unless_requested<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.reached(Stage::Finishing) => None,
            outcome = work => Some(outcome),
        }
    }

    pub async fn out_of_patience(&self) {
        self.reached(Stage::OutOfPatience).await;
    }

    async fn reached(&self, stage: Stage) {
        drop(self.0.clone().wait_for(|&current| current >= stage).await);
    }
}
