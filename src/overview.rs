//! What the whole daemon has reached so far, and what it runs. The pipeline and the pool note it for the status.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use crate::admin::Progress;
use crate::sink::{Board, KafkaOutput};
use crate::source::Deployment;

#[derive(Default)]
pub struct Overview {
    pub deployment: OnceLock<Arc<Deployment>>,
    pub kafka: OnceLock<Arc<KafkaOutput>>,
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
        self.lock_duties().clone()
    }

    /// It is listed until the result is dropped.
    pub fn take_on(&self, duty: Duty) -> impl Drop {
        let progress = Arc::clone(&duty.progress);
        progress.activity.note_movement();
        self.lock_duties().push(duty);
        Listing { overview: self, progress }
    }

    fn lock_duties(&self) -> MutexGuard<'_, Vec<Duty>> {
        self.duties.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Listing<'a> {
    overview: &'a Overview,
    progress: Arc<Progress>,
}

impl Drop for Listing<'_> {
    fn drop(&mut self) {
        self.overview.lock_duties().retain(|duty| !Arc::ptr_eq(&duty.progress, &self.progress));
    }
}
