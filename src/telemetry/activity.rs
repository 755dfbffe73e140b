//! What the pipeline tells the status about itself: once for each attempt or batch, and never for each event.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::time::Instant;

use crate::runtime::Faults;

/// An attempt that has streamed for this long is over the last one's failure, even if it has had nothing to commit.
const RECOVERY: Duration = Duration::from_secs(15);

/// Of the stream, or of one unit of it.
#[derive(Default)]
pub struct Activity {
    state: Mutex<State>,
    pub faults: Faults,
}

#[derive(Default)]
struct State {
    has_streamed: bool,
    /// Why the last attempt ended, until the checkpoint moves again.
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

    /// The output is waited for until the result is dropped.
    pub fn wait_for_output(&self) -> impl Drop {
        self.state().in_output_since = Some(Instant::now());
        OutputWait(self)
    }

    /// The failure that is being retried, by a new attempt or within one.
    pub fn failure(&self) -> Option<String> {
        let state = self.state();
        let is_recovered = state.streaming_since.is_some_and(|since| since.elapsed() >= RECOVERY);
        self.faults.oldest().or_else(|| state.failure.clone().filter(|_| !is_recovered))
    }

    /// Since the checkpoint last changed.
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
