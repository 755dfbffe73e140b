use std::sync::Arc;

use tokio::task::block_in_place;
use tokio::time::Instant;

use crate::config::Settings;
use crate::failure::Result;
use crate::format::RecordSchemas;
use crate::runtime::Faults;
use crate::schema::SchemaCatalog;
use crate::sink::{ReadBack, Route};
use crate::snapshot::Collections;
use crate::state::SetIdentity;

/// What the sweeps of one session work with.
#[derive(Clone)]
pub struct SweepContext {
    pub settings: Arc<Settings>,
    pub collections: Arc<dyn Collections>,
    pub read_back: Arc<dyn ReadBack>,
    pub schemas: Arc<SchemaCatalog>,
    pub faults: Faults,
    /// The replica set that identifies the deployment.
    pub deployment: Option<SetIdentity>,
    /// See [`OpenedOutput::overlap_ends`](crate::sink::OpenedOutput::overlap_ends).
    pub overlap_ends: Option<Instant>,
    /// See [`Checkpoint::topic_existed_at`](crate::state::Checkpoint::topic_existed_at).
    pub checkpoint_topic_existed_at: Option<u64>,
}

impl SweepContext {
    /// What the collection's keys are written with, and the schema of its delete events. It blocks.
    pub fn schemas_of(&self, route: &Route) -> Result<Arc<RecordSchemas>> {
        if !route.value.needs_schemas() {
            return Ok(Arc::default());
        }
        block_in_place(|| self.schemas.schemas_for_deletes(route).map(Arc::new))
    }
}
