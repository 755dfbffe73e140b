//! Fetches documents as they are now, and the pre-images that the server keeps.
//!
//! Every read waits until the member has majority-committed the last change that it is for. So a document is never
//! older than its change, and never one that could be rolled back.

use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;

use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use super::by_uuid::find_by_uuid;
use super::lookup::OplogLookup;
use super::member::OplogMember;
use crate::event::{CollectionId, DocumentKey, Namespace, OperationId, PreImageId, Timestamp};
use crate::failure::Result;
use crate::mongo::{Found, HedgedReader, Member, Query};
use crate::raw::{Document, DocumentBuf, Value};
use crate::source::item::Documents;

const COLLECTIONS_AT_ONCE: usize = 4;
/// The most bytes of documents that one request returns. It equals the limit of one reply.
const MAX_BYTES: usize = 16 << 20;

const PRE_IMAGES: Namespace<'static> = Namespace { db: b"config", coll: Some(b"system.preimages") };

/// See [`Source::look_up`](crate::source::Source::look_up).
pub async fn look_up<M: OplogMember>(
    lookup: &OplogLookup<M>,
    wanted: &[(CollectionId<'_>, DocumentKey<'_>)],
    time: Timestamp,
    unique: bool,
) -> Result<Documents> {
    by_group(wanted, async |&collection, keys| {
        let find = async |filter: &DocumentBuf| find_by_uuid(lookup, collection, filter, time).await;
        let list = DocumentBuf::list(keys.iter().map(|key| key.id().unwrap_or(Value::NULL)));
        let filter = by_id(&DocumentBuf::of("$in", Value::array(list.view())));
        let found = match (find(&filter).await?, keys) {
            // Documents with the same `_id` on other shards filled the reply.
            (found, &[DocumentKey::Fields(key)]) if found.has_more => find(&key.into()).await?,
            (found, _) => found,
        };
        Ok(documents_with(&found, keys, unique))
    })
    .await
}

pub async fn pre_images<M: OplogMember>(
    lookup: &OplogLookup<M>,
    wanted: &[PreImageId<'_>],
    time: Timestamp,
) -> Result<Documents> {
    let grouped = wanted.iter().map(|id| ((id.shard, id.collection.unwrap_or(Value::NULL)), id.operation));
    by_group(&Vec::from_iter(grouped), async |&(shard, collection), operations| {
        let images = pre_images_on(&lookup.readers[shard], collection, operations, time).await;
        images.map_err(|failure| lookup.topology.shards[shard].explain(failure))
    })
    .await
}

async fn pre_images_on(
    reader: &HedgedReader<impl Member>,
    collection: Value<'_>,
    operations: &[OperationId],
    time: Timestamp,
) -> Result<Documents> {
    let filter = by_id(&pre_image_range(collection, operations));
    let query = Query { namespace: PRE_IMAGES, uuid: None, filter: &filter, time };
    let (member, found) = reader.answer(async |member| member.find(query).await).await?;
    let mut images = pre_images_in(&found, operations);
    // A member that has resynced lacks the older pre-images, so the other members are asked for any that are missing.
    for other in reader.others(&member) {
        let Some(images) = images.as_mut().filter(|images| images.contains(&None)) else { break };
        let Ok(Ok(found)) = timeout(other.timeout(), other.find(query)).await else {
            continue;
        };
        let Some(more) = pre_images_in(&found, operations) else { return Ok(None) };
        images.iter_mut().zip(more).for_each(|(image, another)| *image = image.take().or(another));
    }
    Ok(images)
}

/// One query for each group, with the answers put back into the order of `wanted`.
async fn by_group<G: Copy + Eq + Hash, K: Copy>(
    wanted: &[(G, K)],
    query: impl AsyncFn(&G, &[K]) -> Result<Documents>,
) -> Result<Documents> {
    // The groups keep the order of their first keys, so that the same batch always gives the same queries.
    let (mut numbers, mut groups) = (HashMap::new(), Vec::<(G, (Vec<usize>, Vec<K>))>::new());
    for (place, &(group, key)) in wanted.iter().enumerate() {
        let number = *numbers.entry(group).or_insert_with(|| {
            groups.push((group, Default::default()));
            groups.len() - 1
        });
        groups[number].1.extend([(place, key)]);
    }
    let query = &query;
    let queries =
        groups.iter().map(|(group, (places, keys))| async move { (places, query(group, keys).await) });
    let mut answers = stream::iter(queries).buffer_unordered(COLLECTIONS_AT_ONCE);
    let (mut all, mut bytes) = (vec![None; wanted.len()], 0);
    while let Some((places, answer)) = answers.next().await {
        let Some(documents) = answer?.filter(|_| bytes <= MAX_BYTES) else { return Ok(None) };
        for (&place, document) in places.iter().zip(documents) {
            bytes += document.as_ref().map_or(0, |document| document.view().bytes().len());
            all[place] = document;
        }
    }
    Ok(Some(all))
}

/// A range, because older servers scan the whole collection for an `$in`.
fn pre_image_range(collection: Value<'_>, operations: &[OperationId]) -> DocumentBuf {
    let mut range = DocumentBuf::default();
    for (bound, operation) in [("$gte", operations.iter().min()), ("$lte", operations.iter().max())] {
        let Some(&OperationId { entry, index }) = operation else { continue };
        let mut id = DocumentBuf::of("nsUUID", collection);
        id.push_timestamp(b"ts", entry.to_bits());
        id.push_int64(b"applyOpsIndex", index.into());
        range.push(bound.as_bytes(), id.view().into());
    }
    range
}

fn by_id(condition: &DocumentBuf) -> DocumentBuf {
    DocumentBuf::of("_id", condition.view())
}

fn id_of(document: &DocumentBuf) -> Option<Value<'_>> {
    document.view().get("_id").ok()?
}

/// `None` if a document is missing from a truncated reply, because that document may still exist.
fn aligned(reply: &Found, found: impl Iterator<Item = Option<Rc<DocumentBuf>>>) -> Documents {
    Some(Vec::from_iter(found)).filter(|found| !reply.has_more || !found.contains(&None))
}

fn documents_with(reply: &Found, keys: &[DocumentKey<'_>], unique: bool) -> Documents {
    let mut by_id: HashMap<_, Vec<_>> = HashMap::new();
    reply.documents.iter().for_each(|document| by_id.entry(id_of(document)).or_default().push(document));
    aligned(
        reply,
        keys.iter().map(|key| match by_id.get(&key.id())?[..] {
            // Its shard key may have changed since.
            [only] if unique && !reply.has_more => Some(Rc::clone(only)),
            ref all => all.iter().find(|document| key.is_that_of(document.view())).copied().cloned(),
        }),
    )
}

fn pre_images_in(reply: &Found, operations: &[OperationId]) -> Documents {
    fn parse(stored: &DocumentBuf) -> Option<(OperationId, Document<'_>)> {
        let id = id_of(stored)?.as_document()?;
        let entry = Timestamp::from_bits(id.get("ts").ok()??.as_timestamp()?);
        let index = id.get("applyOpsIndex").ok()??.as_integer()?.try_into().ok()?;
        Some((OperationId { entry, index }, stored.view().get("preImage").ok()??.as_document()?))
    }
    let found: HashMap<_, _> = reply.documents.iter().filter_map(|stored| parse(stored)).collect();
    aligned(
        reply,
        operations.iter().map(|operation| found.get(operation).map(|&image| Rc::new(image.into()))),
    )
}
