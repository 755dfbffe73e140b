use std::sync::{Arc, Mutex, PoisonError};

use mongodb::ClusterTime;

/// The latest cluster time that any server has sent. A server refuses to wait for a time later than its own cluster
/// time, and advances its cluster time only to a value that another server has signed. So optail gossips the signed
/// values between servers.
#[derive(Clone, Default)]
pub struct Clock(Arc<Mutex<Option<ClusterTime>>>);

impl Clock {
    pub fn advance(&self, time: Option<ClusterTime>) {
        let mut latest = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *latest = latest.take().max(time);
    }

    pub fn latest(&self) -> Option<ClusterTime> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }
}
