//! Turns a repair in the checkpoint into keys to look up.

use super::context::SweepContext;
use super::stale_keys::{StaleKey, StaleKeys};
use super::tail::TopicTail;
use crate::event::{Namespace, Timestamp};
use crate::failure::Result;
use crate::format::KeySchema;
use crate::route::{KeyHash, Partitioning};
use crate::sink::{PublishedTopics, Route};
use crate::state::{Id, Repair, RepairKey};

/// `None` if the settings have changed, so that the collection's topic is no longer a mirror.
pub async fn keys_of(
    Repair { collection, keys, read_to, .. }: &Repair,
    context: &SweepContext,
    topics: &dyn PublishedTopics,
    earliest: Timestamp,
) -> Result<Option<StaleKeys>> {
    let route = Route::new(&context.settings, Namespace::parse(collection.as_bytes()));
    if !context.settings.decoder.filter.watches(route.namespace()) || !route.is_mirror() {
        return Ok(None);
    }
    let describe = async || match topics.topic_of(&route.destination)? {
        Some(topic) => Ok(topics.describe(&topic)?.map(|state| (topic, state.partitions))),
        None => Ok(None),
    };
    // A topic that is missing has no key to delete, and the sink will create it for the documents.
    let (topic, partitions) = context.faults.retrying(describe).await?.unzip();
    let tail = match topic.zip(read_to.clone()) {
        Some((topic, offsets)) => Some(TopicTail::follow(context.read_back.clone(), topic, offsets).await),
        None => None,
    };
    let schemas = context.faults.retrying(async || context.schemas_of(&route)).await?;
    Ok(Some(StaleKeys {
        collection: collection.clone(),
        partitions: partitions.unwrap_or(1),
        keys: keys.iter().map(|key| to_look_up(key, &route, schemas.key, partitions.unwrap_or(0))).collect(),
        schemas,
        publishes_documents: true,
        earliest,
        tail,
    }))
}

fn to_look_up(
    RepairKey { key, partitions: live_in, is_shared }: &RepairKey,
    route: &Route,
    schema: KeySchema,
    partitions: i32,
) -> StaleKey {
    // The stream notes its own repairs before it knows the id of a schema, so their keys are in JSON.
    let is_bare = live_in.is_none() && schema.id.is_some();
    let key = if is_bare { route.key.to_full(&key.0, schema).into_owned() } else { key.0.clone() };
    let document_key = route.key.read(&key, schema);
    let is_placed_here = |partition: &i32| match (live_in, &route.plan.partitioning) {
        (Some(live_in), _) => live_in.contains(partition),
        (None, Partitioning::ByKey) => *partition == KeyHash::of(&key).partition(partitions),
        (None, _) => true,
    };
    StaleKey {
        id: document_key.as_ref().and_then(|it| Id::of(it.view())),
        document_key,
        partitions: (0..partitions).filter(is_placed_here).collect(),
        is_shared: *is_shared,
        record_key: key,
    }
}
