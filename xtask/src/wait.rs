//! Blocking on futures and on conditions.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use tokio::runtime::Runtime;

/// Generous, because many servers share few cores. Only a failure waits this long.
pub(crate) const DEADLINE: Duration = Duration::from_secs(180);
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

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
        // A probe may start a process or read a whole file, on the cores that the servers need. So pauses grow, and
        // add at most a twentieth to a long wait.
        std::thread::sleep((started.elapsed() / 20).clamp(SHORTEST_PAUSE, LONGEST_PAUSE));
    }
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    wait_for(what, || Ok(holds()?.then_some(())))
}
