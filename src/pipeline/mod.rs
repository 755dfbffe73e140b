//! One stream, wired together: tail, decode, format, queue, sink, checkpoint.
//!
//! Starting and recovering are one path. Whatever fails in a way that may pass, the whole pipeline is dropped and
//! built again from the durable checkpoint, so no progress held only in memory can hide a gap.

mod attempt;
mod copier;
mod deliver;
mod encode;
mod follow;
mod handover;
mod images;
mod membership;
mod outlet;
mod preflight;
mod queue;
mod read;
mod recovery;
mod replay;
mod routes;
mod run;
mod scope_change;
mod shutdown;
mod stop;
mod waves;

pub use self::attempt::{SnapshotRequest, Stream};
pub use self::copier::{Effort, Pace, vet_request};
pub use self::preflight::{check_key, check_rules};
pub use self::replay::replay;
pub use self::routes::{Route, Routes};
pub use self::scope_change::{checkpoint_to_resume, fresh_start, scope_of};
pub use self::shutdown::{Shutdown, Stopper};

/// Starts `work` on a thread of its own at once. A panic there is a panic here.
pub fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = T> {
    let span = tracing::Span::current();
    let thread = tokio::task::spawn_blocking(move || span.in_scope(work));
    async { thread.await.unwrap_or_else(|ended| std::panic::resume_unwind(ended.into_panic())) }
}
