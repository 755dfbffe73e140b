use std::sync::Arc;

use tokio::time::Instant;

use crate::config::Settings;
use crate::failure::Result;
use crate::runtime::{Faults, Retries};
use crate::sink::ReadBack;
use crate::snapshot::Collections;
use crate::state::SetIdentity;

/// What the sweeps of one session work with.
#[derive(Clone)]
pub struct SweepContext {
    pub settings: Arc<Settings>,
    pub collections: Arc<dyn Collections>,
    pub read_back: Arc<dyn ReadBack>,
    pub faults: Faults,
    /// The replica set that identifies the deployment.
    pub deployment: Option<SetIdentity>,
    /// See [`OpenedOutput::overlap_ends`](crate::sink::OpenedOutput::overlap_ends).
    pub overlap_ends: Option<Instant>,
}

impl SweepContext {
    /// Tries until it succeeds or fails for good, beside the stream. The daemon is not ready meanwhile.
    pub(super) async fn retrying<T>(&self, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
        let (mut retries, mut _fault) = (Retries::default(), None);
        loop {
            match attempt().await {
                Err(failure) if failure.is_transient() => {
                    _fault = Some(self.faults.report(&failure.cause));
                    retries.pause_after(&failure).await;
                }
                outcome => return outcome,
            }
        }
    }
}
