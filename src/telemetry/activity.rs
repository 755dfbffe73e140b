//! What the pipeline tells the status about itself: once for each session or batch, and never for each event.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use crate::runtime::Faults;

/// A session that has streamed for this long has recovered from the last session's failure, even if it has had nothing
/// to commit.
const RECOVERY: Duration = Duration::from_secs(15);

/// The activity of the whole stream, or of one task.
#[derive(Default)]
pub struct Activity {
    state: Mutex<State>,
    pub faults: Faults,
}

#[derive(Default)]
struct State {
    has_streamed: bool,
    /// Why the last session ended. It is cleared when the checkpoint moves again.
    failure: Option<String>,
    streaming_since: Option<Instant>,
    moved_at: Option<Instant>,
    in_output_since: Option<Instant>,
}

impl Activity {
    pub fn note_streaming(&self) {
        let mut state = self.state();
        (state.has_streamed, state.streaming_since) = (true, Some(Instant::now()));
    }

    pub fn has_streamed(&self) -> bool {
        self.state().has_streamed
    }

    pub fn note_failure(&self, cause: &str) {
        let mut state = self.state();
        (state.failure, state.streaming_since) = (Some(cause.to_owned()), None);
    }

    pub fn note_movement(&self) {
        let mut state = self.state();
        (state.moved_at, state.failure) = (Some(Instant::now()), None);
    }

    /// The pipeline counts as waiting for its output until the result is dropped.
    pub fn wait_for_output(&self) -> impl Drop {
        self.state().in_output_since = Some(Instant::now());
        OutputWait(self)
    }

    /// The failure that is being retried, by a new session or within one.
    pub fn failure(&self) -> Option<String> {
        let state = self.state();
        let is_recovered = state.streaming_since.is_some_and(|since| since.elapsed() >= RECOVERY);
        self.faults.oldest().or_else(|| state.failure.clone().filter(|_| !is_recovered))
    }

    /// The time since the checkpoint last changed.
    pub fn time_since_progress(&self) -> Duration {
        self.state().moved_at.map_or(Duration::ZERO, |at| at.elapsed())
    }

    pub fn output_wait(&self) -> Duration {
        self.state().in_output_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct OutputWait<'a>(&'a Activity);

impl Drop for OutputWait<'_> {
    fn drop(&mut self) {
        self.0.state().in_output_since = None;
    }
}
