//! Finds out whether `cloneCollectionAsCapped` has filled a new collection. Its inserts give no events, so only a snapshot
//! can publish them.

use std::time::Duration;

use bson::doc;
use tokio::time::sleep;

use super::merge::MergedEvents;
use super::request::Request;
use super::streams::ChangeStreams;
use crate::event::{Namespace, Timestamp};
use crate::failure::Result;
use crate::mongo::OplogHead;

/// The command logs one insert after another, so it has ended once there has been none for this long.
const PAUSE_SECONDS: u32 = 2;
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

impl ChangeStreams {
    /// For a capped collection of a replica set. It returns only once the clone is complete, because a snapshot that began
    /// earlier would miss the rest.
    pub(super) async fn was_cloned(&self, namespace: Namespace<'_>, created: Timestamp) -> Result<bool> {
        let Some(mut request) = self.around(namespace) else { return Ok(false) };
        let name = String::from_utf8_lossy(namespace.coll.unwrap_or_default());
        let database = namespace.database().full_name();
        request.conditions = vec![doc! { "operationType": "insert", "ns.db": database, "ns.coll": &*name }];
        let mut shown = MergedEvents::with_small_batches(vec![request.clone()], created);
        let mut all = MergedEvents::new(vec![Request { migration_events: true, ..request }], created);

        let mut last = created;
        loop {
            let head = OplogHead::of(self.server()).await?;
            let pause_ends = Timestamp::new(last.seconds.saturating_add(PAUSE_SECONDS), u32::MAX);
            let (before, through) = (last, head.committed.min(pause_ends));
            // The command locks the collection, so any client's insert comes after all of its own.
            let by_client = shown.next(through).await?.map(|insert| insert.time);
            while let Some(insert) = all.next(by_client.map_or(through, Timestamp::previous)).await? {
                last = insert.time;
            }
            if by_client.is_some() {
                return Ok(last > created);
            }
            match last == before {
                true if head.age_of(last) > PAUSE_SECONDS => return Ok(last > created),
                true => sleep(CHECK_INTERVAL).await,
                false => {}
            }
        }
    }
}
