//! A daemon's way into a pool whose filters and rules differ from its own, as they do in a rolling restart.
//!
//! Invariant: all members of the group have the same settings. A daemon with other ones stays outside until the group has
//! been empty for a while, and then stores its own. So the stream changes once, at a checkpoint, and a daemon that was
//! started with the wrong file takes no work from those that have the right one.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};
use tracing::warn;

use crate::code::Code;
use crate::config::PoolSettings;
use crate::failure::{Failure, Result};
use crate::kafka::Brokers;
use crate::pipeline::Request;
use crate::pool::{PoolDaemon, PoolMember};
use crate::runtime::{LogThrottle, Shutdown, blocking};
use crate::source::live::LiveConnector;
use crate::status::StatusSources;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A pool's only daemon leaves the group to reload or restart, and must find its pool as it left it.
const TIME_EMPTY: Duration = Duration::from_secs(10);

type LiveDaemon = PoolDaemon<LiveConnector, Arc<Brokers>>;

/// Returns on request, or with a failure that is not transient.
pub async fn run_in_pool(
    daemon: impl Fn() -> LiveDaemon,
    weight: u8,
    sources: &StatusSources,
    mut requests: mpsc::Receiver<Request>,
    shutdown: &Shutdown,
) -> Result<()> {
    loop {
        let outcome = match shutdown.unless_requested(PoolMember::enter(daemon())).await {
            None => return Ok(()),
            Some(Err(failure)) => Err(failure),
            Some(Ok(member)) => {
                sources.awaited_settings.set(None);
                sources.watcher.set(member.watcher().clone());
                member.run(weight, &mut requests, shutdown).await
            }
        };
        sources.watcher.set(None);
        let pending = match outcome {
            Err(failure) if failure.code == Code::PoolSettingsPending => failure,
            ended => return ended,
        };
        sources.awaited_settings.set(pending.cause.clone());
        let refuse_requests = async {
            while let Some(request) = requests.recv().await {
                request.answer(Err(Failure::fatal(
                    pending.code,
                    &pending.cause,
                    "ask a daemon that is in the pool",
                )));
            }
            std::future::pending().await
        };
        tokio::select! {
            biased;
            () = shutdown.requested() => return Ok(()),
            () = await_turn(daemon(), &pending) => {}
            () = refuse_requests => {}
        }
    }
}

/// Returns once the pool has this daemon's settings, or has been without members for long enough.
async fn await_turn(daemon: LiveDaemon, Failure { code, cause, fix, .. }: &Failure) {
    let (mut throttle, mut empty_since) = (LogThrottle::default(), None::<Instant>);
    while empty_since.is_none_or(|since| since.elapsed() < TIME_EMPTY) {
        if throttle.is_due() {
            warn!(code = %code, "{cause}; {fix}");
        }
        sleep(POLL_INTERVAL).await;
        let (kafka, settings) = (Arc::clone(&daemon.kafka), PoolSettings::of(&daemon.settings));
        empty_since = match blocking(move || kafka.matching_pool_settings(&settings)).await {
            Ok(None) => empty_since.or(Some(Instant::now())),
            Err(failure) if failure.is_transient() => None,
            // Entering reports a failure that lasts.
            Ok(Some(_)) | Err(_) => return,
        };
    }
}
