//! A daemon's way into a pool whose filters and rules differ from its own, as they do in a rolling restart.
//!
//! Invariant: all members of the group have the same settings. A daemon with other ones stays outside until the group is
//! empty, and then stores its own. So the stream changes once, at a checkpoint, and a daemon that was started with the
//! wrong file takes no work from those that have the right one.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};
use tracing::warn;

use crate::code::Code;
use crate::failure::{Failure, Result};
use crate::kafka::Brokers;
use crate::pipeline::Request;
use crate::pool::{PoolDaemon, PoolMember};
use crate::runtime::{LogThrottle, Shutdown};
use crate::source::live::LiveConnector;
use crate::status::StatusSources;

/// The stream stands still for up to this long after the last daemon with the old settings has left.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Returns on request, or with a failure that is not transient.
pub async fn run_in_pool(
    daemon: impl Fn() -> PoolDaemon<LiveConnector, Arc<Brokers>>,
    weight: u8,
    sources: &StatusSources,
    mut requests: mpsc::Receiver<Request>,
    shutdown: &Shutdown,
) -> Result<()> {
    let mut throttle = LogThrottle::default();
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
        let Failure { code, cause, fix, .. } = match outcome {
            Err(failure) if failure.code == Code::PoolSettingsPending => failure,
            ended => return ended,
        };
        if throttle.is_due() {
            warn!(code = %code, "{cause}; {fix}");
        }
        sources.awaited_settings.set(cause.clone());
        let next_try = Instant::now() + POLL_INTERVAL;
        let refuse_requests = async {
            while let Some(request) = requests.recv().await {
                request.answer(Err(Failure::fatal(code, &cause, "ask a daemon that is in the pool")));
            }
            std::future::pending::<()>().await
        };
        shutdown.unless_requested(timeout_at(next_try, refuse_requests)).await;
    }
}
