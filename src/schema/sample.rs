//! A new schema goes by a sample of its collection. The first documents of a stream are often the oldest or the oddest, and
//! `optail schema` has only a sample to go by.

use super::growth::{extended, redacted_documents};
use crate::format::row::RowSchema;
use crate::raw::{DocumentBuf, Value};
use crate::route::Plan;

/// A smaller sample is the whole of a young collection, and counts for no more than the documents of the stream.
const TELLING_SAMPLE: usize = 10;

/// `sample` has the highest ids first, which are mostly the newest, and so decide a tie. `documents` are the stream's,
/// redacted. See [`extended`] for the others.
pub fn first_schema(
    plan: &Plan,
    validator: Option<&DocumentBuf>,
    sample: &[DocumentBuf],
    id: Option<Value<'_>>,
    mut documents: Vec<DocumentBuf>,
) -> RowSchema {
    let mut sample = redacted_documents(plan, sample.iter().map(DocumentBuf::view));
    if sample.len() >= TELLING_SAMPLE {
        let sampled = extended(plan, None, validator, id, &sample);
        return extended(plan, Some(&sampled), validator, id, &documents);
    }
    sample.retain(|sampled| !documents.contains(sampled));
    documents.extend(sample.into_iter().rev());
    extended(plan, None, validator, id, &documents)
}
