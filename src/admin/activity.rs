//! What the pipeline tells the status about itself: once for each attempt or batch, and never for each event.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::{Duration, Instant};

use super::Progress;
use crate::sink::{Board, KafkaOutput};
use crate::source::{Deployment, Shard};

/// What the whole daemon has reached so far, and what it runs.
#[derive(Default)]
pub struct Overview {
    pub deployment: OnceLock<Arc<Deployment>>,
    /// Weak, since the output holds the progress that holds this.
    pub kafka: OnceLock<Weak<KafkaOutput>>,
    pub board: OnceLock<Board>,
    duties: Mutex<Vec<Duty>>,
}

/// The stream, or one unit of it, while it runs in this daemon.
#[derive(Clone)]
pub struct Duty {
    /// `None` for the whole stream, or a pool's root.
    pub shard: Option<String>,
    pub progress: Arc<Progress>,
}

impl Overview {
    pub fn duties(&self) -> Vec<Duty> {
        lock(&self.duties).clone()
    }

    /// It is listed until the result is dropped.
    pub fn take_on(&self, duty: Duty) -> impl Drop {
        let progress = Arc::clone(&duty.progress);
        progress.activity.note_movement();
        lock(&self.duties).push(duty);
        OnDrop(move || lock(&self.duties).retain(|duty| !Arc::ptr_eq(&duty.progress, &progress)))
    }
}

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
        let mut state = lock(&self.0);
        (state.shards, state.failure) = (shards.to_vec(), None);
    }

    pub fn note_failure(&self, cause: &str) {
        lock(&self.0).failure = Some(cause.to_owned());
    }

    pub(super) fn note_movement(&self) {
        lock(&self.0).moved_at = Some(Instant::now());
    }

    /// The output is waited for until the result is dropped.
    pub fn wait_for_output(&self) -> impl Drop {
        lock(&self.0).in_output_since = Some(Instant::now());
        OnDrop(|| lock(&self.0).in_output_since = None)
    }

    /// Those of the latest attempt.
    pub fn shards(&self) -> Vec<Shard> {
        lock(&self.0).shards.clone()
    }

    /// Why the last attempt ended, until another streams.
    pub fn failure(&self) -> Option<String> {
        lock(&self.0).failure.clone()
    }

    /// Since the checkpoint last changed.
    pub fn stillness(&self) -> Duration {
        lock(&self.0).moved_at.map_or(Duration::ZERO, |at| at.elapsed())
    }

    pub fn output_wait(&self) -> Duration {
        lock(&self.0).in_output_since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

struct OnDrop<F: FnMut()>(F);

impl<F: FnMut()> Drop for OnDrop<F> {
    fn drop(&mut self) {
        (self.0)();
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
