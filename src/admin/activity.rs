//! What the pipeline tells the status about itself: once for each attempt or batch, and never for each event.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::source::Shard;

/// Of the stream, or of one unit of it.
#[derive(Default)]
pub struct Activity(Mutex<State>);

#[derive(Default)]
struct State {
    shards: Vec<Shard>,
    failure: Option<String>,
    moved_at: Option<Instant>,
    in_output_since: Option<Instant>,
}

impl Activity {
    pub fn note_streaming(&self, shards: &[Shard]) {
        let mut state = self.state();
        (state.shards, state.failure) = (shards.to_vec(), None);
    }

    pub fn note_failure(&self, cause: &str) {
        self.state().failure = Some(cause.to_owned());
    }

    pub fn note_movement(&self) {
        self.state().moved_at = Some(Instant::now());
    }

    /// The output is waited for until the result is dropped.
    pub fn wait_for_output(&self) -> impl Drop {
        self.state().in_output_since = Some(Instant::now());
        OutputWait(self)
    }

    /// Those of the latest attempt.
    pub fn shards(&self) -> Vec<Shard> {
        self.state().shards.clone()
    }

    /// Why the last attempt ended, until another streams.
    pub fn failure(&self) -> Option<String> {
        self.state().failure.clone()
    }

    /// Since the checkpoint last changed.
    pub fn stillness(&self) -> Duration {
        self.state().moved_at.map_or(Duration::ZERO, |at| at.elapsed())
    }

    pub fn output_wait(&self) -> Duration {
        self.state().in_output_since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct OutputWait<'a>(&'a Activity);

impl Drop for OutputWait<'_> {
    fn drop(&mut self) {
        self.0.state().in_output_since = None;
    }
}
