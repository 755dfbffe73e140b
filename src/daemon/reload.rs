//! SIGHUP: reads the settings again, and goes on with them from a checkpoint.
//!
//! New settings get the checks of `optail check` while the stream still runs with the old ones. Only then does the stream stop at a
//! checkpoint, and start from it as after any restart. If that start fails, the old settings run again.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use tokio::signal::unix::Signal;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::{error, info, warn};

use super::connect::Daemon;
use crate::code::Code;
use crate::config::{Flags, GivenSettings, Settings};
use crate::failure::{Failure, Result};
use crate::pipeline::Request;
use crate::route::Duty;
use crate::runtime::{Shutdown, blocking};

const TIME_TO_CHECK: Duration = Duration::from_secs(60);
/// A standby begins no session, and must not go back to old settings at some failure days later.
const TIME_TO_START: Duration = Duration::from_secs(60);

pub struct Reloader {
    pub hangups: Signal,
    /// Gathers the flags, the variables and the file again. It blocks.
    pub gather: Arc<dyn Fn() -> Result<Flags> + Send + Sync>,
    /// Does what `optail check` does, and fails with its first failure.
    pub check: fn(Settings) -> LocalBoxFuture<'static, Result<()>>,
    pub set_log_level: Box<dyn Fn(tracing::Level)>,
}

/// One reading of the settings, and the daemon that runs with it.
struct Loaded {
    daemon: Daemon,
    given: GivenSettings,
}

impl Reloader {
    /// Returns at `--until`, on request, or with a failure that is not transient.
    pub async fn run(
        mut self,
        daemon: Daemon,
        given: GivenSettings,
        mut requests: mpsc::Receiver<Request>,
        shutdown: &Shutdown,
    ) -> Result<()> {
        let (mut current, mut previous) = (Loaded { daemon, given }, None);
        loop {
            let ended = self.run_until_reload(&current, &mut previous, &mut requests, shutdown).await;
            match (ended, previous.take()) {
                (Ok(Some(next)), _) => previous = Some(std::mem::replace(&mut current, next)),
                (Err(failure), Some(previous)) if !shutdown.is_requested() => {
                    report(&previous, &failure);
                    current = previous;
                }
                (ended, _) => return ended.map(drop),
            }
        }
    }

    /// Returns the next settings once the stream has stopped for them, or `None` if it has stopped for good. The `previous`
    /// ones are given up, with their connections, once the current ones have begun to stream.
    async fn run_until_reload(
        &mut self,
        current: &Loaded,
        previous: &mut Option<Loaded>,
        requests: &mut mpsc::Receiver<Request>,
        shutdown: &Shutdown,
    ) -> Result<Option<Loaded>> {
        let ((handle, own_shutdown), (sender, receiver)) = (Shutdown::on_request(), mpsc::channel(1));
        let (mut session_starts, mut next) = (current.daemon.session_starts(), None);
        let pass_on_requests = async {
            while let Some(request) = requests.recv().await {
                sender.send(request).await.ok();
            }
        };
        let release_previous = async {
            timeout(TIME_TO_START, session_starts.changed()).await.ok();
            *previous = None;
        };
        let reload = async {
            let Loaded { daemon, .. } = next.insert(self.next_settings(current).await);
            // What is given up may yet be written, between the next session's records. So the stream waits for its output,
            // however long, unless that has been moved.
            let [old, new] =
                [&current.daemon, daemon].map(|it| it.settings.kafka.as_ref().map(|it| &it.brokers));
            if old == new { handle.finish() } else { handle.finish_in_time().await }
        };
        let besides = async {
            tokio::join!(pass_on_requests, release_previous, reload, shutdown.pass_on_to(&handle));
            std::future::pending().await
        };
        let ended = tokio::select! {
            biased;
            ended = besides => ended,
            ended = current.daemon.run(receiver, &own_shutdown) => ended,
        };
        ended.map(|()| next.filter(|_| !shutdown.is_requested()))
    }

    /// Returns at the first SIGHUP that brings other settings, if they pass their checks.
    async fn next_settings(&mut self, current: &Loaded) -> Loaded {
        loop {
            self.hangups.recv().await;
            let too_slow = || {
                let cause = format!("they could not be checked in {} seconds", TIME_TO_CHECK.as_secs());
                Failure::transient(Code::CheckTimedOut, cause, "try them with `optail check`")
            };
            let loaded = timeout(TIME_TO_CHECK, self.load(current)).await.unwrap_or_else(|_| Err(too_slow()));
            current.daemon.sources.reload_failure.set(None);
            match loaded {
                Ok(Some(next)) => return next,
                Ok(None) => {}
                Err(failure) => report(current, &failure),
            }
        }
    }

    /// `None` if the stream need not stop for what has changed.
    async fn load(&self, current: &Loaded) -> Result<Option<Loaded>> {
        current.given.check_can_be_read_again()?;
        let gather = Arc::clone(&self.gather);
        let flags = blocking(move || gather()).await?;
        let (given, level) = (flags.given.clone(), flags.log_level);
        let (changed, mut daemon) = (current.given.changes_to(&given)?, None);
        if !changed.is_empty() {
            let for_check = flags.clone();
            (self.check)(blocking(move || Settings::new(for_check)).await?).await?;
            let settings = blocking(move || Settings::new(flags)).await?;
            let next = daemon.insert(current.daemon.with_settings(settings).await?);
            warn_of_removed_rules(&current.daemon.settings, &next.settings);
        }
        (self.set_log_level)(level.into());
        if changed.is_empty() {
            info!(code = %Code::SighupIgnored, "SIGHUP: the stream's settings are as they were, so it goes on as it is");
        } else {
            info!(code = %Code::SettingsReloaded, "SIGHUP: going on from the next checkpoint with the new {}", changed.join(", "));
        }
        Ok(daemon.map(|daemon| Loaded { daemon, given }))
    }
}

/// A file that is read while it is being written can lack its last rules, and yet be valid.
fn warn_of_removed_rules(old: &Settings, new: &Settings) {
    for rule in &old.rules.list {
        let is_kept =
            |duty| new.rules.list.iter().any(|it| it.collections == rule.collections && it.has(duty));
        if Duty::HIDING.into_iter().any(|duty| rule.has(duty) && !is_kept(duty)) {
            let pattern = rule.collections.as_str();
            warn!(code = %Code::RuleRemoved, pattern, "SIGHUP: the new settings lack a rule that hid data in {pattern:?}");
        }
    }
}

fn report(kept: &Loaded, Failure { code, cause, fix, .. }: &Failure) {
    let message = format!("the old settings stay, because the new ones failed ({code}): {cause}");
    error!(code = %Code::ReloadFailed, "{message}; {fix}");
    kept.daemon.sources.reload_failure.set(message);
}
