//! The pipelines that run in this daemon, for the status.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::future::OptionFuture;

use super::progress::Progress;
use super::progress_bars::show_snapshots;
use crate::config::Framing;

#[derive(Default)]
pub struct RunningTasks {
    tasks: Mutex<Vec<TaskProgress>>,
    /// Set if the progress of snapshots is shown. The framing tells whether events go to stdout, where they would run
    /// through the bars.
    shows_snapshots: Option<Framing>,
}

/// The whole stream, or one task of it.
#[derive(Clone)]
pub struct TaskProgress {
    /// `None` for the whole stream, or a pool's root task.
    pub shard: Option<String>,
    pub progress: Arc<Progress>,
}

impl RunningTasks {
    pub fn showing_snapshots(framing: Framing) -> Self {
        Self { shows_snapshots: Some(framing), ..Self::default() }
    }

    pub fn list(&self) -> Vec<TaskProgress> {
        self.lock().clone()
    }

    /// Runs a pipeline, which is listed for as long as it runs.
    pub async fn observe<T>(
        &self,
        shard: Option<String>,
        progress: Arc<Progress>,
        pipeline: impl Future<Output = T>,
    ) -> T {
        progress.activity.note_movement();
        self.lock().push(TaskProgress { shard, progress: Arc::clone(&progress) });
        let _listed = Listed { tasks: self, progress: &progress };
        let showing =
            self.shows_snapshots.map(|framing| show_snapshots(&progress, framing == Framing::Lines));
        tokio::select! {
            biased;
            outcome = pipeline => outcome,
            Some(never) = OptionFuture::from(showing) => match never {},
        }
    }

    fn lock(&self) -> MutexGuard<'_, Vec<TaskProgress>> {
        self.tasks.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Listed<'a> {
    tasks: &'a RunningTasks,
    progress: &'a Arc<Progress>,
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.tasks.lock().retain(|task| !Arc::ptr_eq(&task.progress, self.progress));
    }
}
