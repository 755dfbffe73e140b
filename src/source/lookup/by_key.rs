use std::collections::HashMap;
use std::rc::Rc;

use super::by_uuid::{DocumentReader, find_by_uuid};
use super::grouped::{aligned, by_group, by_id, id_of};
use crate::event::{CollectionId, DocumentKey, Timestamp};
use crate::failure::Result;
use crate::mongo::Found;
use crate::raw::{DocumentBuf, Value};
use crate::source::item::Documents;

/// See [`Source::look_up`](crate::source::Source::look_up).
pub async fn look_up(
    reader: &impl DocumentReader,
    wanted: &[(CollectionId<'_>, DocumentKey<'_>)],
    time: Timestamp,
    unique: bool,
) -> Result<Documents> {
    by_group(wanted, async |&collection, keys| {
        let find = async |filter: &DocumentBuf| find_by_uuid(reader, collection, filter, time).await;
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
