//! Blocking on futures and on conditions.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::runtime::Runtime;

/// Generous, because many servers share few cores. Only a failure waits this long.
pub(crate) const DEADLINE: Duration = Duration::from_secs(180);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().expect("threads can be started"));

pub trait Wait: IntoFuture + Sized {
    /// Blocks this thread until the future is done.
    fn wait(self) -> Self::Output {
        RUNTIME.block_on(async { self.await })
    }
}

impl<F: IntoFuture> Wait for F {}

/// Polls until `probe` finds something. An error from it ends the wait at once.
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let started = Instant::now();
    loop {
        if let Some(found) = probe()? {
            return Ok(found);
        }
        if started.elapsed() > DEADLINE {
            bail!("waited {DEADLINE:?} in vain for {what}");
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_for(what, || Ok(holds()?.then_some(())))
}
