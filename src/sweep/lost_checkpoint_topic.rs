//! Chooses the snapshots that follow a deleted checkpoint topic. Its notes alone could tell which event topics were deleted
//! with it, and which collections had records there.

use std::sync::Arc;

use tracing::warn;

use super::context::SweepContext;
use crate::code::Code;
use crate::failure::Result;
use crate::runtime::{on_own_thread, outcome_of};
use crate::sink::Route;
use crate::snapshot::reason_to_skip;
use crate::state::CollectionSelector;

/// A stream that has had a full snapshot takes all again. Any other is not meant to have all documents, so it leaves the
/// topics alone that still have records. Call this before the session has written any.
pub async fn collections_to_refill(context: &SweepContext, had_full_snapshot: bool) -> Result<Vec<String>> {
    let collections = context.collections.list_uncommitted(&CollectionSelector::All).await?;
    let (settings, read_back) = (Arc::clone(&context.settings), Arc::clone(&context.read_back));
    let choosing = on_own_thread(move || async move {
        let (topics, mut names) = (read_back.reader()?, Vec::new());
        for collection in collections.iter().filter(|it| reason_to_skip(&settings, it).is_none()) {
            let route = Route::new(&settings, collection.namespace());
            let lacks_records =
                || topics.topic_of(&route.destination)?.map_or(Ok(true), |topic| topics.is_empty(&topic));
            if had_full_snapshot || (route.is_mirror() && lacks_records()?) {
                names.push(route.destination.namespace.clone());
            }
        }
        Result::<_>::Ok(names)
    });
    let names = outcome_of(choosing.await).await?;
    warn!(
        code = %Code::TopicRecreated,
        "the checkpoint topic was deleted, so the stream resumes from the state directory; collections that get a \
         snapshot, as their topics may have been deleted with it: {}",
        names.len()
    );
    Ok(names)
}
