use std::sync::Arc;

use super::streams::ChangeStreams;
use crate::config::Settings;
use crate::event::{Namespace, Timestamp};
use crate::failure::Result;
use crate::mongo::{Found, Member, Query, Topology};
use crate::source::lookup::{DocumentReader, KnownDrops};

/// Reads documents from the server that gives the events, which is sure to have come that far. The server's own
/// `updateLookup` would make one query for each event.
pub struct StreamLookup {
    pub settings: Arc<Settings>,
    pub topology: Arc<Topology>,
    pub streams: ChangeStreams,
    pub known_drops: KnownDrops,
}

impl DocumentReader for StreamLookup {
    fn settings(&self) -> &Settings {
        &self.settings
    }

    fn known_drops(&self) -> Option<&KnownDrops> {
        self.topology.is_cluster().then_some(&self.known_drops)
    }

    async fn find(&self, query: Query<'_>) -> Result<Found> {
        self.streams.server().find(query).await
    }

    async fn has_dropped(&self, namespace: Namespace<'_>, since: Timestamp) -> Result<bool> {
        self.streams.has_dropped(namespace, since, self.topology.fresh_last_write().await?).await
    }
}
