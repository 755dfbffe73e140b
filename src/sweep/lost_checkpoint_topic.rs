//! Chooses the snapshots that follow a deleted checkpoint topic. Its notes alone could tell which event topics were deleted
//! with it, and which collections had records there.

use std::sync::Arc;

use tracing::warn;

use super::context::SweepContext;
use super::topic_ages::existed_at;
use crate::code::Code;
use crate::event::Timestamp;
use crate::failure::Result;
use crate::runtime::{on_own_thread, outcome_of, unix_millis};
use crate::sink::Route;
use crate::snapshot::reason_to_skip;
use crate::state::CollectionSelector;

/// How long a stream can write to a topic that was created again before it notices. That is well above the longest pause
/// between two looks at the topics, as MongoDB's clock may differ from the one that dates the records.
const UNNOTICED_MILLIS: u64 = 5 * 60 * 1000;

/// A stream that has had a full snapshot takes all again. Any other is not meant to have all documents, so it leaves the
/// topics alone that were there well before `reached`, the time of its checkpoint.
pub async fn collections_to_refill(
    context: &SweepContext,
    had_full_snapshot: bool,
    reached: Timestamp,
) -> Result<Vec<String>> {
    let known_until = unix_millis().min(u64::from(reached.seconds) * 1000).saturating_sub(UNNOTICED_MILLIS);
    let collections = context.collections.list_uncommitted(&CollectionSelector::All).await?;
    let (settings, read_back) = (Arc::clone(&context.settings), Arc::clone(&context.read_back));
    let choosing = on_own_thread(move || async move {
        let (topics, mut names) = (read_back.reader()?, Vec::new());
        let counts = topics.partition_counts()?;
        for collection in collections.iter().filter(|it| reason_to_skip(&settings, it).is_none()) {
            let route = Route::new(&settings, collection.namespace());
            let has_old_topic = || {
                let topic = topics.topic_of(&route.destination)?;
                let found = topic.and_then(|topic| counts.get_key_value(&topic));
                found.map_or(Ok(false), |(topic, &count)| existed_at(&*topics, topic, count, known_until))
            };
            if had_full_snapshot || (route.is_mirror() && !has_old_topic()?) {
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
