//! Fetches the pre-images that the server keeps.

use std::collections::HashMap;
use std::rc::Rc;

use tokio::time::timeout;

use super::lookup::OplogLookup;
use super::member::OplogMember;
use crate::event::{Namespace, OperationId, PreImageId, Timestamp};
use crate::failure::Result;
use crate::mongo::{Found, HedgedReader, Member, Query};
use crate::raw::{Document, DocumentBuf, Value};
use crate::source::item::Documents;
use crate::source::lookup::{aligned, by_group, by_id, id_of};

const PRE_IMAGES: Namespace<'static> = Namespace { db: b"config", coll: Some(b"system.preimages") };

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
