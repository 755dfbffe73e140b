//! Asks for many documents with one query for each collection.

use std::collections::HashMap;
use std::hash::Hash;
use std::rc::Rc;

use futures_util::{StreamExt, stream};

use crate::failure::Result;
use crate::mongo::Found;
use crate::raw::{DocumentBuf, Value};
use crate::source::item::Documents;

const COLLECTIONS_AT_ONCE: usize = 4;
/// The most bytes of documents that one request returns. It equals the limit of one reply.
const MAX_BYTES: usize = 16 << 20;

/// One query for each group, with the answers put back into the order of `wanted`.
pub async fn by_group<G: Copy + Eq + Hash, K: Copy>(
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

pub fn by_id(condition: &DocumentBuf) -> DocumentBuf {
    DocumentBuf::of("_id", condition.view())
}

pub fn id_of(document: &DocumentBuf) -> Option<Value<'_>> {
    document.view().get("_id").ok()?
}

/// `None` if a document is missing from a truncated reply, because that document may still exist.
pub fn aligned(reply: &Found, found: impl Iterator<Item = Option<Rc<DocumentBuf>>>) -> Documents {
    Some(Vec::from_iter(found)).filter(|found| !reply.has_more || !found.contains(&None))
}
