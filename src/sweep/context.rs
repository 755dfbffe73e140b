use std::sync::Arc;

use tokio::time::Instant;

use crate::config::Settings;
use crate::runtime::Faults;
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
    /// See [`Checkpoint::topic_existed_at`](crate::state::Checkpoint::topic_existed_at).
    pub checkpoint_topic_existed_at: Option<u64>,
}
