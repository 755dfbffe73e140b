//! Work that must not hold up the thread that starts it. A panic there is a panic here.

use std::sync::{Mutex, MutexGuard, PoisonError};

use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::task::{JoinError, JoinHandle};
use tracing::{Instrument, Span};

/// Starts a blocking call at once.
pub fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = T> {
    let span = Span::current();
    let thread = tokio::task::spawn_blocking(move || span.in_scope(work));
    async { outcome_of(thread.await).await }
}

/// Starts a future that keeps a thread busy, such as a pipeline or a sink writer, on a thread of its own.
///
/// A runtime with a single thread is the simulator's, where the future becomes a local task instead.
pub fn on_own_thread<T, F>(work: impl FnOnce() -> F + Send + 'static) -> JoinHandle<T>
where
    T: Send + 'static,
    F: Future<Output = T> + 'static,
{
    let (runtime, span) = (Handle::current(), Span::current());
    match runtime.runtime_flavor() {
        RuntimeFlavor::CurrentThread => tokio::task::spawn_local(work().instrument(span)),
        _ => tokio::task::spawn_blocking(move || runtime.block_on(work().instrument(span))),
    }
}

/// Gives a thread of [`on_own_thread`] a name for as long as it runs `work`, so that `top` and `perf` tell the stages apart.
pub async fn named<T>(name: &str, work: impl Future<Output = T>) -> T {
    set_thread_name(name);
    let outcome = work.await;
    set_thread_name(std::thread::current().name().unwrap_or_default());
    outcome
}

fn set_thread_name(_name: &str) {
    #[cfg(target_os = "linux")]
    drop(std::ffi::CString::new(_name).map(|name| nix::sys::prctl::set_name(&name)));
}

/// A task is cancelled only when the runtime shuts down, and then nobody needs its outcome.
pub async fn outcome_of<T>(joined: Result<T, JoinError>) -> T {
    match joined.map_err(JoinError::try_into_panic) {
        Ok(outcome) => outcome,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => std::future::pending().await,
    }
}

/// Locks a mutex even if a thread has panicked with it, so that the first panic is the one that is reported.
pub fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
