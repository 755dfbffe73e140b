//! Fetches documents as they are now, and the pre-images that the server keeps.
//!
//! Every read waits until the member has majority-committed the last change that it is for. So a document is never
//! older than its change, and never one that could be rolled back.

use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;
use std::time::Duration;

use bson::{RawDocumentBuf, doc, rawdoc};
use futures_util::{StreamExt, stream};
use mongodb::action::Action;

use super::error::{INVALID_OPTIONS, INVALID_PIPELINE_OPERATOR, UNAUTHORIZED, may_not_read, refused};
use super::member::{Member, max_time_ms};
use super::reply::first_batch;
use super::{Archive, Panel};
use crate::code::Code;
use crate::event::{DocumentKey, Namespace, Timestamp};
use crate::failure::{Failure, Result};
use crate::raw::{Document, DocumentBuf, Malformed, Value};

const REPLY_LIMIT: Duration = Duration::from_secs(60);
const COLLECTIONS_AT_ONCE: usize = 4;
/// The most that one request holds. It is what one reply can.
const MAX_BYTES: usize = 16 << 20;

const PRE_IMAGES: Namespace<'static> = Namespace { db: b"config", coll: Some(b"system.preimages") };

/// What the server files a pre-image under, within its collection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Origin {
    /// The entry that holds the operation, which in a transaction need not be the commit.
    pub entry: Timestamp,
    pub index: u32,
}

/// One for each that was asked for, if the server has it. `None` if together they are too large: ask for fewer.
pub type Documents = Option<Vec<Option<Rc<DocumentBuf>>>>;

struct Reply {
    documents: Vec<Rc<DocumentBuf>>,
    has_more: bool,
}

impl Archive<'_> {
    /// Documents by namespace and key, as of `time` or later. Where `_id` is not `unique`, the shard key must match.
    pub async fn look_up(
        &self,
        wanted: &[(Namespace<'_>, DocumentKey<'_>)],
        time: Timestamp,
        unique: bool,
    ) -> Result<Documents> {
        by_group(wanted, async |&namespace, keys| {
            let list = DocumentBuf::list(keys.iter().map(|key| key.id().unwrap_or(Value::NULL)));
            let filter = by_id(&DocumentBuf::of("$in", Value::array(list.view())));
            let reply = match (self.find(namespace, &filter, time).await?, keys) {
                // Its namesakes on other shards filled the reply.
                (reply, &[DocumentKey::Fields(key)]) if reply.has_more => {
                    self.find(namespace, &key.into(), time).await?
                }
                (reply, _) => reply,
            };
            Ok(reply.documents_with(keys, unique))
        })
        .await
    }

    /// Pre-images by shard, collection UUID and origin, for changes committed by `time`.
    pub async fn pre_images(
        &self,
        wanted: &[((usize, Value<'_>), Origin)],
        time: Timestamp,
    ) -> Result<Documents> {
        by_group(wanted, async |&(shard, collection), origins| {
            let images = self.panels[shard].pre_images(collection, origins, time).await;
            images.map_err(|failure| self.topology.shards[shard].explain(failure))
        })
        .await
    }

    /// A document may have left the shard that changed it, and left an orphan there.
    async fn find(&self, namespace: Namespace<'_>, filter: &DocumentBuf, time: Timestamp) -> Result<Reply> {
        match &self.topology.router {
            Some(router) => router.member().await?.find(namespace, filter, time, REPLY_LIMIT).await,
            None => Ok(self.panels[0].find(namespace, filter, time).await?.1),
        }
    }
}

impl Panel {
    async fn pre_images(
        &self,
        collection: Value<'_>,
        origins: &[Origin],
        time: Timestamp,
    ) -> Result<Documents> {
        let filter = by_id(&pre_image_range(collection, origins));
        let (member, reply) = self.find(PRE_IMAGES, &filter, time).await?;
        let mut images = reply.pre_images(origins);
        // A member that has resynced lacks the older ones.
        for other in self.others(&member) {
            let Some(images) = images.as_mut().filter(|images| images.contains(&None)) else { break };
            let Ok(reply) = other.find(PRE_IMAGES, &filter, time, other.patience()).await else { continue };
            let Some(more) = reply.pre_images(origins) else { return Ok(None) };
            images.iter_mut().zip(more).for_each(|(image, another)| *image = image.take().or(another));
        }
        Ok(images)
    }

    async fn find(
        &self,
        namespace: Namespace<'_>,
        filter: &DocumentBuf,
        time: Timestamp,
    ) -> Result<(Member, Reply)> {
        self.answer(async |member| member.find(namespace, filter, time, REPLY_LIMIT).await).await
    }
}

/// One query for each group, with the answers put back into the order of `wanted`.
async fn by_group<G: Copy + Eq + Hash, K: Copy>(
    wanted: &[(G, K)],
    query: impl AsyncFn(&G, &[K]) -> Result<Documents>,
) -> Result<Documents> {
    let mut groups: HashMap<G, (Vec<usize>, Vec<K>)> = HashMap::new();
    for (place, &(group, key)) in wanted.iter().enumerate() {
        groups.entry(group).or_default().extend([(place, key)]);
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
fn pre_image_range(collection: Value<'_>, origins: &[Origin]) -> DocumentBuf {
    let mut range = DocumentBuf::default();
    for (bound, origin) in [("$gte", origins.iter().min()), ("$lte", origins.iter().max())] {
        let Some(&Origin { entry, index }) = origin else { continue };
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

impl Reply {
    /// What is not in a reply that was cut short may still exist.
    fn aligned(&self, found: impl Iterator<Item = Option<Rc<DocumentBuf>>>) -> Documents {
        Some(Vec::from_iter(found)).filter(|found| !self.has_more || !found.contains(&None))
    }

    fn documents_with(&self, keys: &[DocumentKey<'_>], unique: bool) -> Documents {
        let mut namesakes: HashMap<_, Vec<_>> = HashMap::new();
        self.documents
            .iter()
            .for_each(|document| namesakes.entry(id_of(document)).or_default().push(document));
        self.aligned(keys.iter().map(|key| match namesakes.get(&key.id())?[..] {
            // Its shard key may have changed since.
            [only] if unique && !self.has_more => Some(Rc::clone(only)),
            ref all => all.iter().find(|document| key.is_that_of(document.view())).copied().cloned(),
        }))
    }

    fn pre_images(&self, origins: &[Origin]) -> Documents {
        fn parse(stored: &DocumentBuf) -> Option<(Origin, Document<'_>)> {
            let id = id_of(stored)?.as_document()?;
            let entry = Timestamp::from_bits(id.get("ts").ok()??.as_timestamp()?);
            let index = id.get("applyOpsIndex").ok()??.as_integer()?.try_into().ok()?;
            Some((Origin { entry, index }, stored.view().get("preImage").ok()??.as_document()?))
        }
        let found: HashMap<_, _> = self.documents.iter().filter_map(|stored| parse(stored)).collect();
        self.aligned(origins.iter().map(|origin| found.get(origin).map(|&image| Rc::new(image.into()))))
    }
}

impl Member {
    /// The first batch of the documents that match. All is raw, as an id need not be UTF-8.
    async fn find(
        &self,
        namespace: Namespace<'_>,
        filter: &DocumentBuf,
        time: Timestamp,
        limit: Duration,
    ) -> Result<Reply> {
        let database = String::from_utf8_lossy(namespace.db).into_owned();
        let collection = String::from_utf8_lossy(namespace.coll.unwrap_or_default()).into_owned();
        let filter = RawDocumentBuf::from_bytes(filter.view().bytes().to_vec());
        let mut command = rawdoc! {
            "find": collection.as_str(),
            "filter": filter.map_err(|error| self.unexpected_reply(error))?,
            "batchSize": i32::MAX,
            "readConcern": { "level": "majority", "afterClusterTime": bson::Timestamp::from(time) },
            "maxTimeMS": max_time_ms(limit),
        };
        command.append(self.view_guard(), true);
        let preference = self.read_preference();
        let answer = self.call(limit, |client| async move {
            let database = client.database(&database);
            let find =
                database.run_raw_command(command).optional(preference, |it, all| it.selection_criteria(all));
            let reply = find.as_raw().await;
            let reply = match refused(reply, &[UNAUTHORIZED, INVALID_OPTIONS, INVALID_PIPELINE_OPERATOR])? {
                Ok(reply) => reply,
                Err(code) => return Ok(Err(code)),
            };
            let cursor = reply.get_document("cursor").and_then(|cursor| cursor.get_i64("id")).unwrap_or(0);
            if cursor != 0 {
                database.run_command(doc! { "killCursors": collection, "cursors": [cursor] }).await?;
            }
            Ok(Ok((reply, cursor != 0)))
        });
        match answer.await? {
            Ok((reply, has_more)) => {
                let documents = first_batch(&reply).map(|document| Ok(Rc::new(document?.into())));
                let documents = documents
                    .collect::<Result<_, Malformed>>()
                    .map_err(|error| self.unexpected_reply(error))?;
                Ok(Reply { documents, has_more })
            }
            Err(INVALID_PIPELINE_OPERATOR) => Ok(Reply { documents: Vec::new(), has_more: false }),
            Err(UNAUTHORIZED) => Err(may_not_read(self.address(), namespace)),
            Err(_) => Err(Failure::transient(
                Code::MemberBehind,
                format!("{} has yet to reach {time}", self.address()),
                "try again",
            )),
        }
    }
}
